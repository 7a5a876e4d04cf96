"""Takes a run's steps again, in loops that reverse mode can go back through in little memory.

The steps are cut into parts, and those into smaller parts. Only the state at the start of each part
is kept, and the backward pass computes the rest again. So n steps keep about 32 log32(n) states.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gdjax._core import lockstep
from gdjax._core.order import take_rows
from gdjax._core.state import Records, Run, Scores
from gdjax._core.step import end_chunk, end_epoch, make_entry, params_to_score, take_step
from gdjax._core.task import Task
from gdjax._types import Array, Leaves, PyTree

_MOST_PARTS = 32


def replay(
    task: Task, run: Run, steps: Array, budget: int, keeps_trajectory: bool
) -> tuple[Run, Records]:
    """Like `loop.advance` from the start, for a run that is known to end after `steps`."""
    data, batching, per_epoch = task.data, task.batching, task.batching.steps_per_epoch
    per_entry, horizon = batching.steps_per_entry, lockstep.highest(steps)

    def unless_ended(number: Array, move: Callable[[Run], tuple[Run, PyTree]], run: Run) -> PyTree:
        moves = lockstep.true_if_alone(number < steps)
        # What a run computes after its end may be NaN, which must not reach its derivative.
        moved, record = move(lockstep.select(moves, run, jax.lax.stop_gradient(run)))
        return lockstep.select(moves, moved, run), record

    def step(rows: int, run: Run, number: Array) -> tuple[Run, Records]:
        def move(run: Run) -> tuple[Run, Leaves]:
            if batching.size:
                batch = take_rows(task, run.settings, number, rows)
            else:
                batch = data.whole(run.settings.dataset) if data else []
            run = take_step(task, run, number, batch)
            run = run if batching.size else end_epoch(task, run, number + 1)
            return run, params_to_score(task, run) if keeps_trajectory else []

        run, params = unless_ended(number, move, run)
        if batching.records_each_epoch:
            return run, Records(None, params)  # type: ignore[arg-type]
        is_due = (number + 1) % per_entry == 0
        run, scores = _skip_from(jnp.where(is_due, horizon, 0), score, run, number)
        return run, Records(scores, params)

    def score(run: Run, last: Array) -> tuple[Run, Scores]:
        entry = (last + 1) // per_entry
        return unless_ended(last, lambda run: make_entry(task, run, last + 1, entry), run)

    def epoch(run: Run, first: Array) -> tuple[Run, Records]:
        """Its records have an entry for each step, or just one if that is all the history needs."""
        last = first + per_epoch - 1
        if not batching.size:
            run, records = step(batching.rows, run, first)
            records = _as_timeline(records)
        else:
            full_batches, left_over = divmod(batching.rows, batching.size)
            full_step = functools.partial(step, batching.size)
            run, records = _checkpointed_scan(full_step, run, first, full_batches, 1, horizon)
            if left_over:
                run, more = _skip_from(horizon, functools.partial(step, left_over), run, last)
                records = jax.tree.map(
                    lambda *parts: jnp.concatenate(parts), records, _as_timeline(more)
                )
        if batching.records_each_epoch:
            run, scores = (
                _skip_from(horizon, score, run, last) if batching.size else score(run, last)
            )
            records = records._replace(history=_as_timeline(scores))
        return run, records

    run, epochs = run._replace(evaluation_params=None), max(1, batching.epochs_in(budget))
    run, records = _checkpointed_scan(epoch, run, jnp.int32(0), epochs, per_epoch, horizon)
    history, trajectory = jax.tree.map(
        lambda x: x.reshape(epochs * x.shape[1], *x.shape[2:]), records
    )
    if not batching.records_each_epoch:  # One more leaves room for a last, partial entry.
        history = jax.tree.map(lambda x: jnp.append(x[per_entry - 1 :: per_entry], 0), history)
    return end_chunk(task, run, steps), Records(history, trajectory)


def _as_timeline(entry: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], entry)


Body = Callable[[Run, Array], tuple[Run, PyTree]]


def _checkpointed_scan(
    body: Body, run: Run, first: Array, count: int, stride: int, end: Array
) -> PyTree:
    """`lax.scan` over `count` steps, or epochs, whose step numbers lie `stride` apart.

    It nests scans of at most `_MOST_PARTS` turns, and skips the steps from `end` on.
    """
    levels = max(1, math.ceil(math.log(count, _MOST_PARTS)))
    parts = math.ceil(count ** (1 / levels))
    end = first + jnp.minimum(end - first, count * stride)

    def level(depth: int, run: Run, first: Array) -> tuple[Run, PyTree]:
        inner = functools.partial(level, depth - 1) if depth else body
        part = jax.checkpoint(functools.partial(_skip_from, end, inner), prevent_cse=False)
        starts = first + jnp.arange(parts, dtype=jnp.int32) * (stride * parts**depth)
        return jax.lax.scan(part, run, starts)

    run, records = level(levels - 1, run, first)
    return run, jax.tree.map(lambda x: x.reshape(parts**levels, *x.shape[levels:])[:count], records)


def _skip_from(end: Array, body: Body, run: Run, step: Array) -> tuple[Run, PyTree]:
    """`body(run, step)`, or from `end` on the run as it is, with a record of zeros."""
    body = jax.jit(body)  # so that it is traced once

    def skip(run: Run, step: Array) -> tuple[Run, PyTree]:
        return run, jax.tree.map(jnp.zeros_like, body.eval_shape(run, step)[1])

    return jax.lax.cond(step < end, body, skip, run, step)
