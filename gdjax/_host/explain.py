"""Finds the cause once a run has gone wrong. Scanning the data beforehand would cost too much."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core import score
from gdjax._data.source import Source, refuse_non_finite
from gdjax._host.job import Job
from gdjax._host.runner import take
from gdjax._result.status import Stop
from gdjax._types import Leaves

_PROBE_STEPS = 128


def refuse_bad_start(job: Job) -> None:
    """Raise where the fault is the call's, and not one run's among several."""
    problem, first = job.problem, take(job.history, 0)
    failed = job.state.runs.stop == Stop.BAD_START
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
    problem, runs = job.problem, job.state.runs
    failed = (runs.stop == Stop.NOT_FINITE) & (runs.last_step < problem.task.plan.steps_per_epoch)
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
    immediate = failed.all() and problem.starts_alike and not runs.last_step.any()
    if immediate and (leaf := _bad_gradient_leaf(job, 0)):
        raise ValueError(
            f"The loss is finite at the start, but its gradient is not, in {leaf}. A norm or a "
            "root has no gradient at zero, and jnp.where passes on NaN from the branch it does not "
            "take. Start elsewhere, or add a small number as in jnp.sqrt(x + 1e-12)."
        )


def uphill_arrays(job: Job, all_diverged: bool) -> list[str]:
    """The names of the arrays that the optimizer moves along their gradient, and not against it."""
    optimizer = job.problem.task.optimizer
    is_suspect = (all_diverged and not job.errors) or optimizer.traits.adds_raw_gradient
    if not is_suspect or optimizer.calls_loss:  # A line search goes down by design.
        return []
    floats = take(job.problem.settings.optimizer, 0)

    def distance(slope: jax.Array) -> Leaves:
        """How far each array gets on a constant slope. Some optimizers wait before they move."""
        start = [jnp.zeros(x.shape, x.dtype) for x in optimizer.param_shapes]
        gradient = [leaf + slope.astype(leaf.dtype) for leaf in start]
        value = jnp.ones((), job.problem.task.score_dtype)
        params, state = jax.lax.fori_loop(
            0,
            _PROBE_STEPS if optimizer.traits.updates_in_cycles else 1,
            lambda _, now: optimizer.step(now[0], now[1], floats, value, gradient),
            (start, optimizer.init(start, floats)),
        )
        shown = (
            optimizer.evaluation_params(params, state) if optimizer.evaluation_params else params
        )
        return [leaf.real.sum() for leaf in shown]

    moves = jax.jit(lambda slopes: jax.lax.map(distance, slopes))(np.float32([0, 1]))
    pairs = zip(job.problem.layout.names, jax.device_get(moves), strict=True)
    return [name for name, (on_flat, on_slope) in pairs if on_slope > on_flat]


def _blame_data(
    sources: Sequence[Source], index: np.ndarray, failed: np.ndarray, what: str
) -> None:
    """A data set is suspect only if every run on it failed."""
    for dataset in np.setdiff1d(index[failed], index[~failed]) if sources else ():
        refuse_non_finite(sources[dataset], what)


def _blame_params(job: Job) -> None:
    for name, leaf in zip(job.problem.layout.names, job.state.params, strict=True):
        if not np.isfinite(leaf[0]).all():
            raise ValueError(f"The start must be finite in {leaf.dtype}, but {name} is not.")


def _bad_gradient_leaf(job: Job, run: int) -> str | None:
    problem = job.problem
    params, settings = take((problem.starts, problem.settings), run)
    start = problem.task.project(params) if problem.task.project else params
    gradient = score.training_slope(problem.task, start, settings).gradient
    leaves = zip(problem.layout.names, gradient, strict=True)
    return next((name for name, leaf in leaves if not np.isfinite(leaf).all()), None)
