"""Finds out, by tracing the loss, what a run has to carry from step to step."""

from collections.abc import Callable

import jax
import numpy as np

from gdjax._core.state import Start
from gdjax._core.task import Batching
from gdjax._problem.guards.gradients import have_gradients
from gdjax._problem.layout import Layout, Role
from gdjax._problem.objective import Objective
from gdjax._problem.params import Starts
from gdjax._tracing.traced import Traced, shape_of
from gdjax._types import Array

_MOST_ROUNDS = 8


def settled(
    objective: Callable[[Layout, Start], Objective],
    starts: Starts,
    index: np.ndarray,
    batching: Batching,
) -> tuple[Objective, Start]:
    """The loss, and the starts at `index`, with a state that a step leaves in the same types."""
    carried: dict[int, bool] = {}  # leaves of params, and whether the loss gives each a gradient
    layout, start = starts.stack(index)
    for _ in range(_MOST_ROUNDS):
        loss = objective(layout, jax.tree.map(lambda x: shape_of(x, x.shape[1:]), start))
        if layout.state and "state" not in loss.filled:
            raise TypeError(
                "state= is given, so loss must take a parameter named state after its data, as in "
                "loss(params, X, y, *, state), and return (value, state)."
            )
        first, *_ = loss.trace_for(batching.sizes_in(batching.rows)[:1], training=True).values()
        if (changed := _changed_in_place(loss, first)).keys() - carried.keys():
            carried |= changed
            layout, start = starts.stack(index, carried)
        elif (wanted := loss.findings.next_state) != loss.shapes.state:
            start = start._replace(state=list(map(_widened, start.state, wanted, strict=True)))
        else:
            _refuse_rewritten_weights(loss.layout, first, carried)
            return loss, start
    raise ValueError("The loss must keep the shapes and types of its state from step to step.")


def _changed_in_place(loss: Objective, traced: Traced) -> dict[int, bool]:
    layout = loss.layout
    if not (changed := loss.findings.changed - layout.declared):
        return {}
    has_gradient = dict(zip(layout.positions(Role.TRAINED), have_gradients(traced), strict=True))
    # `params["w"] = exp(params["w"])` only renames a weight.
    paths, entries = layout.paths, (jax.tree_util.DictKey, jax.tree_util.SequenceKey)
    renamed = {i for i in changed if has_gradient.get(i) and isinstance(paths[i][-1], entries)}
    return {i: has_gradient.get(i, False) for i in changed - renamed}


def _refuse_rewritten_weights(layout: Layout, loss: Traced, has_gradient: dict[int, bool]) -> None:
    """A leaf with a gradient, changed without a look at the data, may be a weight or be state."""
    for number, position in enumerate(layout.positions(Role.CARRIED)):
        if has_gradient.get(position):
            _, batch, _ = loss.inputs_of(slice(1 + number, 2 + number))
            if not any(jax.tree.leaves(batch)):
                raise ValueError(
                    f"The loss changes {layout.state_names[number]} in place, which would stop it "
                    "from being trained. To train it, put the new value in a local variable. To "
                    "carry it as state, read it through jax.lax.stop_gradient."
                )


def _widened(stacked: Array, wanted: jax.ShapeDtypeStruct) -> Array:
    if stacked.shape[1:] != wanted.shape:
        stacked = stacked.reshape(-1, *[1] * wanted.ndim) + np.zeros(wanted.shape, stacked.dtype)
    return stacked.astype(wanted.dtype)
