"""Reads a job as it stands into the arrays behind `Result` and `Sweep`."""

import jax
import numpy as np

from gdjax._core import fit
from gdjax._core.state import DIVERGED, Scores
from gdjax._core.task import Settings
from gdjax._host.job import Job
from gdjax._host.resume import SavedWork
from gdjax._host.runner import HostRunner
from gdjax._host.tiles import take
from gdjax._problem.guards.uphill import uphill_arrays
from gdjax._result.outcome import Outcome
from gdjax._types import Leaves


@np.errstate(all="ignore")  # NaN and overflow are everyday values to the core.
def conclude(job: Job, *, can_score: bool = True) -> Outcome:
    """Without `can_score`, as when the data can no longer be read, the last scores are NaN."""
    problem, runs = job.problem, job.runs
    if can_score:
        ending = fit.finish(job.runner, runs, job.records)
    else:
        ending = fit.report(_Unscored(job), runs, job.records)
    if can_score and problem.common_task:
        scores = job.common_runner.score(runs.settings, ending.params)
        ending = ending._replace(loss=scores.loss, validation_loss=scores.validation_loss)

    floats = runs.settings.optimizer
    is_suspect = fit.is_among(ending.stop, DIVERGED).all() and not job.errors
    return Outcome(
        ending=ending,
        layout=problem.layout,
        history_names=problem.history_names,
        chosen_rates=floats["learning_rate"]
        if problem.auto and floats["learning_rate"].any()
        else None,
        errors=dict(job.errors),
        uphill=uphill_arrays(
            problem.task, take(floats, 0), problem.layout.names, is_suspect=is_suspect
        ),
        saved=SavedWork.of(job, ending.end_loss),
    )


class _Unscored(HostRunner):
    """Gives NaN for every score, and so runs nothing."""

    def __init__(self, job: Job) -> None:
        self.task, self._history = job.problem.task, job.records.history

    def score(self, settings: Settings, params: Leaves, *, training: bool = True) -> Scores:
        runs = len(settings.number)
        return jax.tree.map(lambda x: np.full(runs, np.nan, x.dtype), self._history)
