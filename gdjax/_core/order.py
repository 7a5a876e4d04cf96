"""The order of the rows in an epoch: a keyed permutation, which needs no sort and no memory.

Picture the row numbers written on a grid, whose last line may be short. Each round rotates every
column, and then every line, by an amount that a hash gives it. This is a Feistel network. A
rotation loses no entry, so any count of rows is permuted exactly.

Changing anything here changes every seed's orders.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.task import Settings, Task
from gdjax._types import Leaves

_LEAST_ROUNDS = 4
# Two rows stay side by side through a round about once in a line's length. There are enough rounds
# to make that a mere 2 ** -16 of their fair chance of being neighbours.
_SAFETY_BITS = 16
# Odd multipliers that spread each bit over the others.
_FIRST, _SECOND, _GOLDEN = np.uint32([0x7FEB352D, 0x846CA68B, 0x9E3779B9])


def take_rows(task: Task, settings: Settings, step: jax.Array, count: int) -> Leaves:
    """`count` rows of the data in their epoch's order, beginning with the batch of `step`."""
    batching, per_epoch = task.batching, jnp.int32(task.batching.steps_per_epoch)
    epoch, batch = jax.lax.div(step, per_epoch), jax.lax.rem(step, per_epoch)

    def rows_from(first: jax.Array) -> jax.Array:
        positions = jnp.minimum(first + jnp.arange(count, dtype=jnp.int32), batching.rows - 1)
        if not batching.shuffle:
            return positions
        # An accelerator would launch each round of a loop on its own.
        unroll = not task.placement.on_cpu
        return rows_at(positions, batching.rows, settings.seed, epoch, unroll=unroll)

    data: Any = task.data
    upcoming = rows_from(batch * batching.size + count) if data.stream_elements else None
    return data.take(settings.dataset, rows_from(batch * batching.size), upcoming)


def rows_at(
    positions: jax.Array, rows: int, seed: jax.Array, epoch: jax.Array, *, unroll: bool = False
) -> jax.Array:
    """The rows that stand at these positions of an epoch's order."""
    bits = max(1, (rows.bit_length() - 1) // 2)
    width = np.uint32(2**bits)
    full_lines, last_width = np.uint32(divmod(rows, 2**bits))

    def one_round(done: jax.Array, number: jax.Array) -> jax.Array:
        salts = (2 * done + 1) * _GOLDEN, (2 * done + 2) * _GOLDEN
        down, along = (_hash(_hash(seed + salt) + epoch.astype(np.uint32)) for salt in salts)
        line, column = number >> bits, number & (width - 1)
        line = _rotate(line, column ^ down, full_lines + (column < last_width))
        column = _rotate(column, line ^ along, jnp.where(line < full_lines, width, last_width))
        return (line << bits) | column

    rounds = np.uint32(max(_LEAST_ROUNDS, math.ceil((math.log2(rows) + _SAFETY_BITS) / bits)))
    numbers = positions.astype(np.uint32)
    numbers = jax.lax.fori_loop(np.uint32(0), rounds, one_round, numbers, unroll=unroll)
    return numbers.astype(np.int32)


def _rotate(place: jax.Array, hashed_by: jax.Array, length: jax.Array) -> jax.Array:
    """Move `place` on by a random share of `length`, and wrap around. Dividing would be slow."""
    place += ((_hash(hashed_by) >> 16) * length) >> 16
    return jnp.minimum(place, place - length)  # An unsigned number below zero is huge.


def _hash(number: jax.Array) -> jax.Array:
    """One to one. Each of the upper 16 bits depends on all the bits given."""
    number = (number ^ (number >> 16)) * _FIRST
    return (number ^ (number >> 15)) * _SECOND
