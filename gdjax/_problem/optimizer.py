"""Drives any optax optimizer, giving each what its `update` needs."""

import dataclasses
import functools
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gdjax._problem.fingerprint import Opaque, fingerprint_with_arrays
from gdjax._problem.objective import parameters_of
from gdjax._problem.params import Layout
from gdjax._problem.recipe import traced_once
from gdjax._problem.traced import advising_on_jax, float_shape
from gdjax._types import Function, Leaves, OptimizerLike, PyTree

_REFUSED = {
    optax.LookaheadState: (
        "optax.lookahead is not supported: it trains two copies of the parameters, and gdjax "
        "trains one. optax.contrib.schedule_free averages in a similar way."
    ),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "optax.contrib.dpsgd and differentially_private_aggregate are not supported: they need "
        "a gradient for each row, and would give no privacy with the batch's gradient."
    ),
}


def is_ready(optimizer: Any) -> bool:
    """Whether it is an optimizer already, rather than a function that makes one."""
    has_methods = hasattr(optimizer, "init") and hasattr(optimizer, "update")
    return has_methods and not isinstance(optimizer, type)


class _Traits(NamedTuple):
    key: Hashable
    state_shapes: PyTree
    state_kinds: list[str]


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """Built inside compiled code from each run's floats, so that a new rate compiles nothing.

    Its state is a flat list of plain arrays, which the host can stack and slice.
    """

    source: OptimizerLike
    fixed: Mapping[str, Any]  # keywords, compiled in
    varying: tuple[str, ...]  # keywords that each run sets to a float
    layout: Layout
    param_shapes: Leaves

    @functools.cached_property
    def traits(self) -> _Traits:
        trained = tuple(leaf is None for leaf in self.layout.fixed)
        shapes = self.layout.structure, trained, tuple(self.param_shapes)
        # A user's code could call the methods of the parameters' classes, which no recipe covers.
        inputs = self.source, self.fixed, self.varying
        return traced_once(self._trace, inputs, shapes, optax_only=True)

    @functools.cached_property
    def evaluates_elsewhere(self) -> bool:
        """Whether the parameters to score and return differ from those that take the steps."""
        kinds = optax.contrib.ScheduleFreeState, optax.contrib.SAMState
        return bool(_find(self.traits.state_shapes, kinds))

    def init(self, params: Leaves, floats: Mapping[str, Any]) -> Leaves:
        return _flatten(self._build(floats).init(self.layout.trained_only(params)))

    def step(
        self,
        params: Leaves,
        state: Leaves,
        floats: Mapping[str, Any],
        value: jax.Array,
        gradient: Leaves,
        objective: Function,
    ) -> tuple[Leaves, Leaves]:
        """One update. `objective(params)` is the loss on this step's batch, for line searches."""
        tree = self._unflatten(state)
        params, tree = self._update(self._build(floats), params, tree, value, gradient, objective)
        return params, [
            new.astype(old.dtype) for new, old in zip(_flatten(tree), state, strict=True)
        ]

    def evaluation_params(self, params: Leaves, state: Leaves) -> Leaves:
        tree, state_tree = self.layout.trained_only(params), self._unflatten(state)
        for sam in _find(state_tree, optax.contrib.SAMState):
            if sam.cache is not None:  # Between syncs, the parameters are an adversarial probe.
                tree = optax.tree.where(sam.steps_since_sync == 0, tree, sam.cache)
        for averaged in _find(state_tree, optax.contrib.ScheduleFreeState):
            # Under optax.masked, leaves that it does not train have no entry in `z`.
            z = jax.tree.map(
                lambda y, z: y if isinstance(z, optax.MaskedNode) else z, tree, averaged.z
            )
            tree = optax.contrib.schedule_free_eval_params(averaged._replace(z=z), tree)
        return [x.astype(p.dtype) for x, p in zip(jax.tree.leaves(tree), params, strict=True)]

    def _build(self, floats: Mapping[str, Any]) -> Any:
        if is_ready(self.source):
            return self.source
        make: Any = self.source
        keywords = {**self.fixed, **floats}
        if "learning_rate" in parameters_of(make):
            optimizer = make(**keywords)
        else:
            optimizer = make(keywords.pop("learning_rate"), **keywords)
        if not is_ready(optimizer):
            raise TypeError(f"optimizer must return an optax optimizer, not {optimizer!r:.60}.")
        return optimizer

    def _update(
        self,
        optimizer: Any,
        params: Leaves,
        state: PyTree,
        value: jax.Array,
        gradient: Leaves,
        objective: Function,
    ) -> tuple[Leaves, PyTree]:
        tree, grad = self.layout.trained_only(params), self.layout.trained_only(gradient)

        def value_fn(point: PyTree) -> jax.Array:
            return objective(jax.tree.leaves(point))

        offered = {
            "value": value,
            "grad": grad,
            "value_fn": value_fn,
            "obj_fn": value_fn,
            "grad_fn": lambda point, _: optax.tree.conj(jax.grad(value_fn)(point)),
        }
        # A chain hands every extra to every part, and line searches refuse unknown ones.
        parameters = list(parameters_of(optimizer.update).values())
        wanted = {parameter.name for parameter in parameters[3:]}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            wanted |= {"value", "grad", "value_fn"}
            if _find(state, optax.contrib.HutchinsonState):
                wanted.add("obj_fn")
            if _find(state, optax.contrib.SAMState):
                wanted = {"grad_fn"}
        extras = {name: extra for name, extra in offered.items() if name in wanted}
        updates, state = optimizer.update(grad, state, tree, **extras)
        return jax.tree.leaves(optax.apply_updates(tree, updates)), state

    def _trace(self) -> _Traits:
        def first_step(params: Leaves, floats: Mapping[str, Any], value: Any) -> Any:
            optimizer = self._build(floats)
            state = optimizer.init(self.layout.trained_only(params))
            for kind, reason in _REFUSED.items():
                if _find(state, kind):
                    raise ValueError(reason)
            return state, self._update(optimizer, params, state, value, params, _stand_in)

        floats = {name: float_shape() for name in self.varying}
        with advising_on_jax("The optimizer or its schedule"):
            closed, (state, _) = jax.make_jaxpr(first_step, return_shape=True)(
                self.param_shapes, floats, float_shape()
            )
        structure = jax.tree.structure(state)
        try:
            key: Hashable = fingerprint_with_arrays(closed), structure
        except Opaque:
            key = object()
        return _Traits(key, state, re.findall(r"namedtuple\[(\w+)\]", str(structure)))

    def _unflatten(self, state: Leaves) -> PyTree:
        shapes, structure = jax.tree.flatten(self.traits.state_shapes)
        leaves = [
            _as_key(x, shape.dtype) if _is_key(shape) else x
            for x, shape in zip(state, shapes, strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)


def _stand_in(params: Leaves) -> jax.Array:
    """A loss to trace line searches with; the real one has a fingerprint of its own."""
    return optax.tree.norm(params, squared=True)


def _flatten(state: PyTree) -> Leaves:
    leaves = map(jnp.asarray, jax.tree.leaves(state))
    return [jax.random.key_data(x) if _is_key(x) else x for x in leaves]


def _as_key(bits: jax.Array, dtype: Any) -> jax.Array:
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(jnp.zeros((), dtype)))


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _find(state: PyTree, kinds: Any) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]
