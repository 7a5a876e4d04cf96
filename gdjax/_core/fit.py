"""A fit from end to end: `init`, then `loop.advance` and `rewind`, then `finish`."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from gdjax._core.blowup import Course, has_blown_up
from gdjax._core.runner import Runner, entry, where
from gdjax._core.state import NEVER, Ending, Iterate, Records, Run, Scores, Stop
from gdjax._core.step import improves, recent_mean
from gdjax._core.task import Settings, entries_in
from gdjax._types import Array

# A run that ended for one of these reasons may yet prove to have blown up.
_JUDGED = (
    Stop.COMPLETED,
    Stop.MAX_STEPS,
    Stop.NO_IMPROVEMENT,
    Stop.CALLBACK,
    Stop.PRUNED,
    Stop.RAN_DRY,
)


def init(runner: Runner, settings: Settings) -> tuple[Run, Scores]:
    """The run at its start, and the first entry of its history."""
    xp = runner.xp
    run, first = runner.begin(settings)
    if runner.task.batching.size:
        has_raised = xp.isnan(first.loss)
        first = first._replace(
            training=where(xp, has_raised, first.training, runner.first_loss(run))
        )
    may_skip_it = runner.task.batching.is_fed and runner.task.optimizer.traits.skips_bad_batches
    is_bad = (~xp.isfinite(first.loss) & (not may_skip_it)) | (run.failed_step != NEVER)
    return stop_where(xp, is_bad, run, Stop.BAD_START), first


def finish(runner: Runner, run: Run, records: Records) -> Ending:
    """What the run gives back as it stands, and why it stopped."""
    xp, ending = runner.xp, report(runner, run, records)
    out_of_steps = Stop.COMPLETED if run.settings.gtol is None else Stop.MAX_STEPS
    is_spent = (run.stop == Stop.RUNNING) & (run.step >= runner.budget)
    stop = xp.where(is_spent, np.int32(out_of_steps), run.stop)
    course = Course(ending.records.history.loss, ending.entries, ending.end_loss)
    blew_up = has_blown_up(runner, is_among(stop, _JUDGED), run, course)
    return ending._replace(stop=xp.where(blew_up, np.int32(Stop.BLEW_UP), stop))


def report(runner: Runner, run: Run, records: Records) -> Ending:
    """The parameters to return and their scores, with no verdict on them."""
    xp, calendar, batching = runner.xp, runner.calendar, runner.task.batching
    entries = entries_in(calendar, run.step)
    is_partial = entries > calendar.entries_done(run.step)

    def last_entry(history: Scores) -> Scores:
        return jax.tree.map(lambda timeline: entry(xp, timeline, entries), history)

    if batching.size or batching.steps_per_entry > 1:
        last = runner.score(run.settings, run.scored)
        unrecorded = last._replace(training=recent_mean(xp, run.recent)) if run.recent else last
        add, history = functools.partial(_with_entry, xp), records.history
        history = runner.when(is_partial, add, history, history, unrecorded, entries)
        records = records._replace(history=history)
    else:  # Each step makes an entry, so the history has these scores already.
        last = last_entry(records.history)

    chosen, scores = run.scored, last
    if best := run.best:
        # A last, partial entry is scored only here.
        is_best = xp.where(is_partial, improves(best, last), best.mark.entry == entries)
        earlier = Iterate(best.params, best.state, calendar.step_of(best.mark.entry))
        chosen = where(xp, is_best, chosen, earlier)
        scores = runner.when(~is_best, runner.score, last, run.settings, chosen)
    loss, end_loss = scores.loss, last.loss
    if run.lately:  # These scores are of an iterable's first batch alone, which may be unusual.
        loss, latest = last_entry(records.history).loss, run.lately.last
        end_loss = xp.where(
            xp.isfinite(records.history.loss[..., 0]), xp.minimum(end_loss, latest), latest
        )
        end_loss = xp.where(run.step > 0, end_loss, loss)
    return Ending(
        params=chosen.params,
        state=chosen.state,
        chosen_step=chosen.step,
        optimizer_state=run.optimizer_state,
        loss=loss,
        validation_loss=scores.validation_loss,
        end_loss=end_loss,
        stop=run.stop,
        steps=run.step,
        epochs=calendar.epochs_in(run.step),
        entries=entries,
        records=records,
    )


def stop_where(xp: Any, mask: Array, run: Run, reason: Stop) -> Run:
    """Stop these runs where they are."""
    return run._replace(
        stop_step=xp.where(mask, run.step, run.stop_step),
        stop=xp.where(mask, np.int32(reason), run.stop),
        failed_step=xp.where(mask, NEVER, run.failed_step),
    )


def released(run: Run, *reasons: Stop) -> Run:
    """On the host: free the runs that stopped for these reasons to go on."""
    is_held = is_among(run.stop, reasons)
    return run._replace(
        stop=np.where(is_held, np.int32(Stop.RUNNING), run.stop),
        stop_step=np.where(is_held, NEVER, run.stop_step),
    )


def is_among(stop: Array, reasons: Iterable[Stop]) -> Array:
    """Each reason is one bit of a mask."""
    return (sum(1 << reason for reason in reasons) >> stop) & 1 == 1


def _with_entry(xp: Any, history: Scores, scores: Scores, number: Array) -> Scores:
    is_there = xp.arange(history.loss.shape[-1]) == number[..., None]
    return jax.tree.map(lambda old, new: xp.where(is_there, new[..., None], old), history, scores)
