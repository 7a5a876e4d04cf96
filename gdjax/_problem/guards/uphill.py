"""Finds the arrays that an optimizer moves along their gradient, and not against it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.task import Task
from gdjax._types import Leaves

_PROBE_STEPS = 128


def uphill_arrays(
    task: Task, floats: Mapping[str, Any], names: Sequence[str], *, is_suspect: bool
) -> tuple[str, ...]:
    """It compiles, so without `is_suspect` it looks only if the optimizer's trace gives cause."""
    optimizer = task.optimizer
    # A line search goes down by design.
    if optimizer.calls_loss or not (is_suspect or optimizer.traits.adds_raw_gradient):
        return ()

    def distance(slope: jax.Array) -> Leaves:
        """How far each array gets on a constant slope. Some optimizers wait before they move."""
        start = [jnp.zeros(x.shape, x.dtype) for x in optimizer.param_shapes]
        gradient = [leaf + slope.astype(leaf.dtype) for leaf in start]
        value = jnp.ones((), task.score_dtype)
        params, state = jax.lax.fori_loop(
            0,
            _PROBE_STEPS if optimizer.traits.updates_in_cycles else 1,
            lambda _, now: optimizer.step(now[0], now[1], floats, value, gradient),
            (start, optimizer.init(start, floats)),
        )
        if optimizer.evaluation_params:
            params = optimizer.evaluation_params(params, state)
        return [leaf.real.sum() for leaf in params]

    moves = jax.jit(lambda slopes: jax.lax.map(distance, slopes))(np.float32([0, 1]))
    pairs = zip(names, jax.device_get(moves), strict=True)
    return tuple(name for name, (on_flat, on_slope) in pairs if on_slope > on_flat)
