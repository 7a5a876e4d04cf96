"""`learning_rate="auto"`: two short probes narrow the range, and a pruned race picks the rate."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from gdjax._engine import explain, prune, sizing
from gdjax._engine.job import Job
from gdjax._engine.verdict import conclude
from gdjax._engine.workers import Workers
from gdjax._problem.problem import Problem
from gdjax._status import Stop

_CANDIDATES = 12
# Every decade, since the right rate for plain descent goes with 1 / (the scale of the loss).
_DECADES = np.arange(-22.0, 14.0)
_FIRST_PROBE_STEPS = 10
_SECOND_PROBE_SHARE = 0.03
# At each share of the budget, how many candidates stay in the race.
_RACE = {0.1: 8, 0.3: 5, 0.6: 3}


def with_chosen_rates(
    problem: Problem, workers: Workers, on_chunk: Callable[[Job], None]
) -> Problem:
    """Each run of the problem gets a search of its own, all side by side."""
    runs = np.arange(len(problem.members))
    width = sizing.tile_width(problem.model, len(runs) * _CANDIDATES)

    def start(exponents: np.ndarray, steps: int) -> Job:
        trial = problem.at_rates(np.repeat(runs, exponents.shape[1]), _rounded(exponents).ravel())
        return Job(dataclasses.replace(trial, steps=min(steps, problem.steps)), workers, width)

    def run_to(job: Job, step: int) -> None:
        for _ in job.run_to(step):
            on_chunk(job)

    def standings(job: Job) -> np.ndarray:
        scores = np.full(len(job.everyone), np.inf)
        if len(alive := job.alive):
            scores[alive] = prune.standings(job, alive)
        converged = job.state.runs.stop == Stop.CONVERGED
        return np.where(converged, job.latest_scores(), scores).reshape(len(runs), -1)

    def probe(exponents: np.ndarray, steps: int) -> np.ndarray:
        job = start(exponents, steps)
        explain.refuse_bad_start(job)
        run_to(job, job.problem.steps)
        explain.refuse_bad_gradient(job)
        return exponents[runs, _leaders(job, standings(job)), None]

    leader = probe(np.tile(_DECADES, (len(runs), 1)), _FIRST_PROBE_STEPS)
    steps = max(2 * _FIRST_PROBE_STEPS, math.ceil(_SECOND_PROBE_SHARE * problem.steps))
    leader = probe(leader + np.linspace(-1.75, 1, _CANDIDATES), steps)
    # Only overfitting lets a rate that far behind win, and only validation data show it.
    below = prune.BELOW if problem.model.validation else 0.6
    lowest = below * math.log10(min(steps / max(problem.steps, 1), 0.5)) - 0.15
    exponents = leader + np.linspace(lowest, 0.4, _CANDIDATES)

    race = start(exponents, problem.steps)
    for share, count in _RACE.items():
        run_to(race, math.ceil(share * problem.steps))
        for run, scores in enumerate(standings(race)):
            kept = prune.survivors(
                scores, 10 ** exponents[run], np.zeros(_CANDIDATES), share, count
            )
            dropped = np.setdiff1d(np.arange(_CANDIDATES), kept) + run * _CANDIDATES
            race.retire(np.intersect1d(dropped, race.alive), Stop.PRUNED)
        race.narrow()
    run_to(race, problem.steps)
    outcome = conclude(race)
    scores = outcome.loss if outcome.validation_loss is None else outcome.validation_loss
    failed = np.isin(outcome.stop, [Stop.NOT_FINITE, Stop.BLEW_UP, Stop.PRUNED]) | np.isnan(scores)
    winners = _leaders(race, np.where(failed, np.inf, scores).reshape(len(runs), -1))
    return problem.at_rates(runs, _rounded(exponents[runs, winners]))


def _leaders(job: Job, scores: np.ndarray) -> np.ndarray:
    """For each run, its best candidate: the first to meet `gtol`, or else the lowest score."""
    converged = (job.state.runs.stop == Stop.CONVERGED) & (job.history.validation_loss is None)
    steps = np.where(converged, job.steps_done, np.inf).reshape(scores.shape)
    return np.lexsort((scores, steps))[:, 0]


def _rounded(exponents: np.ndarray) -> np.ndarray:
    """Rates of three digits, which a user can type."""
    return np.char.mod("%.2e", 10.0**exponents).astype(float)
