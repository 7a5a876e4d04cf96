"""Runs problems to their end. Everything that is not arithmetic happens here, between chunks."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gdjax._engine import explain
from gdjax._engine.checkpoint import Checkpoint
from gdjax._engine.job import Job
from gdjax._engine.progress import Progress
from gdjax._engine.resume import Earlier, carry_on
from gdjax._engine.search import with_chosen_rates
from gdjax._engine.verdict import conclude
from gdjax._engine.workers import Workers
from gdjax._problem.problem import Problem
from gdjax._result import CarriesResult, Interrupted, Outcome, SaveError


class Pauses(NamedTuple):
    """Something to do to the jobs each time that they have spent a share of their budget."""

    shares: Iterable[float]  # rising
    action: Callable[[Sequence[Job], float], None] = lambda jobs, share: None
    prunes: bool = False


class Finished(NamedTuple):
    outcomes: list[Outcome]
    error: CarriesResult | None  # what cut the work short, for the caller to raise with the result


def solve(problems: Sequence[Problem], pauses: Pauses, earlier: Earlier | None = None) -> Finished:
    """`earlier` is work to carry on from, for a lone run."""
    options = problems[0].options
    jobs: list[Job] = []
    progress = Progress(options.progress)
    checkpoint = None
    if options.checkpoint:
        checkpoint = Checkpoint(options.checkpoint, options.devices, prunes=pauses.prunes)

    def start(problem: Problem, *, search: bool) -> Job:
        if problem.auto and earlier:
            rates = earlier.saved.state.runs.settings.optimizer.get("learning_rate", np.zeros(1))
            problem = problem.at_rates(np.zeros(1, int), rates)
        elif problem.auto and search:
            problem = with_chosen_rates(problem, workers, progress.update_search)
        job = Job(problem, workers)
        explain.refuse_bad_start(job)
        if earlier:
            carry_on(job, earlier, "resume")
        return job

    def run_to(share: float) -> None:
        for job in jobs:
            for _ in job.run_to(_step_at(share, job)):
                progress.update(jobs)
                if checkpoint:
                    checkpoint.save_if_due(jobs)

    def finish(error: CarriesResult | None) -> Finished:
        try:
            if checkpoint and not isinstance(error, SaveError):
                checkpoint.save(jobs)
        except SaveError as failure:
            error = failure
        return Finished([conclude(job) for job in jobs], error)

    with Workers(problems) as workers:
        try:
            jobs.extend(start(problem, search=True) for problem in problems)
            if checkpoint:
                checkpoint.restore(jobs)
            for share in pauses.shares:
                if any(job.step > _step_at(share, job) for job in jobs):
                    continue  # Restored work has passed this pause.
                run_to(share)
                if not any(job.step == _step_at(share, job) for job in jobs):
                    break  # Every run has stopped.
                pauses.action(jobs, share)
                for job in jobs:
                    job.narrow()
            run_to(1.0)
            for job in jobs:
                explain.refuse_bad_gradient(job)
            return finish(None)
        except KeyboardInterrupt:
            jobs += [start(problem, search=False) for problem in problems[len(jobs) :]]
            return finish(Interrupted("Interrupted by Ctrl-C; .result holds the work so far."))
        except SaveError as error:
            return finish(error)
        finally:
            progress.close(jobs)


def _step_at(share: float, job: Job) -> int:
    return min(job.problem.steps, math.ceil(share * job.problem.steps - 1e-6))
