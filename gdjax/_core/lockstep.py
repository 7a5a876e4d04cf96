"""Lets code for one run agree with the runs beside it under `vmap`, a sweep's or a user's.

If each run had a step count of its own, `vmap` would gather every batch once for each run, and take
both branches of every `cond`. So they share one count, and a run that has stopped stands still.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from gdjax._core.state import NEVER
from gdjax._types import Array, PyTree


def _across_runs(reduce: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A function that returns its argument, or under `vmap` one value for all the runs."""
    shared = custom_vmap(lambda value: value)

    @shared.def_vmap
    def _(runs: int, is_batched: list[bool], values: Array) -> tuple[Array, bool]:
        return shared(reduce(values) if is_batched[0] else values), False

    return shared


highest = _across_runs(lambda values: values.max(axis=0, initial=0))
lowest = _across_runs(lambda values: values.min(axis=0, initial=NEVER))
for_any = _across_runs(lambda values: values.any(axis=0))


@custom_vmap
def true_if_alone(moves: Array) -> Array:
    """A lone run's loop ends when the run stops, so the compiler can drop the check."""
    return jnp.ones_like(moves)


@true_if_alone.def_vmap
def _(runs: int, is_batched: list[bool], moves: Array) -> tuple[Array, bool]:
    return (moves, True) if is_batched[0] else (true_if_alone(moves), False)


def select(moves: Array, new: PyTree, old: PyTree) -> PyTree:
    def choose(a: Any, b: Any) -> Any:
        return a if a is b else jax.lax.select(moves, a, b)

    return jax.tree.map(choose, new, old)


# `vmap` puts a buffer's runs first, so that writing one entry for all would touch a cache line for
# each. These two use its memory as if time came first. Nothing else may read it in between.


@custom_vmap
def write(buffer: Array, entry: Array, slot: Array) -> Array:
    """`slot` must be the same for all runs. One past the end counts as the last."""
    return jax.lax.dynamic_update_index_in_dim(buffer, entry, slot, 0, allow_negative_indices=False)


@write.def_vmap
def _(runs: int, is_batched: list[bool], buffer: Array, entry: Array, slot: Array) -> Any:
    if not is_batched[0]:
        buffer = jnp.repeat(buffer[:, None], runs, axis=1).reshape(runs, *buffer.shape)
    entries = jnp.broadcast_to(entry, (runs, *buffer.shape[2:]))
    return write(_time_first(buffer), entries, slot).reshape(buffer.shape), True


@custom_vmap
def read(buffer: Array) -> Array:
    """What `write` has put in it."""
    return buffer


@read.def_vmap
def _(runs: int, is_batched: list[bool], buffer: Array) -> tuple[Array, bool]:
    return (
        (read(_time_first(buffer)).swapaxes(0, 1), True) if is_batched[0] else (read(buffer), False)
    )


def _time_first(buffer: Array) -> Array:
    runs, length, *entry = buffer.shape
    return buffer.reshape(length, runs, *entry)
