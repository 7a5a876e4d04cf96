"""Tells a loss that blew up, but stayed finite, from one that rose for a healthy reason.

Noise, weight decay and Adam's spikes all raise a loss, at times just as an unstable rate does. So
a huge rise is a blow-up, a run that ends near its lowest loss is healthy, and in between a copy of
the run goes on: only an unstable one keeps on growing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gdjax._core.state import NEVER
from gdjax._host.job import Job
from gdjax._host.runner import Snapshot, take
from gdjax._result.status import Stop

# Rises above the start, in units of the loss's scale, that need no further proof.
_HUGE, _HUGE_AND_SOARING = 1e8, 1e4
# A copy has blown up once its loss has risen this many times higher than any seen before.
_PROOF = 1e6
# It has so many times the run's steps to get there, or longer if its growth is slow but steady.
_BUDGETS, _STEADY_BUDGETS, _LEAST_STEPS = 4, 64, 1024
_STAGES = 32  # The first look at a copy comes after this part of the run's length.
# A rise below this share of the lowest loss is everyday noise, and not worth the time to look into.
_NOISE, _NOISE_IN_BATCHES = 0.05, 1.0


def blown_up(
    job: Job, runs: np.ndarray, history: np.ndarray, epochs: np.ndarray, end: np.ndarray
) -> np.ndarray:
    """Which of `runs` blew up. `end` is each run's last loss, and `epochs` its last entry."""
    with np.errstate(all="ignore"):
        lately = history[np.maximum(epochs - _first_stage(job, epochs), 0), job.everyone]
        has_settled = (end <= history[0]) & (end - lately <= 1e-3 * np.abs(end))
        runs = runs[~has_settled[runs] & (epochs[runs] > 0)]
        verdicts = np.zeros(len(runs), bool)
        # Runs of one length are judged together, so that none depends on the others.
        for length in np.unique(epochs[runs]):
            alike = epochs[runs] == length
            losses = history[: length + 1, runs[alike]].astype(float)
            verdicts[alike] = _judge(job, runs[alike], losses, end[runs[alike]].astype(float))
    return runs[verdicts]


def _first_stage(job: Job, epochs: Any) -> Any:
    """In epochs. It has to hold some updates, also where the optimizer makes few."""
    stages = 4 if job.problem.task.optimizer.traits.updates_in_cycles else _STAGES
    return np.maximum(epochs // stages, 1)


class _Trial(NamedTuple):
    """What the copies of some runs have to do in order to count as blown up."""

    runs: np.ndarray
    low: np.ndarray  # the lowest loss so far, from which rises are measured
    rise: np.ndarray  # where the run ended
    goal: np.ndarray  # the rise to reach
    epochs: np.ndarray  # the time allowed


def _judge(job: Job, runs: np.ndarray, losses: np.ndarray, end: np.ndarray) -> np.ndarray:
    plan, epochs = job.problem.task.plan, len(losses) - 1
    start, low = losses[0], np.fmin.reduce(losses)
    # With mini-batches the last entry is a mean over the epoch that led up to `end`.
    before = losses if plan.batch_size else losses[:-1]
    growth = _steady_growth(losses)
    is_doubtful = (growth > 0) | _ends_on_a_rise(job, losses, before, end)
    verdicts = ~np.isfinite(end)
    if not (is_doubtful | (end - start > _HUGE_AND_SOARING * np.abs(start))).any():
        return verdicts

    # A start at the optimum gives no scale, but a model that knows nothing does.
    blank = job.assess([np.zeros_like(leaf) for leaf in job.state.params], runs).loss
    scale = np.fmax(np.fmax(np.abs(start), np.abs(np.nan_to_num(blank, posinf=0, neginf=0))), 1)
    # Adaptive optimizers overshoot most at first; a blow-up is worst at the end.
    peak = np.fmax.reduce(before)
    is_soaring = (end > 2 * peak) & (peak - start > scale)
    verdicts |= end - start > np.where(is_soaring, _HUGE_AND_SOARING, _HUGE) * scale

    goal = _PROOF * np.fmax(scale, np.fmax(peak, end) - low)
    allowed = max(_BUDGETS * epochs, math.ceil(_LEAST_STEPS / plan.steps_per_epoch))
    needed = 2 * np.log(goal / (end - low)) / growth
    time = np.where(needed < _STEADY_BUDGETS * allowed, np.fmax(needed, allowed), allowed)
    doubts = is_doubtful & ~verdicts
    trial = take(_Trial(runs, low, end - low, goal, time), doubts)
    verdicts[doubts] = np.isin(trial.runs, _keep_growing(job, trial, epochs))
    return verdicts


def _ends_on_a_rise(
    job: Job, losses: np.ndarray, before: np.ndarray, end: np.ndarray
) -> np.ndarray:
    start, low = losses[0], np.fmin.reduce(losses)
    since_low = np.arange(len(before))[:, None] >= _lowest_entry(losses)
    is_near_its_top = 2 * (end - low) > np.fmax.reduce(before - low, where=since_low, initial=0)
    noise = (_NOISE_IN_BATCHES if job.problem.task.plan.batch_size else _NOISE) * np.abs(low)
    rounding = 1e3 * np.finfo(job.history.loss.dtype).eps ** 2 * np.abs(start)
    is_over_noise = end - low > np.fmin(noise, start - low) + rounding
    shows_a_trend = (len(losses) > 3) | (end - low > np.abs(start))
    return is_near_its_top & is_over_noise & shows_a_trend


def _steady_growth(losses: np.ndarray) -> np.ndarray:
    """The logarithm of the factor by which the rise has grown in each epoch, or 0 if it varied.

    Too large a step multiplies the error by the same factor each time.
    """
    last = len(losses) - 1
    gap = np.maximum((last - _lowest_entry(losses)) // 6, 1)
    entries = last - gap * np.arange(3, -1, -1)[:, None]
    rises = np.diff(np.take_along_axis(losses, np.maximum(entries, 0), axis=0), axis=0)
    earlier, later = np.diff(np.log(rises), axis=0)
    is_steady = (entries[0] >= 0) & (np.abs(later - earlier) < 0.05 * later)
    return np.where(is_steady, later / gap, 0)


def _lowest_entry(losses: np.ndarray) -> np.ndarray:
    return np.nan_to_num(losses, nan=np.inf).argmin(axis=0)


def _keep_growing(job: Job, trial: _Trial, epochs: int) -> list[int]:
    """The runs whose copies reach their goal. A copy is dropped once it falls behind that pace."""
    task, per_epoch = job.problem.task, job.problem.task.plan.steps_per_epoch
    _, copies, shown = job.state.take(trial.runs)
    never = np.full(len(trial.runs), NEVER, np.int32)
    copies = copies._replace(
        settings=copies.settings._replace(gtol=np.zeros_like(copies.settings.gtol), patience=never),
        last_step=never,
        stop=np.full_like(never, Stop.RUNNING),
    )
    counters, proven = task.optimizer.traits.counters, []
    done, stage = 0, int(_first_stage(job, epochs))
    while len(trial.runs):
        first = done % epochs  # The copies take the run's batches again.
        last = min(first + stage, epochs)
        now, loss = job.run_copies(Snapshot(first * per_epoch, copies, shown), last * per_epoch)
        done, stage = done + last - first, stage if counters else min(2 * stage, epochs)
        if epochs + done > job.problem.epochs:  # A schedule must not run on past its budget.
            for entry in counters:
                now.runs.optimizer_state[entry] = copies.optimizer_state[entry]
        rise = loss - trial.low
        is_proven = (rise >= trial.goal) | (now.runs.failed_step != NEVER)
        proven += trial.runs[is_proven].tolist()
        keeps_pace = rise >= trial.rise * (trial.goal / trial.rise) ** (done / trial.epochs)
        trial, (copies, shown) = take((trial, now[1:]), keeps_pace & ~is_proven)
    return proven
