"""Runs problems to their end. Everything that is not arithmetic happens here, between chunks."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gdjax._engine import explain
from gdjax._engine.job import Job
from gdjax._engine.progress import Progress
from gdjax._engine.verdict import conclude
from gdjax._engine.workers import Workers
from gdjax._problem.problem import Problem
from gdjax._result import Outcome

# The shares of the budget at which a sweep repacks its runs. Fixed, so that results repeat.
REPACKS = (1 / 64, 1 / 16, 1 / 4, 1 / 2)


class Pauses(NamedTuple):
    """Something to do to the jobs each time that they have spent a share of their budget."""

    shares: Iterable[float] = ()  # rising
    action: Callable[[Sequence[Job], float], None] = lambda jobs, share: None


class Finished(NamedTuple):
    outcomes: list[Outcome]
    interrupted: bool


def solve(problems: Sequence[Problem], pauses: Pauses) -> Finished:
    jobs: list[Job] = []
    progress = Progress(problems[0].options.progress)
    with Workers() as workers:
        try:
            for problem in problems:
                jobs.append(Job(problem, workers))
                explain.refuse_bad_start(jobs[-1])
            for share in pauses.shares:
                _run(jobs, share, progress)
                if not any(len(job.alive) for job in jobs):
                    break
                pauses.action(jobs, share)
            _run(jobs, 1.0, progress)
            for job in jobs:
                explain.refuse_bad_gradient(job)
            return Finished([conclude(job) for job in jobs], interrupted=False)
        except KeyboardInterrupt:
            jobs += [Job(problem, workers) for problem in problems[len(jobs) :]]
            return Finished([conclude(job) for job in jobs], interrupted=True)
        finally:
            progress.close(jobs)


def _run(jobs: Sequence[Job], share: float, progress: Progress) -> None:
    for job in jobs:
        problem = job.problem
        target = min(problem.steps, math.ceil(share * problem.steps - 1e-6))
        for _ in job.run_to(target):
            progress.update(jobs)
