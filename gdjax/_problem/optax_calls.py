"""Calls any optax optimizer, giving each what its `update` needs. Its state says what it is."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from gdjax._problem.signature import parameters_of
from gdjax._types import Function, PyTree

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_REFUSED = {
    optax.LookaheadState: (
        "optax.lookahead is not supported: it trains two copies of the parameters, and gdjax "
        "trains one. optax.contrib.schedule_free averages in a similar way."
    ),
    contrib.DifferentiallyPrivateAggregateState: (
        "optax.contrib.dpsgd and differentially_private_aggregate are not supported: they need "
        "a gradient for each row, and would give no privacy with the batch's gradient."
    ),
}


def is_ready(optimizer: Any) -> bool:
    """Whether it is an optimizer already, rather than a function that makes one."""
    has_methods = hasattr(optimizer, "init") and hasattr(optimizer, "update")
    return has_methods and not isinstance(optimizer, type)


def build(source: Any, keywords: dict[str, Any]) -> Any:
    if is_ready(source):
        return source
    if "learning_rate" in parameters_of(source):
        optimizer = source(**keywords)
    else:
        others = {name: value for name, value in keywords.items() if name != "learning_rate"}
        optimizer = source(keywords["learning_rate"], **others)
    if not is_ready(optimizer):
        raise TypeError(f"optimizer must return an optax optimizer, not {optimizer!r:.60}.")
    return optimizer


def refuse_unsupported(state: PyTree, *, projects: bool) -> None:
    for kind, reason in _REFUSED.items():
        if _find(state, kind):
            raise ValueError(reason)
    if projects and _find(state, optax.ScaleByLBFGSState):
        raise ValueError(
            "project cannot be used with optax.lbfgs, which would settle away from the constrained "
            "minimum. Use optax.sgd with project, or keep L-BFGS and reparametrise, such as with "
            "jnp.exp for a positive number."
        )


def update(
    optimizer: Any, params: PyTree, state: PyTree, value: Any, gradient: PyTree, loss: Function
) -> tuple[PyTree, PyTree]:
    """The updates and the next state. `loss(params)` is on this step's batch."""

    def value_fn(point: PyTree) -> jax.Array:
        return loss(_filled(point, params))

    # Of complex gradients, backtracking wants JAX's, and the zoom search the conjugate.
    backtracks = _find(state, optax.ScaleByBacktrackingLinesearchState)
    offered = {
        "value": value,
        "grad": optax.tree.conj(gradient) if backtracks else gradient,
        "value_fn": value_fn,
        "obj_fn": value_fn,
        "grad_fn": lambda point, _: optax.tree.conj(jax.grad(value_fn)(point)),
    }
    # A chain hands every extra to every part, and line searches refuse unknown ones.
    parameters = list(parameters_of(optimizer.update).values())
    wanted = {parameter.name for parameter in parameters[3:]}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        wanted |= {"value", "grad", "value_fn"}
        if _find(state, contrib.HutchinsonState):
            wanted.add("obj_fn")
        if _find(state, contrib.SAMState):
            wanted = {"grad_fn"}
    extras = {name: extra for name, extra in offered.items() if name in wanted}
    try:
        updates, state = optimizer.update(gradient, state, params, **extras)
    except (TypeError, ValueError) as error:
        if _find(state, _LINE_SEARCHES):
            raise ValueError(
                "This optimizer's line search failed. One such as optax.lbfgs's needs all the "
                "parameters as they are, so it cannot be inside optax.partition, masked or "
                "flatten. To freeze an array, use jax.lax.stop_gradient in the loss. "
                f"({error!s:.200})"
            ) from error
        raise
    return updates, _without_measurements(state)


def evaluates_elsewhere(state: PyTree) -> bool:
    """Whether the parameters to score and return differ from those that take the steps."""
    return bool(_find(state, (contrib.ScheduleFreeState, contrib.SAMState)))


def evaluation_params(params: PyTree, state: PyTree) -> PyTree:
    for sam in _find(state, contrib.SAMState):
        if sam.cache is not None:  # Between syncs, the parameters are an adversarial probe.
            params = optax.tree.where(sam.steps_since_sync == 0, params, _filled(sam.cache, params))
    for averaged in _find(state, contrib.ScheduleFreeState):
        whole = averaged._replace(z=_filled(averaged.z, params))
        params = contrib.schedule_free_eval_params(whole, params)
    return params


def skips_bad_batches(state: PyTree) -> bool:
    """Whether it ignores a gradient that is not finite."""
    accumulators = _find(state, optax.MultiStepsState)
    skips = any(jax.tree.leaves(accumulator.skip_state) for accumulator in accumulators)
    return skips or bool(_find(state, (optax.ApplyIfFiniteState, optax.ZeroNansState)))


def _filled(part: PyTree, params: PyTree) -> PyTree:
    """Under optax.masked, an optimizer has no entries for the arrays that it does not train."""

    def fill(whole: jax.Array, entry: Any) -> jax.Array:
        return whole if isinstance(entry, optax.MaskedNode) else jnp.reshape(entry, whole.shape)

    try:
        return jax.tree.map(fill, params, part)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "A schedule-free or SAM optimizer keeps its own copy of the parameters, which gdjax "
            "must read, so it cannot be inside optax.flatten. Leave flatten out."
        ) from error


def _without_measurements(state: PyTree) -> PyTree:
    """optax.monitor adds these to its state after a step, and never reads them."""

    def is_monitor(node: Any) -> bool:
        return isinstance(node, optax.MonitorState)

    return jax.tree.map(
        lambda node: node._replace(measurements={}) if is_monitor(node) else node,
        state,
        is_leaf=is_monitor,
    )


def _find(state: PyTree, kinds: Any) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]
