"""Drops the runs of a sweep that have fallen behind.

Ranking runs by their score so far favours large rates, which start fast. But a small rate retraces
the path of a larger one, later. So a run is ranked by the best score within its reach: that of any
rate whose progress it can still match. Neighbouring rates then tie, and are thinned evenly.
"""

import math
from collections.abc import Sequence

import numpy as np

from gdjax._core.state import Stop
from gdjax._core.step import recent_mean
from gdjax._host.job import Job
from gdjax._host.tiles import take

# At each share of the budget: the share of all runs to keep, and the least number.
SCHEDULE = {0.02: (16 / 64, 6), 0.1: (12 / 64, 4), 0.3: (10 / 64, 3), 0.7: (6 / 64, 2)}

# After a share s of the budget, the rate that ends best lies between the leader's times s to these
# powers. Lower, since less noise wins in the end; a little higher, since early scores are noisy.
BELOW, ABOVE = 1.0, -0.3


def prune(jobs: Sequence[Job], share: float, families: np.ndarray) -> None:
    """Runs of one family, numbered here in grid order, differ only in their rate."""
    alive = [job.alive for job in jobs]
    pairs = [(job, runs) for job, runs in zip(jobs, alive, strict=True) if len(runs)]
    if not pairs:
        return
    members = np.concatenate([job.problem.members[runs] for job, runs in pairs])
    rates = np.concatenate([_rates(job)[runs] for job, runs in pairs])
    scores = np.concatenate([standings(job, runs) + _handicap(job, runs) for job, runs in pairs])
    kept_share, least = SCHEDULE[share]
    count = max(least, math.ceil(kept_share * len(families)))
    kept = members[survivors(scores, rates, families[members], share, count)]
    for job, runs in pairs:
        job.retire(runs[~np.isin(job.problem.members[runs], kept)], Stop.PRUNED)


def standings(job: Job, numbers: np.ndarray) -> np.ndarray:
    """Each of these runs' best recent score: one noisy epoch should not end it."""
    runs, history = take(job.runs, numbers), job.records.history
    calendar = job.problem.calendar
    done = calendar.entries_done(job.step)
    scores = list(history.deciding[numbers, max(1, math.ceil(0.9 * done)) : done + 1].T)
    if runs.best:
        scores.append(runs.best.mark.validation_loss)
    if job.step > calendar.step_of(done):
        # A few recent batches say less than an epoch does, but more than a much older entry.
        if runs.lately and not job.problem.task.validation:
            scores.append(runs.lately.mean)
        elif runs.recent and not job.problem.task.validation:
            is_telling = not done or job.problem.arguments.record_every
            scores += [recent_mean(np, runs.recent).loss] if is_telling else []
        else:
            scores.append(
                job.runner.score(runs.settings, runs.scored, training=not runs.recent).deciding
            )
    return np.fmin.reduce([np.full(len(numbers), np.inf), *scores])


def _handicap(job: Job, numbers: np.ndarray) -> np.ndarray | float:
    """What the runs' scores gain from their batch size alone, as those of a summed loss do."""
    if not job.problem.common_task:
        return 0.0
    runs, validates = take(job.runs, numbers), job.problem.task.validation is not None
    own, common = (
        runner.score(runs.settings, runs.scored, training=not validates).deciding
        for runner in (job.runner, job.common_runner)
    )
    with np.errstate(all="ignore"):
        return np.nan_to_num(common - own, nan=np.inf)


def survivors(
    scores: np.ndarray, rates: np.ndarray, families: np.ndarray, share: float, count: int
) -> np.ndarray:
    """The positions of the `count` runs to keep."""
    if len(scores) <= count:
        return np.arange(len(scores))
    # One axis for all, with the families too far apart to meet.
    position = np.log10(np.clip(rates.astype(float), 1e-100, 1e100)) + 1000 * families
    order = np.argsort(position, kind="stable")
    position, scores, decades = position[order], scores[order], -math.log10(share)
    low = np.searchsorted(position, position + ABOVE * decades, "left")
    high = np.searchsorted(position, position + BELOW * decades, "right")
    edges = np.column_stack([low, high]).ravel()
    within_reach = np.minimum.reduceat(np.append(scores, np.inf), edges)[::2]
    bar = np.sort(within_reach)[count - 1]
    sure, tied = np.flatnonzero(within_reach < bar), np.flatnonzero(within_reach == bar)
    places = count - len(sure)
    chosen = tied[((np.arange(places) + 0.5) * len(tied) / places).astype(int)]
    leader = scores.argmin()
    if leader in tied and leader not in chosen:
        chosen[np.abs(chosen - leader).argmin()] = leader
    return order[np.concatenate([sure, chosen])]


def _rates(job: Job) -> np.ndarray:
    return job.problem.settings.optimizer.get("learning_rate", np.ones(len(job.problem.members)))
