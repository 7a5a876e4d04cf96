"""Runs problems to their end. Everything that is not arithmetic happens here, between chunks."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gdjax._core.state import NEVER, Stop
from gdjax._data.iterables.feed import Feed
from gdjax._host import explain
from gdjax._host.checkpoint.checkpoint import Checkpoint
from gdjax._host.conclude import conclude
from gdjax._host.job import Job
from gdjax._host.progress import Progress
from gdjax._host.resume import SavedWork, carry_on, saved_rates
from gdjax._host.workers import Workers
from gdjax._problem.grid import Grid
from gdjax._problem.guards.readings import integer_checks, refuse_misread_batches
from gdjax._problem.problem import Problem
from gdjax._result.errors import Interrupted, SaveError
from gdjax._result.outcome import Outcome

# Gives a problem whose rate is "auto" its rates, and reports each chunk of its trials.
RateSearch = Callable[[Problem, Workers, Callable[[Job], None]], Problem]


class Pauses(NamedTuple):
    """Something to do to the jobs each time that they have spent a share of their budget."""

    shares: Iterable[float]  # rising
    action: Callable[[Sequence[Job], float], None] = lambda jobs, share: None
    prunes: bool = False
    # For a lone run: called at each entry of its history, and at its end.
    on_entry: Callable[[Job], None] | None = None


class Finished(NamedTuple):
    outcomes: list[Outcome]
    error: BaseException | None  # what cut the work short, for the caller to raise with the result


def solve(
    problems: Sequence[Problem],
    grid: Grid,
    pauses: Pauses,
    choose_rates: RateSearch,
    earlier: SavedWork | None = None,
) -> Finished:
    """`earlier` is work to carry on from, for a lone run."""
    for problem in problems:
        for check in integer_checks(problem):
            check.refuse()
    arguments, feed = problems[0].arguments, problems[0].arguments.feed
    jobs: list[Job] = []
    progress = Progress(arguments.progress)
    checkpoint = None
    if arguments.checkpoint:
        checkpoint = Checkpoint(arguments.checkpoint, arguments.devices, grid, prunes=pauses.prunes)

    def start(number: int, *, search: bool) -> Job:
        problem = problems[number]
        runs = np.arange(len(problem.members))
        if problem.auto:
            rates = earlier and saved_rates(earlier)
            if rates is None and checkpoint:
                rates = checkpoint.rates(number, len(runs))
            if rates is not None:
                problem = problem.at_rates(runs, rates)
            elif search:
                problem = choose_rates(problem, workers, progress.update_search)
        job = Job(problem, workers)
        explain.refuse_bad_start(job)
        if earlier and (earlier.step or not problem.auto):
            carry_on(job, earlier, "resume")
        return job

    def run_to(share: float) -> None:
        for limit in _fed(jobs, feed, _step_at(share, jobs[0])) if feed else [int(NEVER)]:
            for job in jobs:
                for _ in _chunks(job, min(limit, _step_at(share, job)), pauses.on_entry):
                    progress.update(jobs)
                    if checkpoint:
                        checkpoint.save_if_due(jobs)

    def train() -> None:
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
        if pauses.on_entry:
            pauses.on_entry(jobs[0])
        for job in jobs if feed and feed.is_dry else ():
            job.retire(job.alive, Stop.RAN_DRY)

    with (
        checkpoint.locked() if checkpoint else contextlib.nullcontext(),
        Workers(problems) as workers,
    ):
        try:
            jobs.extend(start(number, search=True) for number in range(len(problems)))
            if checkpoint:
                checkpoint.restore(jobs)
            try:
                train()
            except Exception as error:  # Such as a callback's, or a file's.
                return _finish(jobs, checkpoint, error)
            for job in jobs:
                explain.refuse_bad_gradient(job)
            return _finish(jobs, checkpoint, None)
        except KeyboardInterrupt:
            jobs += [start(number, search=False) for number in range(len(jobs), len(problems))]
            return _finish(
                jobs,
                checkpoint,
                Interrupted("Interrupted by Ctrl-C; .result holds the work so far."),
            )
        except SaveError as error:
            return _finish(jobs, checkpoint, error)
        finally:
            progress.close(jobs)
            if feed and jobs:
                feed.close(used=max(int(job.steps_done.max()) for job in jobs))


def _chunks(job: Job, target: int, on_entry: Callable[[Job], None] | None) -> Iterator[None]:
    if not on_entry:
        yield from job.run_to(target)
        return
    calendar = job.problem.calendar
    while job.step < target and len(job.alive):
        done = calendar.entries_done(job.step)
        if job.step == calendar.step_of(done):  # Restored work may stand at one too.
            on_entry(job)
        yield from job.run_to(min(target, int(calendar.step_of(done + 1))))


def _fed(jobs: Sequence[Job], feed: Feed, target: int) -> Iterator[int]:
    """The steps to which the jobs go in turn, so that all take a batch before it is dropped."""
    while alive := [job for job in jobs if job.step < target and len(job.alive)]:
        if not (stretch := feed.read_to(min(job.step for job in alive))):
            return
        for job in alive:
            for stack in stretch.stacks:
                refuse_misread_batches(job.problem, feed, stack)
            job.runner.refuse_bad_rate_before(stretch.end)
        yield stretch.end
        explain.refuse_bad_batch(jobs, feed)


def _finish(
    jobs: Sequence[Job], checkpoint: Checkpoint | None, error: BaseException | None
) -> Finished:
    try:
        if checkpoint and not isinstance(error, SaveError):
            checkpoint.save(jobs)
        return Finished([conclude(job) for job in jobs], error)
    except SaveError as failure:
        return _finish(jobs, None, failure)
    except Exception as failure:  # Scoring can fail as training did, and the steps still count.
        return Finished([conclude(job, can_score=False) for job in jobs], error or failure)


def _step_at(share: float, job: Job) -> int:
    return min(job.problem.steps, math.ceil(share * job.problem.steps - 1e-6))
