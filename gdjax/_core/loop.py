"""The compiled loop: advances one run through a chunk of steps. Pure functions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gdjax._core.score import all_finite
from gdjax._core.state import Run, Scores
from gdjax._core.step import evaluation_params, fail_unless, review, take_step
from gdjax._data.data import slice_rows
from gdjax._problem.task import Task
from gdjax._types import Leaves

RUNS_AXIS = "gdjax_runs"


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The sizes that a loop is compiled for. Beyond rounding, only `own_orders` alters results."""

    width: int  # runs in a tile
    lockstep: bool  # whether they step together under `vmap`; if not, each takes a chunk in turn
    block: int  # batches gathered at once
    epochs: int  # the most that a chunk can record
    steps: int  # the most that a chunk can record for a trajectory
    own_orders: bool  # whether each run has a row order of its own


class Chunk(NamedTuple):
    start: Any
    stop: Any
    order: Any  # the row orders of consecutive epochs, end to end
    order_epoch: Any  # the first of those epochs


class Records(NamedTuple):
    scores: Scores  # one entry for each epoch that ended in the chunk
    trajectory: Leaves  # one entry for each step, or no leaves


class _Carry(NamedTuple):
    step: Any
    run: Run
    records: Records


def advance(task: Task, geometry: Geometry, run: Run, chunk: Chunk) -> tuple[Run, Records]:
    """Take the steps from `chunk.start` to `chunk.stop`, or until every run has stopped."""
    loop = _Loop(task, geometry, chunk)
    carry = _Carry(chunk.start, run, loop.empty_records())
    step, run, records = jax.lax.while_loop(
        lambda carry: carry.step < loop.horizon(carry.run), loop.epoch, carry
    )
    # Checking every parameter at every step would be slow; `rewind` finds the exact step.
    return fail_unless(all_finite(run.params), run, jnp.minimum(step, run.last_step)), records


class _Loop(NamedTuple):
    task: Task
    geometry: Geometry
    chunk: Chunk

    def epoch(self, carry: _Carry) -> _Carry:
        """Finish the current epoch, or as much of it as the chunk holds."""
        plan, data, dataset = self.task.plan, self.task.data, carry.run.settings.dataset
        if data is None or plan.batch_size is None:
            return self.review(self.step(carry, data.whole(dataset) if data else []))

        size, block = plan.batch_size, self.geometry.block
        full_batches, left_over = divmod(data.rows, size)
        epoch = carry.step // plan.steps_per_epoch
        first_step = epoch * plan.steps_per_epoch
        stop = self.horizon(carry.run)
        full_stop = first_step + jnp.minimum(stop - first_step, full_batches)

        def order(position: jax.Array, count: int) -> jax.Array:
            if not plan.shuffle:
                return jnp.minimum(position + jnp.arange(count, dtype=jnp.int32), data.rows - 1)
            offset = (epoch - self.chunk.order_epoch) * data.rows
            rows = slice_rows(self.chunk.order, offset + position, count)
            # XLA makes no single kernel of a loop in which several gathers read the long order.
            return jax.lax.optimization_barrier(rows)

        def rows_from(step: jax.Array, count: int) -> Leaves:
            position = (step - first_step) * size
            return data.take(dataset, order(position, count), order(position + count, count))

        def run_block(carry: _Carry) -> _Carry:
            # Gathering one batch at a time would stall on memory.
            start = carry.step
            if data.reader:  # The same blocks wherever a chunk begins, so that each is read once.
                start -= (start - first_step) % block
            rows = rows_from(start, block * size)
            if block == 1:
                return self.step(carry, rows)
            end = start + jnp.minimum(full_stop - start, block)
            return jax.lax.while_loop(
                lambda c: c.step < end,
                lambda c: self.step(
                    c, [slice_rows(x, (c.step - start) * size, size) for x in rows]
                ),
                carry,
            )

        carry = jax.lax.while_loop(lambda c: c.step < full_stop, run_block, carry)
        if left_over:
            carry = jax.lax.while_loop(
                lambda c: (c.step - first_step == full_batches) & (c.step < stop),
                lambda c: self.step(c, rows_from(c.step, left_over)),
                carry,
            )
        ended = carry.step - first_step == plan.steps_per_epoch
        return jax.lax.cond(ended, self.review, lambda c: c, carry)

    def step(self, carry: _Carry, batch: Leaves) -> _Carry:
        step, run, records = carry
        run = self.unless_stopped(take_step(self.task, run, step, batch), run, step)
        if records.trajectory:
            params = evaluation_params(self.task, run)
            trajectory = _write(records.trajectory, params, step - self.chunk.start)
            records = records._replace(trajectory=trajectory)
        return _Carry(step + 1, run, records)

    def review(self, carry: _Carry) -> _Carry:
        step, run, records = carry
        reviewed, scores = review(self.task, run, step)
        per_epoch = jnp.int32(self.task.plan.steps_per_epoch)
        slot = jax.lax.div(step, per_epoch) - jax.lax.div(self.chunk.start, per_epoch) - 1
        records = records._replace(scores=_write(records.scores, scores, slot))
        return _Carry(step, self.unless_stopped(reviewed, run, step - 1), records)

    def horizon(self, run: Run) -> jax.Array:
        """The step from which no run moves in this chunk."""
        end = jnp.minimum(run.last_step, run.failed_step)
        if self.geometry.lockstep:
            end = jax.lax.pmax(end, RUNS_AXIS)
        return jnp.minimum(end, self.chunk.stop)

    def unless_stopped(self, new: Run, old: Run, step: jax.Array) -> Run:
        """A run that has stopped stands still while those beside it go on."""
        if not self.geometry.lockstep:
            return new
        moves = step < old.last_step
        return jax.tree.map(lambda a, b: a if a is b else jax.lax.select(moves, a, b), new, old)

    def empty_records(self) -> Records:
        task, geometry = self.task, self.geometry
        column = jnp.zeros(geometry.epochs, task.score_dtype)
        scores = Scores(column, column if task.validation else None, [column] * len(task.metrics))
        shapes = task.optimizer.param_shapes if task.plan.keeps_trajectory else []
        return Records(scores, [jnp.zeros((geometry.steps, *x.shape), x.dtype) for x in shapes])


def _write(buffers: Any, values: Any, slot: jax.Array) -> Any:
    def write(buffer: jax.Array, value: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(
            buffer, value, slot, 0, allow_negative_indices=False
        )

    return jax.tree.map(write, buffers, values)
