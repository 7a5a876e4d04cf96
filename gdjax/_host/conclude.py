"""Reads a job as it stands into the arrays behind `Result` and `Sweep`."""

import jax
import numpy as np

from gdjax._core import fit
from gdjax._core.state import DIVERGED, Ending, Iterate, Scores
from gdjax._core.task import Settings
from gdjax._host.job import Job
from gdjax._host.resume import SavedWork
from gdjax._host.runner import HostRunner
from gdjax._host.tiles import take
from gdjax._problem.guards.uphill import uphill_arrays
from gdjax._result.outcome import Outcome
from gdjax._result.result import Naming


@np.errstate(all="ignore")  # NaN and overflow are everyday values to the core.
def ending_of(job: Job, *, can_score: bool = True) -> Ending:
    """Without `can_score`, as when the data can no longer be read, the last scores are NaN."""
    if not can_score:
        return fit.report(_Unscored(job), job.runs, job.records)
    ending = fit.finish(job.runner, job.runs, job.records)
    if not job.problem.common_task:
        return ending
    scores = job.common_runner.score(job.runs.settings, ending.chosen)
    return ending._replace(loss=scores.loss, validation_loss=scores.validation_loss)


def conclude(job: Job, *, can_score: bool = True) -> Outcome:
    problem, ending = job.problem, ending_of(job, can_score=can_score)
    floats = job.runs.settings.optimizer
    is_suspect = fit.is_among(ending.stop, DIVERGED).all() and not job.errors
    return Outcome(
        ending=ending,
        naming=Naming.of(problem),
        chosen_rates=floats["learning_rate"]
        if problem.auto and floats["learning_rate"].any()
        else None,
        errors=dict(job.errors),
        uphill=uphill_arrays(
            problem.task, take(floats, 0), problem.layout.names, is_suspect=is_suspect
        ),
        takes_step=problem.task.takes_step,
        recent_loss=job.runs.lately and job.runs.lately.mean,
        saved=SavedWork.of(job, ending.end_loss),
    )


class _Unscored(HostRunner):
    """Gives NaN for every score, and so runs nothing."""

    def __init__(self, job: Job) -> None:
        self.task, self._history = job.problem.task, job.records.history
        self.calendar = job.problem.calendar

    def score(self, settings: Settings, iterate: Iterate, *, training: bool = True) -> Scores:
        runs = len(settings.number)
        return jax.tree.map(lambda x: np.full(runs, np.nan, x.dtype), self._history)
