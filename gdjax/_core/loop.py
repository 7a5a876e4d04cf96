"""The compiled loop: advances one run through epochs, blocks of batches, and steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gdjax._core import lockstep
from gdjax._core.order import take_rows
from gdjax._core.state import Records, Run, Scores
from gdjax._core.step import end_chunk, end_epoch, params_to_score, take_step
from gdjax._core.task import Task, slice_rows
from gdjax._types import Array, Leaves, PyTree

# An accelerator takes as long to launch a loop's body as to run a small step. More would gain
# little, and compile slowly.
_STEPS_PER_LAUNCH = 4


class LoopShape(NamedTuple):
    """The sizes that a loop is compiled for. They change no result beyond rounding."""

    block: int  # steps whose rows are gathered together
    epochs: int  # the most that one call can record
    steps: int  # the most that one call can record for a trajectory, or 0 for none
    # Whether a block always takes all its steps, and discards those past its end. An accelerator
    # would otherwise ask the host, after every step, whether to go on.
    fixed_trips: bool


class _Carry(NamedTuple):
    step: Array  # shared by all the runs under `vmap`
    run: Run
    records: Records


def advance(task: Task, shape: LoopShape, run: Run, until: Array) -> tuple[Run, Records]:
    """Step on to `until`, unless the run stops first. The records begin after its present step."""
    can_move = run.step < jnp.minimum(run.stop_step, run.failed_step)
    loop = _Loop(task, shape, lockstep.lowest(jnp.where(can_move, run.step, until)), until)
    step, moved, records = jax.lax.while_loop(
        lambda carry: carry.step < loop.horizon(carry.run),
        loop.epoch_of_batches if task.batching.size else loop.whole_steps,
        _Carry(loop.start, run._replace(evaluation_params=None), loop.empty_records()),
    )
    step = jnp.where(can_move, jnp.minimum(step, moved.stop_step), run.step)
    return end_chunk(task, moved, jnp.maximum(step, run.step)), jax.tree.map(lockstep.read, records)


class _Loop(NamedTuple):
    task: Task
    shape: LoopShape
    start: Array
    until: Array

    def whole_steps(self, carry: _Carry) -> _Carry:
        """Batch descent, where each step takes all the rows and so ends an epoch."""
        data, dataset = self.task.data, carry.run.settings.dataset
        end = carry.step + jnp.minimum(self.until - carry.step, self.shape.block)

        def epoch(carry: _Carry) -> _Carry:
            return self.end_epoch(self.step(carry, data.whole(dataset) if data else [], end), end)

        return self.repeat(epoch, carry, end)

    def epoch_of_batches(self, carry: _Carry) -> _Carry:
        """Finish the present epoch, or as much of it as comes before the horizon."""
        task, settings, block = self.task, carry.run.settings, self.shape.block
        size, per_epoch = task.batching.size, task.batching.steps_per_epoch
        full_batches, left_over = divmod(task.batching.rows, size)
        first_step = carry.step - jax.lax.rem(carry.step, jnp.int32(per_epoch))
        stop = self.horizon(carry.run)
        full_stop = first_step + jnp.minimum(stop - first_step, full_batches)

        def run_block(carry: _Carry) -> _Carry:
            start = carry.step
            if task.data and task.data.stream_elements:
                # The same blocks wherever a call begins, so that each is read once.
                start -= (start - first_step) % block
            end = start + jnp.minimum(full_stop - start, block)
            # Gathering one batch at a time would stall on memory.
            rows = take_rows(task, settings, start, block * size)

            def step(carry: _Carry) -> _Carry:
                return self.step(carry, slice_rows(rows, (carry.step - start) * size, size), end)

            return self.repeat(step, carry, end)

        carry = jax.lax.while_loop(lambda c: c.step < full_stop, run_block, carry)
        if left_over:
            carry = jax.lax.while_loop(
                lambda c: (c.step - first_step == full_batches) & (c.step < stop),
                lambda c: self.step(c, take_rows(task, settings, c.step, left_over), stop),
                carry,
            )
        has_ended = carry.step - first_step == per_epoch
        return jax.lax.cond(has_ended, lambda c: self.end_epoch(c, stop), lambda c: c, carry)

    def repeat(self, step: Callable[[_Carry], _Carry], carry: _Carry, end: Array) -> _Carry:
        """Take the steps of one block."""
        if self.shape.block == 1:
            return step(carry)
        if self.shape.fixed_trips:
            carry = jax.lax.fori_loop(
                0, self.shape.block, lambda _, c: step(c), carry, unroll=_STEPS_PER_LAUNCH
            )
            return carry._replace(step=end)
        return jax.lax.while_loop(lambda c: c.step < end, step, carry)

    def step(self, carry: _Carry, batch: Leaves, end: Array) -> _Carry:
        step, run, records = carry
        run = self.unless_stopped(take_step(self.task, run, step, batch), run, step, end)
        if records.trajectory:
            params = params_to_score(self.task, run)
            trajectory = _write(records.trajectory, params, step - self.start)
            records = records._replace(trajectory=trajectory)
        return _Carry(step + 1, run, records)

    def end_epoch(self, carry: _Carry, end: Array) -> _Carry:
        step, run, records = carry
        scored, scores = end_epoch(self.task, run, step)
        per_epoch = jnp.int32(self.task.batching.steps_per_epoch)
        slot = jax.lax.div(step, per_epoch) - jax.lax.div(self.start, per_epoch) - 1
        records = records._replace(history=_write(records.history, scores, slot))
        return _Carry(step, self.unless_stopped(scored, run, step - 1, end), records)

    def horizon(self, run: Run) -> Array:
        """The step from which no run moves in this call."""
        end = lockstep.highest(jnp.minimum(run.stop_step, run.failed_step))
        return jnp.minimum(end, self.until)

    def unless_stopped(self, new: Run, old: Run, step: Array, end: Array) -> Run:
        """A run stands still until the shared step reaches its own, and once it has stopped."""
        moves = (old.step <= step) & (step < old.stop_step)
        moves = moves & (step < end) if self.shape.fixed_trips else lockstep.true_if_alone(moves)
        return lockstep.select(moves, new, old)

    def empty_records(self) -> Records:
        """Each has a spare last entry, where any write past its end lands."""
        task, shape = self.task, self.shape
        column = jnp.zeros(shape.epochs + 1, task.score_dtype)
        history = Scores(column, column if task.validation else None, [column] * len(task.metrics))
        kept = task.optimizer.param_shapes if shape.steps else []
        return Records(history, [jnp.zeros((shape.steps + 1, *x.shape), x.dtype) for x in kept])


def _write(buffers: PyTree, values: PyTree, slot: Array) -> PyTree:
    return jax.tree.map(lambda *pair: lockstep.write(*pair, slot), buffers, values)
