"""`learning_rate="auto"`: two short probes narrow the range, and a pruned race picks the rate."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from gdjax._core import fit
from gdjax._core.state import DIVERGED, Stop
from gdjax._host import explain, sizing
from gdjax._host.conclude import ending_of
from gdjax._host.job import Job
from gdjax._host.workers import Workers
from gdjax._problem.problem import Problem
from gdjax._tuning import prune

_CANDIDATES = 12
# Every decade, since the right rate for plain descent goes with 1 / (the scale of the loss).
_DECADES = np.arange(-22.0, 14.0)
_FIRST_PROBE_UPDATES = 10
_LONGEST_PERIOD = 1024  # steps between updates
_SECOND_PROBE_SHARE = 0.03
# At each share of the budget, how many candidates stay in the race.
_RACE = {0.1: 8, 0.3: 5, 0.6: 3}
# Of parameters and optimizer state, in the trials that run at once. A job holds a few copies.
_TRIAL_BYTES = 2**27


def with_chosen_rates(
    problem: Problem, workers: Workers, on_chunk: Callable[[Job], None]
) -> Problem:
    """Each run of the problem gets a search of its own, all side by side."""
    runs = np.arange(len(problem.members))
    task, arguments = problem.task, dataclasses.replace(problem.arguments, trajectory=False)
    plain = dataclasses.replace(problem, arguments=arguments, common_task=None)

    def trials(exponents: np.ndarray, steps: int) -> _Trials:
        budget = dataclasses.replace(plain, steps=min(steps, problem.steps))
        return _Trials(budget, exponents, workers, on_chunk)

    # An optimizer that gathers gradients, as optax.MultiSteps does, moves once in many steps.
    decades, period = np.tile(_DECADES, (len(runs), 1)), 1
    while True:
        probe = trials(decades, _FIRST_PROBE_UPDATES * period)
        wait = period if task.optimizer.traits.updates_in_cycles else _FIRST_PROBE_UPDATES * period
        if period >= _LONGEST_PERIOD or wait >= problem.steps or probe.have_moved(wait):
            break
        period *= 2
    leader = probe.leaders(_standings)
    steps = max(2 * _FIRST_PROBE_UPDATES * period, math.ceil(_SECOND_PROBE_SHARE * problem.steps))
    probe = trials(leader + np.linspace(-1.75, 1, _CANDIDATES), steps)
    leader = probe.leaders(_standings)
    del probe
    # Only overfitting lets a rate that far behind win, and only validation data show it.
    below = prune.BELOW if problem.task.validation else 0.6
    lowest = below * math.log10(min(steps / max(problem.steps, 1), 0.5)) - 0.15
    exponents = leader + np.linspace(lowest, 0.4, _CANDIDATES)

    race = trials(exponents, problem.steps)
    for share, count in _RACE.items():
        standings, _ = race.read(math.ceil(share * problem.steps), _standings)
        for run, scores in enumerate(standings):
            kept = prune.survivors(
                scores, 10 ** exponents[run], np.zeros(_CANDIDATES), share, count
            )
            race.dropped[run, np.setdiff1d(np.arange(_CANDIDATES), kept)] = True
    return problem.at_rates(runs, _rounded(race.leaders(_final_scores)[:, 0]))


class _Trials:
    """Each run of a problem at several rates. Arrays here are shaped (runs, candidates)."""

    def __init__(
        self,
        problem: Problem,
        exponents: np.ndarray,
        workers: Workers,
        on_chunk: Callable[[Job], None],
    ) -> None:
        self.dropped = np.zeros(exponents.shape, bool)
        self._converged = np.zeros(exponents.shape, bool)
        self._problem, self._exponents = problem, exponents
        self._workers, self._on_chunk = workers, on_chunk
        runs = len(problem.members)
        self._at_once = max(runs, _TRIAL_BYTES // problem.task.bytes_per_run)
        self._width = sizing.tile_width(problem.task, min(runs * _CANDIDATES, self._at_once))
        self._kept: Job | None = None

    def have_moved(self, step: int) -> bool:
        """Whether the rates have made any difference by `step`."""

        def checksums(job: Job) -> np.ndarray:
            leaves = (leaf.reshape(len(leaf), -1) for leaf in job.runs.scored_params)
            with np.errstate(all="ignore"):
                sums = sum(np.abs(leaf).sum(axis=1, dtype=float) for leaf in leaves)
            return np.where(job.stops == Stop.RUNNING, sums, np.nan)

        found, _ = self.read(step, checksums)
        return bool((found != found[:, :1]).any())

    def leaders(self, score: Callable[[Job], np.ndarray]) -> np.ndarray:
        """For each run, the exponent that ends best: the first to meet `gtol`, or else lowest."""
        scores, steps = self.read(self._problem.steps, score)
        return np.take_along_axis(self._exponents, np.lexsort((scores, steps))[:, :1], axis=1)

    def read(self, step: int, score: Callable[[Job], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The scores at `step`, and the steps taken to meet `gtol`. Infinite if there is none."""
        scores, steps = np.full((2, *self.dropped.shape), np.inf)
        for candidates in self._groups():
            job = self._job(candidates)
            for _ in job.run_to(step):
                self._on_chunk(job)
            explain.refuse_bad_gradient(job)
            scores.flat[candidates] = score(job)
            self._converged.flat[candidates] = converged = job.stops == Stop.CONVERGED
            if not self._problem.task.validation:
                steps.flat[candidates] = np.where(converged, job.steps_done, np.inf)
            del job  # before the next is made
        return scores, steps

    def _groups(self) -> list[np.ndarray]:
        """Candidates that are too large to keep take turns, and begin again at each reading."""
        if self.dropped.size <= self._at_once:
            return [np.arange(self.dropped.size)]
        left = np.flatnonzero(~self.dropped | self._converged)
        return np.split(left, range(self._at_once, len(left), self._at_once))

    def _job(self, candidates: np.ndarray) -> Job:
        if job := self._kept:
            if self.dropped.any():
                job.retire(np.intersect1d(np.flatnonzero(self.dropped), job.alive), Stop.PRUNED)
                job.narrow()
            return job
        runs, rates = candidates // len(self.dropped[0]), self._exponents.flat[candidates]
        job = Job(self._problem.at_rates(runs, _rounded(rates)), self._workers, self._width)
        explain.refuse_bad_start(job)
        if self.dropped.size <= self._at_once:
            self._kept = job
        return job


def _standings(job: Job) -> np.ndarray:
    scores = np.full(len(job.problem.members), np.inf)
    if len(alive := job.alive):
        scores[alive] = prune.standings(job, alive)
    return np.where(job.stops == Stop.CONVERGED, job.latest_scores(), scores)


def _final_scores(job: Job) -> np.ndarray:
    ending = ending_of(job)
    scores = ending.loss if ending.validation_loss is None else ending.validation_loss
    failed = fit.is_among(ending.stop, (*DIVERGED, Stop.PRUNED)) | np.isnan(scores)
    return np.where(failed, np.inf, scores)


def _rounded(exponents: np.ndarray) -> np.ndarray:
    """Rates of three digits, which a user can type."""
    return np.char.mod("%.2e", 10.0**exponents).astype(float)
