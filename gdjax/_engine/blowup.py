"""Tells a loss that blew up, but stayed finite, from one that rose for a healthy reason.

Noise, weight decay and Adam's spikes all raise a loss, at times just as an unstable rate does. So
where the history leaves doubt, a copy of the run goes on: only an unstable one keeps on growing.
"""

import math

import numpy as np

from gdjax._engine.job import Job
from gdjax._engine.state import NEVER
from gdjax._engine.tile import Snapshot, take
from gdjax._status import Stop

# A copy has blown up once its loss has risen this many times higher than any seen before. It has
# four times the run's steps to get there, and is dropped as soon as it falls behind that pace.
_PROOF = 1e6
_BUDGETS, _LEAST_STEPS = 4, 1024
_STAGES = 32  # The first look at a copy comes after this part of the run's length.


def blown_up(
    job: Job, runs: np.ndarray, history: np.ndarray, epochs: np.ndarray, end: np.ndarray
) -> np.ndarray:
    """Which of `runs` blew up. `end` is each run's last loss, and `epochs` its last entry."""
    with np.errstate(all="ignore"):
        earlier = history[np.maximum(epochs - np.maximum(epochs // _STAGES, 1), 0), job.everyone]
        settled = (end <= history[0]) & (end - earlier <= 1e-3 * np.abs(end))
        runs = runs[~settled[runs] & (epochs[runs] > 0)]
        verdicts = np.zeros(len(runs), bool)
        # Runs of one length are judged together, so that none depends on the others.
        for length in np.unique(epochs[runs]):
            alike = epochs[runs] == length
            losses = history[: length + 1, runs[alike]].astype(float)
            verdicts[alike] = _judge(job, runs[alike], losses, end[runs[alike]].astype(float))
    return runs[verdicts]


def _judge(job: Job, runs: np.ndarray, losses: np.ndarray, end: np.ndarray) -> np.ndarray:
    plan, start, low = job.problem.model.plan, losses[0], np.fmin.reduce(losses)
    # With mini-batches the last entry is a mean over the epoch that led up to `end`.
    before = losses if plan.batch_size else losses[:-1]
    peak, rise = np.fmax.reduce(before), end - low
    since_low = np.arange(len(before))[:, None] >= np.nan_to_num(losses, nan=np.inf).argmin(axis=0)
    is_climbing = 2 * rise > np.fmax.reduce(before - low, where=since_low, initial=0)
    # Less than this is everyday noise or rounding, and not worth the time to look into.
    noise = (1.0 if plan.batch_size else 0.05) * np.abs(low)
    rounding = 1e3 * np.finfo(job.history.loss.dtype).eps ** 2 * np.abs(start)
    is_large = rise > np.fmin(noise, start - low) + rounding
    is_doubtful = is_climbing & is_large & ((len(losses) > 3) | (rise > np.abs(start)))
    verdicts = ~np.isfinite(end)
    if not (is_doubtful | (end - start > 1e4 * np.abs(start))).any():
        return verdicts

    # A start at the optimum gives no scale, but a model that knows nothing does.
    blank = job.assess([np.zeros_like(leaf) for leaf in job.state.params], runs).loss
    scale = np.fmax(np.abs(start), np.abs(np.nan_to_num(blank, posinf=0, neginf=0)))
    # Adaptive optimizers overshoot most at first; a blow-up is worst at the end.
    unit = np.fmax(scale, 1)
    is_soaring = (end > 2 * peak) & (peak - start > unit)
    verdicts |= end - start > np.where(is_soaring, 1e4, 1e8) * unit
    doubts = is_doubtful & ~verdicts
    proof = _PROOF * np.fmax(scale, np.fmax(peak, end) - low)
    verdicts[doubts] = _keep_growing(
        job, runs[doubts], len(losses) - 1, low[doubts], rise[doubts], proof[doubts]
    )
    return verdicts


def _keep_growing(
    job: Job, runs: np.ndarray, epochs: int, low: np.ndarray, rise: np.ndarray, proof: np.ndarray
) -> np.ndarray:
    """Whether copies of these runs, `rise` above their `low`, go on to rise by `proof`."""
    per_epoch = job.problem.model.plan.steps_per_epoch
    allowed = max(_BUDGETS * epochs, math.ceil(_LEAST_STEPS / per_epoch))
    copies, shown = take(job.state[1:], runs)
    never = np.full(len(runs), NEVER, np.int32)
    copies = copies._replace(
        settings=copies.settings._replace(gtol=np.zeros_like(copies.settings.gtol), patience=never),
        last_step=never,
        stop=np.full_like(never, Stop.RUNNING),
    )
    # A schedule must not run on far past the budget, so counters are set back after each stage.
    counters = {i: x for i, x in enumerate(copies.optimizer_state) if x.dtype.kind == "i"}
    verdicts, open_cases = np.zeros(len(runs), bool), np.arange(len(runs))
    done, stage = 0, max(1, epochs // _STAGES)
    while len(open_cases) and done < allowed:
        first = done % epochs  # The copies take the budget's batches again.
        last = min(first + stage, epochs)
        now, loss = job.run_copies(Snapshot(first * per_epoch, copies, shown), last * per_epoch)
        done, stage = done + last - first, stage if counters else min(2 * stage, epochs)
        risen, goal = loss - low[open_cases], proof[open_cases]
        is_proven = (risen >= goal) | (now.runs.failed_step != NEVER)
        verdicts[open_cases] = is_proven
        pace = rise[open_cases] * (goal / rise[open_cases]) ** (done / allowed)
        going = ~is_proven & (risen >= pace)
        copies, shown = take(now[1:], going)
        open_cases = open_cases[going]
        for position, counter in counters.items():
            copies.optimizer_state[position] = counter[open_cases]
    return verdicts
