"""The compiled loop: advances one run through epochs, blocks of batches, and steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gdjax._core import lockstep
from gdjax._core.order import take_rows
from gdjax._core.score import blank_scores
from gdjax._core.state import NEVER, Records, Run
from gdjax._core.step import end_chunk, end_epoch, make_entry, params_to_score, take_step
from gdjax._core.task import Task, slice_rows
from gdjax._types import Array, Leaves, PyTree

# An accelerator takes as long to launch a loop's body as to run a small step. More would gain
# little, and compile slowly.
_STEPS_PER_LAUNCH = 4


class LoopShape(NamedTuple):
    """The sizes that a loop is compiled for. They change no result beyond rounding."""

    block: int  # steps whose rows are gathered together
    entries: int  # of the history: the most that one call can record
    steps: int  # the most that one call can record for a trajectory, or 0 for none
    # Whether a block always takes all its steps, and discards those past its end. An accelerator
    # would otherwise ask the host, after every step, whether to go on.
    fixed_trips: bool


class Place(NamedTuple):
    """Where a batch of an iterable is, and what follows it."""

    stack: Array
    slot: Array
    stack_end: Array  # the next step whose batch is in another stack
    entry: Array  # of the history, that it counts towards
    entry_end: Array  # the step at which that entry is made


class Window(NamedTuple):
    """Consecutive batches of an iterable, which the host feeds to one call."""

    stacks: list[Leaves]  # one for each shape of batch
    first: Array  # the step of the first batch
    places: Place  # one for each batch

    def place(self, step: Array) -> Place:
        return _pick(self.places, step - self.first)


class _Carry(NamedTuple):
    step: Array  # shared by all the runs under `vmap`
    run: Run
    records: Records


def advance(
    task: Task, shape: LoopShape, run: Run, until: Array, window: Window | None = None
) -> tuple[Run, Records]:
    """Step on to `until`, unless the run stops first. The records begin after its present step."""
    can_move = run.step < jnp.minimum(run.stop_step, run.failed_step)
    loop = _Loop(task, shape, lockstep.lowest(jnp.where(can_move, run.step, until)), until, window)
    if window:
        body = loop.fed_batches
    else:
        body = loop.epoch_of_batches if task.batching.size else loop.whole_steps
    step, moved, records = jax.lax.while_loop(
        lambda carry: carry.step < loop.horizon(carry.run),
        body,
        _Carry(loop.start, run._replace(evaluation_params=None), loop.empty_records()),
    )
    step = jnp.where(can_move, jnp.minimum(step, moved.stop_step), run.step)
    return end_chunk(task, moved, jnp.maximum(step, run.step)), jax.tree.map(lockstep.read, records)


class _Loop(NamedTuple):
    task: Task
    shape: LoopShape
    start: Array
    until: Array
    window: Any  # a `Window`, or None

    def whole_steps(self, carry: _Carry) -> _Carry:
        """Batch descent, where each step takes all the rows and so ends an epoch."""
        data, dataset = self.task.data, carry.run.settings.dataset

        def epoch(carry: _Carry, end: Array) -> _Carry:
            return self.end_epoch(self.step(carry, data.whole(dataset) if data else [], end), end)

        if self.task.batching.records_each_epoch:
            return self.block_of(epoch, carry, self.until)
        entry_end = self.entry_end(carry.step)
        return self.make_entry_at(entry_end, self.steps_until(entry_end, epoch, carry))

    def fed_batches(self, carry: _Carry) -> _Carry:
        """Go on towards the next entry of the history, with a loop for each shape of batch."""
        window, entry_end = self.window, self.entry_end(carry.step)
        for number, stack in enumerate(window.stacks):

            def step(carry: _Carry, end: Array, stack: Leaves = stack) -> _Carry:
                return self.step(carry, _pick(stack, window.place(carry.step).slot), end)

            place = window.place(carry.step)
            stop = jnp.where(place.stack == number, jnp.minimum(place.stack_end, entry_end), 0)
            carry = self.steps_until(stop, step, carry)
        return self.make_entry_at(entry_end, carry)

    def epoch_of_batches(self, carry: _Carry) -> _Carry:
        """Finish the present epoch, or as much of it as comes before an entry or the horizon."""
        task, settings, block = self.task, carry.run.settings, self.shape.block
        size, per_epoch = task.batching.size, task.batching.steps_per_epoch
        full_batches, left_over = divmod(task.batching.rows, size)
        first_step = carry.step - jax.lax.rem(carry.step, jnp.int32(per_epoch))
        stop, entry_end = self.horizon(carry.run), self.entry_end(carry.step)
        if not task.batching.records_each_epoch:
            stop = jnp.minimum(stop, entry_end)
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
        carry = jax.lax.cond(has_ended, lambda c: self.end_epoch(c, stop), lambda c: c, carry)
        return carry if task.batching.records_each_epoch else self.make_entry_at(entry_end, carry)

    def steps_until(
        self, stop: Array, step: Callable[[_Carry, Array], _Carry], carry: _Carry
    ) -> _Carry:
        """Unless the horizon comes first."""
        stop = jnp.minimum(stop, self.until)
        return jax.lax.while_loop(
            lambda c: c.step < jnp.minimum(stop, self.horizon(c.run)),
            lambda c: self.block_of(step, c, stop),
            carry,
        )

    def block_of(
        self, step: Callable[[_Carry, Array], _Carry], carry: _Carry, stop: Array
    ) -> _Carry:
        end = carry.step + jnp.minimum(stop - carry.step, self.shape.block)
        return self.repeat(lambda c: step(c, end), carry, end)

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
        ended = _Carry(step, end_epoch(self.task, run, step), records)
        if self.task.batching.records_each_epoch:
            ended = self.make_entry(ended)
        return ended._replace(run=self.unless_stopped(ended.run, run, step - 1, end))

    def make_entry_at(self, step: Array, carry: _Carry) -> _Carry:
        def make(carry: _Carry) -> _Carry:
            made = self.make_entry(carry)
            return made._replace(run=self.unless_stopped(made.run, carry.run, step - 1, step))

        return jax.lax.cond(carry.step == step, make, lambda c: c, carry)

    def make_entry(self, carry: _Carry) -> _Carry:
        step, run, records = carry
        entry = self.entry_after(step - 1)
        run, scores = make_entry(self.task, run, step, entry)
        history = _write(records.history, scores, entry - self.entry_after(self.start))
        return _Carry(step, run, records._replace(history=history))

    def entry_after(self, step: Array) -> Array:
        """The number of the first entry that is made after this step."""
        if self.window:
            return self.window.place(step).entry
        return jax.lax.div(step, jnp.int32(self.task.batching.steps_per_entry)) + 1

    def entry_end(self, step: Array) -> Array:
        """The step at which that entry is made."""
        if self.window:
            return self.window.place(step).entry_end
        per_entry = jnp.int32(self.task.batching.steps_per_entry)
        return step + jnp.minimum(per_entry - jax.lax.rem(step, per_entry), NEVER - step)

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
        history = blank_scores(task, jnp.zeros(shape.entries + 1, task.score_dtype))
        kept = task.optimizer.param_shapes if shape.steps else []
        return Records(history, [jnp.zeros((shape.steps + 1, *x.shape), x.dtype) for x in kept])


def _pick(stacked: PyTree, slot: Array) -> PyTree:
    def pick(array: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(array, slot, 0, False, allow_negative_indices=False)

    return jax.tree.map(pick, stacked)


def _write(buffers: PyTree, values: PyTree, slot: Array) -> PyTree:
    return jax.tree.map(lambda *pair: lockstep.write(*pair, slot), buffers, values)
