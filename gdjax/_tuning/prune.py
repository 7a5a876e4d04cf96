"""Drops the runs of a sweep that have fallen behind.

Ranking runs by their score so far favours large rates, which start fast. But a small rate retraces
the path of a larger one, later. So a run is ranked by its hope: the best score, now, among the
rates whose progress it can still match. Neighbouring rates share a hope and are thinned evenly.
"""

import math
from collections.abc import Sequence

import numpy as np

from gdjax._host.job import Job
from gdjax._result.status import Stop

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


def standings(job: Job, runs: np.ndarray) -> np.ndarray:
    """Each run's best recent score: one noisy epoch should not end it."""
    plan, state = job.problem.task.plan, job.state
    epochs, batches = divmod(job.step, plan.steps_per_epoch)
    validates = job.history.validation_loss is not None
    scores = list(job.history.deciding[max(1, math.ceil(0.9 * epochs)) : epochs + 1, runs])
    if state.runs.best:
        scores.append(state.runs.best.validation_loss[runs])
    if batches and validates:
        scores.append(job.assess(state.params, runs, training=False).validation_loss)
    elif batches and not epochs:
        scores.append(job.partial_epoch_loss()[runs])
    return np.fmin.reduce([np.full(len(runs), np.inf), *scores])


def _handicap(job: Job, runs: np.ndarray) -> np.ndarray | float:
    """What the runs' scores gain from their batch size alone, as those of a summed loss do."""
    if not job.problem.common_task:
        return 0.0
    validates = job.history.validation_loss is not None
    own, alike = (
        assess(job.state.params, runs, training=not validates).deciding
        for assess in (job.assess, job.assess_alike)
    )
    with np.errstate(all="ignore"):
        return np.nan_to_num(alike - own, nan=np.inf)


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
    hope = np.minimum.reduceat(np.append(scores, np.inf), np.column_stack([low, high]).ravel())[::2]
    bar = np.sort(hope)[count - 1]
    sure, tied = np.flatnonzero(hope < bar), np.flatnonzero(hope == bar)
    places = count - len(sure)
    chosen = tied[((np.arange(places) + 0.5) * len(tied) / places).astype(int)]
    leader = scores.argmin()
    if leader in tied and leader not in chosen:
        chosen[np.abs(chosen - leader).argmin()] = leader
    return order[np.concatenate([sure, chosen])]


def _rates(job: Job) -> np.ndarray:
    return job.problem.settings.optimizer.get("learning_rate", np.ones(len(job.everyone)))
