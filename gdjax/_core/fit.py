"""A fit from end to end: `init`, then `loop.advance` and `rewind`, then `finish`."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from gdjax._core.blowup import Course, has_blown_up
from gdjax._core.runner import Runner, entry, where
from gdjax._core.state import NEVER, Ending, Records, Run, Scores, Stop
from gdjax._core.step import improves
from gdjax._core.task import Settings
from gdjax._types import Array

# A run that ended for one of these reasons may yet prove to have blown up.
_JUDGED = Stop.COMPLETED, Stop.MAX_STEPS, Stop.NO_IMPROVEMENT, Stop.CALLBACK, Stop.PRUNED


def init(runner: Runner, settings: Settings) -> tuple[Run, Scores]:
    """The run at its start, and the first entry of its history."""
    xp = runner.xp
    run, first = runner.begin(settings)
    if runner.task.batching.size:
        has_raised = xp.isnan(first.loss)
        first = first._replace(loss=xp.where(has_raised, first.loss, runner.first_loss(run)))
    is_bad = ~xp.isfinite(first.loss) | (run.failed_step != NEVER)
    return stop_where(xp, is_bad, run, Stop.BAD_START), first


def finish(runner: Runner, run: Run, records: Records) -> Ending:
    """What the run gives back as it stands, and why it stopped."""
    xp, ending = runner.xp, report(runner, run, records)
    out_of_steps = Stop.COMPLETED if run.settings.gtol is None else Stop.MAX_STEPS
    is_spent = (run.stop == Stop.RUNNING) & (run.step >= runner.budget)
    stop = xp.where(is_spent, np.int32(out_of_steps), run.stop)
    course = Course(ending.records.history.loss, ending.epochs, ending.end_loss)
    blew_up = has_blown_up(runner, is_among(stop, _JUDGED), run, course)
    return ending._replace(stop=xp.where(blew_up, np.int32(Stop.BLEW_UP), stop))


def report(runner: Runner, run: Run, records: Records) -> Ending:
    """The parameters to return and their scores, with no verdict on them."""
    xp, batching = runner.xp, runner.task.batching
    epochs, is_partial = batching.epochs_in(run.step), run.step % batching.steps_per_epoch > 0
    if batching.size:
        last = runner.score(run.settings, run.scored_params)
        unrecorded = last._replace(loss=partial_epoch_loss(runner, run))
        add, history = functools.partial(_with_entry, xp), records.history
        history = runner.when(is_partial, add, history, history, unrecorded, epochs)
        records = records._replace(history=history)
    else:  # Each step ends an epoch, so the history has these scores already.
        last = jax.tree.map(lambda timeline: entry(xp, timeline, epochs), records.history)

    params, scores = run.scored_params, last
    if run.best:
        # A last, partial epoch is scored only here.
        is_best = xp.where(is_partial, improves(run.best, last), run.best.epoch == epochs)
        params = where(xp, is_best, params, run.best.params)
        scores = runner.when(~is_best, runner.score, last, run.settings, params)
    return Ending(
        params, scores.loss, scores.validation_loss, last.loss, run.stop, run.step, epochs, records
    )


def partial_epoch_loss(runner: Runner, run: Run) -> Array:
    """The mean batch loss of the run's unfinished epoch, or NaN if it has none."""
    batching, total = runner.task.batching, run.epoch_loss.total
    batches = run.step % batching.steps_per_epoch
    share = batches.astype(total.dtype) * (batching.size / batching.rows)
    if run.skipped is not None:
        share = share - run.skipped
    # Dividing by NaN would spoil the derivative of a run that has no such epoch.
    mean = total / runner.xp.where(share > 0, share, 1)
    return runner.xp.where(share > 0, mean, np.nan)


def stop_where(xp: Any, mask: Array, run: Run, reason: Stop) -> Run:
    """Stop these runs where they are."""
    return run._replace(
        stop_step=xp.where(mask, run.step, run.stop_step),
        stop=xp.where(mask, np.int32(reason), run.stop),
        failed_step=xp.where(mask, NEVER, run.failed_step),
    )


def is_among(stop: Array, reasons: Iterable[Stop]) -> Array:
    """Each reason is one bit of a mask."""
    return (sum(1 << reason for reason in reasons) >> stop) & 1 == 1


def _with_entry(xp: Any, history: Scores, scores: Scores, epoch: Array) -> Scores:
    is_there = xp.arange(history.loss.shape[-1]) == epoch[..., None]
    return jax.tree.map(lambda old, new: xp.where(is_there, new[..., None], old), history, scores)
