"""Tells a loss that blew up, but stayed finite, from one that rose for a healthy reason.

Noise, weight decay and Adam's spikes all raise a loss, at times just as an unstable rate does. So
a huge rise is a blow-up, a run that ends near its lowest loss is healthy, and in between a copy of
the run goes on: only an unstable one keeps on growing.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gdjax._core.runner import Runner, entry, where
from gdjax._core.state import NEVER, Run
from gdjax._core.task import entries_in
from gdjax._types import Array

# Rises above the start, in units of the loss's scale, that need no further proof.
_HUGE, _HUGE_AND_SOARING = 1e8, 1e4
# A loss soars if it ends so many times above its peak. A mean of batches flattens any peak.
_LEAP, _LEAP_IN_BATCHES = 2, 10
# A copy has blown up once its loss has risen this many times higher than any seen before.
_PROOF = 1e6
# It has so many times the run's steps to get there, or longer if its growth is slow but steady.
_BUDGETS, _STEADY_BUDGETS, _LEAST_STEPS = 4, 64, 1024
_STAGES = 32  # The first look at a copy comes after this part of the run's length.
# A rise below this share of the lowest loss is everyday noise, and not worth the time to look into.
_NOISE, _NOISE_IN_BATCHES = 0.05, 1.0


class Course(NamedTuple):
    """How a run's loss went."""

    losses: Array  # its history
    entries: Array  # the last entry that counts
    end: Array  # the loss of its last parameters


class _Signs(NamedTuple):
    """What a course shows."""

    start: Array
    low: Array
    peak: Array  # before the end
    end: Array
    growth: Array  # see `_steady_growth`
    is_doubtful: Array


class _Trial(NamedTuple):
    """What the copy of a run has to do in order to count as blown up."""

    low: Array  # the lowest loss so far, from which rises are measured
    rise: Array  # where the run ended
    goal: Array  # the rise to reach
    allowed: Array  # the entries that it may take


class _Copy(NamedTuple):
    run: Run
    entry: Array  # the next of the run's own entries, whose batches it takes again
    stage: Array  # the entries until the next look
    done: Array  # the entries that it has added
    goes_on: Array
    is_proven: Array


def has_blown_up(runner: Runner, is_judged: Array, run: Run, course: Course) -> Array:
    xp, (losses, entries, end) = runner.xp, course
    lately = entry(xp, losses, xp.maximum(entries - _first_stage(runner, entries), 0))
    has_settled = (end <= losses[..., 0]) & (end - lately <= 1e-3 * abs(end))
    is_open = is_judged & ~has_settled & (entries > 0)
    judge = functools.partial(_judge, runner)
    return runner.when(is_open, judge, xp.zeros_like(is_open), is_open, run, course)


def _first_stage(runner: Runner, entries: Array) -> Array:
    """In entries. It has to hold some updates, also where the optimizer makes few."""
    stages = 4 if runner.task.optimizer.traits.updates_in_cycles else _STAGES
    return runner.xp.maximum(entries // stages, 1)


def _judge(runner: Runner, is_open: Array, run: Run, course: Course) -> Array:
    signs = _read_signs(runner, course)
    is_finite = runner.xp.isfinite(signs.end)
    is_far_up = signs.end - signs.start > _HUGE_AND_SOARING * abs(signs.start)
    is_open = is_open & is_finite & (signs.is_doubtful | is_far_up)
    weigh = functools.partial(_weigh, runner)
    return runner.when(is_open, weigh, ~is_finite, is_open, run, course.entries, signs)


def _read_signs(runner: Runner, course: Course) -> _Signs:
    xp, in_batches = runner.xp, runner.task.batching.size > 0
    losses, entries, end = course.losses.astype(float), course.entries, course.end.astype(float)
    time = xp.arange(losses.shape[-1])
    counts = (time <= entries[..., None]) & ~xp.isnan(losses)
    lowest_entry = xp.where(counts, losses, np.inf).argmin(axis=-1)
    start, low = losses[..., 0], entry(xp, losses, lowest_entry)
    # With mini-batches the last entry is a mean over the batches that led up to `end`.
    before = xp.where(counts & (in_batches | (time < entries[..., None])), losses, -np.inf)
    top_since_low = xp.where(time >= lowest_entry[..., None], before, low[..., None]).max(axis=-1)

    is_near_its_top = 2 * (end - low) > xp.maximum(top_since_low - low, 0)
    noise = (_NOISE_IN_BATCHES if in_batches else _NOISE) * abs(low)
    rounding = 1e3 * np.finfo(course.losses.dtype).eps ** 2 * abs(start)
    is_over_noise = end - low > xp.fmin(noise, start - low) + rounding
    shows_a_trend = (entries > 2) | (end - low > abs(start))
    growth = _steady_growth(xp, losses, lowest_entry, entries)
    is_doubtful = (growth > 0) | (is_near_its_top & is_over_noise & shows_a_trend)
    return _Signs(start, low, before.max(axis=-1), end, growth, is_doubtful)


def _steady_growth(xp: Any, losses: Array, lowest_entry: Array, last: Array) -> Array:
    """The logarithm of the factor by which the rise has grown with each entry, or 0 if it varied.

    Too large a step multiplies the error by the same factor each time.
    """
    gap = xp.maximum((last - lowest_entry) // 6, 1)
    spots = last[..., None] - gap[..., None] * xp.arange(3, -1, -1)
    rises = xp.diff(xp.take_along_axis(losses, xp.maximum(spots, 0), axis=-1))
    growths = xp.diff(xp.log(rises))
    earlier, later = growths[..., 0], growths[..., 1]
    is_steady = (spots[..., 0] >= 0) & (abs(later - earlier) < 0.05 * later)
    return xp.where(is_steady, later / gap, 0)


def _weigh(runner: Runner, is_open: Array, run: Run, entries: Array, signs: _Signs) -> Array:
    xp, (start, low, peak, end, growth, is_doubtful) = runner.xp, signs
    batching = runner.task.batching
    if runner.task.takes_step:  # It may rise by design, so from here on it stays as it ended.
        run = run._replace(settings=run.settings._replace(least_step=run.step))
        first, _ = runner.begin(run.settings)
        start = xp.fmax(start, runner.score(run.settings, first.scored).loss)
    # A start at the optimum gives no scale, but a model that knows nothing does.
    zeros = run.scored._replace(params=[xp.zeros_like(leaf) for leaf in run.params])
    blank = runner.score(run.settings, zeros).loss
    scale = xp.fmax(xp.fmax(abs(start), xp.where(xp.isfinite(blank), abs(blank), 0)), 1)
    if batching.is_fed:  # A copy would have no batches to go on with.
        return end - start > _HUGE_AND_SOARING * scale
    # Adaptive optimizers overshoot most at first; a blow-up is worst at the end.
    is_soaring = (end > (_LEAP_IN_BATCHES if batching.size else _LEAP) * peak) & (
        peak - start > scale
    )
    is_huge = end - start > xp.where(is_soaring, _HUGE_AND_SOARING, _HUGE) * scale

    goal = _PROOF * xp.fmax(scale, xp.fmax(peak, end) - low)
    least = math.ceil(_LEAST_STEPS / _entry_steps(runner))
    usual = xp.maximum(_BUDGETS * entries.astype(float), least)
    needed = 2 * xp.log(goal / (end - low)) / growth
    allowed = xp.where(needed < _STEADY_BUDGETS * usual, xp.fmax(needed, usual), usual)
    copy = _Copy(
        run=_without_stop_rules(xp, run),
        entry=xp.zeros_like(entries),
        stage=_first_stage(runner, entries),
        done=xp.zeros_like(end),
        goes_on=is_open & is_doubtful & ~is_huge,
        is_proven=is_huge,
    )
    trial, go_on = _Trial(low, end - low, goal, allowed), functools.partial(_go_on, runner)
    return runner.repeat(lambda copy: copy.goes_on, go_on, copy, trial, entries).is_proven


def _entry_steps(runner: Runner) -> int:
    """`record_every` may be far beyond the budget."""
    batching = runner.task.batching
    return min(batching.steps_per_entry, max(runner.budget, batching.steps_per_epoch))


def _without_stop_rules(xp: Any, run: Run) -> Run:
    gtol, patience = run.settings.gtol, run.settings.patience
    settings = run.settings._replace(
        gtol=None if gtol is None else xp.zeros_like(gtol),
        patience=None if patience is None else xp.full_like(patience, NEVER),
    )
    return run._replace(settings=settings)


def _go_on(runner: Runner, copy: _Copy, trial: _Trial, entries: Array) -> _Copy:
    """One more stage. A copy is dropped once it falls behind the pace that would reach its goal."""
    xp, batching = runner.xp, runner.task.batching
    length = xp.where(copy.goes_on, xp.minimum(copy.stage, entries - copy.entry), 0)
    first, last = (number * _entry_steps(runner) for number in (copy.entry, copy.entry + length))
    run = runner.run_to_stop_step(copy.run._replace(step=first, stop_step=last))
    done = copy.done + length

    # A schedule must not run on past its budget.
    counters = runner.task.optimizer.traits.counters
    is_overtime, state = (
        entries + done > entries_in(batching, runner.budget),
        [*run.optimizer_state],
    )
    for counter in counters:
        state[counter] = where(xp, is_overtime, copy.run.optimizer_state[counter], state[counter])

    rise = runner.score(run.settings, run.scored).loss - trial.low
    is_proven = (rise >= trial.goal) | (run.failed_step != NEVER)
    keeps_pace = rise >= trial.rise * (trial.goal / trial.rise) ** (done / trial.allowed)
    return _Copy(
        run=run._replace(optimizer_state=state),
        entry=(copy.entry + length) % xp.maximum(entries, 1),
        stage=copy.stage if counters else copy.stage + xp.minimum(copy.stage, entries - copy.stage),
        done=done,
        goes_on=keeps_pace & ~is_proven,
        is_proven=is_proven,
    )
