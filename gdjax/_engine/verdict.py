"""Reads a job as it stands: the parameters to return, their scores, and why each run stopped."""

import jax
import numpy as np

from gdjax._engine import blowup
from gdjax._engine.job import Job
from gdjax._engine.resume import Earlier, describe
from gdjax._engine.state import Scores
from gdjax._engine.tile import where
from gdjax._result import Outcome
from gdjax._status import Stop


def conclude(job: Job) -> Outcome:
    problem, state, steps = job.problem, job.state, job.steps_done
    plan = problem.model.plan
    params, scores = state.params, job.assess(state.params, job.everyone)
    epochs = -(-steps // plan.steps_per_epoch)
    history = _with_partial_epochs(job, scores, epochs)
    stop = state.runs.stop.copy()
    if job.step >= problem.steps:
        stop[stop == Stop.RUNNING] = Stop.MAX_STEPS if plan.checks_gradient else Stop.COMPLETED
    stop[_blown_up(job, stop, history.loss, epochs, scores.loss)] = Stop.BLEW_UP
    end_loss = scores.loss

    if best := state.runs.best:
        # A last, partial epoch is scored only here.
        improved = (steps % plan.steps_per_epoch > 0) & (
            scores.validation_loss < best.validation_loss
        )
        params = where(improved, params, best.params)
        scores = job.assess(params, job.everyone)

    names = [
        "loss",
        *["validation_loss"] * bool(problem.model.validation),
        *problem.options.metrics,
    ]
    trajectory = [timeline[: steps.max() + 1] for timeline in job.trajectory]
    return Outcome(
        layout=problem.layout,
        params=params,
        loss=scores.loss,
        validation_loss=scores.validation_loss,
        end_loss=end_loss,
        stop=stop,
        steps=steps,
        epochs=epochs,
        history=dict(zip(names, jax.tree.leaves(history), strict=True)),
        trajectory=trajectory or None,
        chosen_rates=state.runs.settings.optimizer["learning_rate"] if problem.auto else None,
        earlier=Earlier(job.save(), describe(problem), end_loss, plan.steps_per_epoch),
    )


def _with_partial_epochs(job: Job, last: Scores, epochs: np.ndarray) -> Scores:
    """The history so far, with an entry for each epoch that a run left unfinished."""
    plan = job.problem.model.plan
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


def _blown_up(
    job: Job, stop: np.ndarray, history: np.ndarray, epochs: np.ndarray, end: np.ndarray
) -> np.ndarray:
    judged = (Stop.COMPLETED, Stop.MAX_STEPS, Stop.NO_IMPROVEMENT, Stop.CALLBACK, Stop.PRUNED)
    (runs,) = np.nonzero(~(end <= history[0]))
    runs = runs[np.isin(stop[runs], judged)] if len(runs) else runs
    if not len(runs):
        return runs
    plan = job.problem.model.plan
    positions = epochs[runs] + np.arange(1 - blowup.TAIL, 1)[:, None]
    tail = np.where(positions >= 0, history[np.maximum(positions, 0), runs], np.nan)
    # With mini-batches the history holds means, and the last score says more than the last mean.
    tail[-1] = end[runs]
    peak = np.maximum.accumulate(history[:, runs])[
        np.maximum(epochs[runs] - 1, 0), range(len(runs))
    ]
    if plan.batch_size:
        peak = np.maximum(peak, history[epochs[runs], runs])
    scale = job.assess([np.zeros_like(leaf) for leaf in job.state.params], runs).loss
    noisy = bool(plan.batch_size or plan.takes_key)
    judgement = blowup.blew_up(history[0, runs], peak, tail, np.nan_to_num(scale, posinf=0), noisy)
    return runs[judgement | ~np.isfinite(end[runs])]
