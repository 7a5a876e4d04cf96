"""Reads a job as it stands: the parameters to return, their scores, and why each run stopped."""

import jax
import numpy as np

from gdjax._core.blowup import blown_up
from gdjax._core.state import Scores
from gdjax._host.explain import uphill_arrays
from gdjax._host.job import Job
from gdjax._host.resume import Earlier, describe
from gdjax._host.runner import where
from gdjax._result.result import Outcome
from gdjax._result.status import Stop

_JUDGED = Stop.COMPLETED, Stop.MAX_STEPS, Stop.NO_IMPROVEMENT, Stop.CALLBACK, Stop.PRUNED
_IS_JUDGED = np.array([stop in _JUDGED for stop in Stop])


def conclude(job: Job, *, can_score: bool = True) -> Outcome:
    """Without `can_score`, as when the data can no longer be read, the last scores are NaN."""
    problem, state, steps = job.problem, job.state, job.steps_done
    plan = problem.task.plan
    params = state.params
    if can_score:
        scores = job.assess(params, job.everyone)
    else:
        scores = jax.tree.map(lambda timeline: np.full_like(timeline[0], np.nan), job.history)
    epochs = -(-steps // plan.steps_per_epoch)
    history, end_loss = _with_partial_epochs(job, scores, epochs), scores.loss
    stop = state.runs.stop.copy()
    if can_score:
        if job.step >= problem.steps:
            stop[stop == Stop.RUNNING] = Stop.MAX_STEPS if plan.checks_gradient else Stop.COMPLETED
        judged = job.everyone[_IS_JUDGED[stop]]
        stop[blown_up(job, judged, history.loss, epochs, end_loss)] = Stop.BLEW_UP

    if best := state.runs.best:
        # A last, partial epoch is scored only here.
        improved = (steps % plan.steps_per_epoch > 0) & (
            scores.validation_loss < best.validation_loss
        )
        params = where(improved, params, best.params)
    if can_score and (best or problem.common_task):
        scores = job.assess_alike(params, job.everyone)

    names = [
        "loss",
        *["validation_loss"] * bool(problem.task.validation),
        *problem.arguments.metrics,
    ]
    trajectory = [timeline[: steps.max() + 1] for timeline in job.trajectory]
    rates = state.runs.settings.optimizer["learning_rate"] if problem.auto else np.zeros(0)
    all_diverged = ((stop == Stop.NOT_FINITE) | (stop == Stop.BLEW_UP)).all()
    return Outcome(
        layout=problem.layout,
        params=problem.layout.as_given(params),
        loss=scores.loss,
        validation_loss=scores.validation_loss,
        end_loss=end_loss,
        stop=stop,
        steps=steps,
        epochs=epochs,
        history=dict(zip(names, jax.tree.leaves(history), strict=True)),
        trajectory=problem.layout.as_given(trajectory) if trajectory else None,
        chosen_rates=rates if rates.any() else None,
        errors=dict(job.errors),
        uphill=uphill_arrays(job, all_diverged),
        earlier=Earlier(job.save(), describe(problem), end_loss, plan.steps_per_epoch),
    )


def _with_partial_epochs(job: Job, last: Scores, epochs: np.ndarray) -> Scores:
    """The history so far, with an entry for each epoch that a run left unfinished."""
    plan = job.problem.task.plan
    history = jax.tree.map(lambda timeline: timeline[: epochs.max() + 1], job.history)
    (runs,) = np.nonzero(job.steps_done % plan.steps_per_epoch)
    if not len(runs):
        return history
    entries = jax.tree.map(lambda column: column[runs], last)
    entries = entries._replace(loss=job.partial_epoch_loss()[runs])
    history = jax.tree.map(np.copy, history)
    for timeline, entry in zip(*map(jax.tree.leaves, (history, entries)), strict=True):
        timeline[epochs[runs], runs] = entry
    return history
