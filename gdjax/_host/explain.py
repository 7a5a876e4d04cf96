"""Finds the cause once a run has gone wrong. Scanning the data beforehand would cost too much."""

from collections.abc import Sequence

import numpy as np

from gdjax._core import score
from gdjax._core.state import Iterate, Stop
from gdjax._data.iterables.feed import Feed
from gdjax._data.source import Source, refuse_non_finite
from gdjax._host.job import Job
from gdjax._host.tiles import take


def refuse_bad_start(job: Job) -> None:
    """Raise where the fault is the call's, and not one run's among several."""
    problem, first = job.problem, take(job.records.history, np.s_[:, 0])
    failed = job.stops == Stop.BAD_START
    if failed.any():
        _blame_data(problem.sources, problem.settings.dataset, failed, "loss")
    if failed.all() and problem.starts_alike and not job.errors:
        _blame_params(job)
        raise ValueError(
            f"The loss is {first.loss[0]} at the start, so there is no way down. Look for a log, a "
            "square root or a division that meets zero, an exp that overflows, or a label or an "
            "index out of range (they count from 0)."
        )
    if (
        first.validation_loss is not None
        and (unscored := ~np.isfinite(first.validation_loss)).any()
    ):
        index = problem.settings.validation_set
        _blame_data(problem.validation_sources, index, unscored & ~failed, "validation loss")


def refuse_bad_gradient(job: Job) -> None:
    """After an early failure, raise if the rate is not to blame."""
    problem, steps = job.problem, job.steps_done
    failed = (job.stops == Stop.NOT_FINITE) & (steps < problem.task.batching.steps_per_epoch)
    failed[list(job.errors)] = False
    if not failed.any():
        return
    datasets = problem.settings.dataset
    try:
        _blame_data(problem.sources, datasets, failed, "loss's gradient")
    except ValueError:
        # The loss may mask those values correctly, and have diverged for another reason.
        if _bad_gradient_leaf(job, int(failed.argmax())):
            raise
    immediate = failed.all() and problem.starts_alike and not steps.any()
    if immediate and (leaf := _bad_gradient_leaf(job, 0)):
        raise ValueError(
            f"The loss is finite at the start, but its gradient is not, in {leaf}. A norm or a "
            "root has no gradient at zero, and jnp.where passes on NaN from the branch it does not "
            "take. Start elsewhere, or add a small number as in jnp.sqrt(x + 1e-12)."
        )


def refuse_bad_batch(jobs: Sequence[Job], feed: Feed) -> None:
    """Raise if a batch of the iterable is what stopped the last runs. They can then be resumed."""
    if any(len(job.alive) for job in jobs):
        return
    step = max(job.steps_done[job.stops == Stop.NOT_FINITE].max(initial=-1) for job in jobs)
    if source := feed.kept_batch(step):
        try:
            refuse_non_finite(source, "loss")
        except ValueError:
            for job in jobs:
                job.release(Stop.NOT_FINITE, step)
            raise


def _blame_data(
    sources: Sequence[Source], index: np.ndarray, failed: np.ndarray, what: str
) -> None:
    """A data set is suspect only if every run on it failed."""
    for dataset in np.setdiff1d(index[failed], index[~failed]) if sources else ():
        refuse_non_finite(sources[dataset], what)


def _blame_params(job: Job) -> None:
    for name, leaf in zip(job.problem.layout.names, job.runs.scored_params, strict=True):
        if not np.isfinite(leaf[0]).all():
            raise ValueError(f"The start must be finite in {leaf.dtype}, but {name} is not.")


def _bad_gradient_leaf(job: Job, run: int) -> str | None:
    problem = job.problem
    start, settings = take((problem.starts, problem.settings), run)
    iterate = Iterate(problem.task.projected(start.params), start.state, np.int32(0))
    gradient = score.training_gradient(problem.task, iterate, settings).gradient
    leaves = zip(problem.layout.names, gradient, strict=True)
    return next((name for name, leaf in leaves if not np.isfinite(leaf).all()), None)
