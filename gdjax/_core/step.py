"""The update rule and the stop rules, for one run. Pure functions."""

import jax
import jax.numpy as jnp
import optax

from gdjax._core import score
from gdjax._core.state import NEVER, Best, Run, Scores, Sum
from gdjax._problem.problem import Settings
from gdjax._problem.task import Task
from gdjax._result.status import Stop
from gdjax._types import Leaves


def begin(task: Task, params: Leaves, settings: Settings) -> tuple[Run, Scores]:
    """The state at step 0, and the first entry of the history."""
    params = _project(task, params)
    zero, never = jnp.zeros((), task.score_dtype), jnp.int32(NEVER)
    run = Run(
        settings=settings,
        params=params,
        optimizer_state=task.optimizer.init(params, settings.optimizer),
        slope=None,
        epoch_loss=Sum(zero, zero),
        best=Best(params, zero + jnp.inf, jnp.int32(0)) if task.plan.keeps_best else None,
        last_step=never,
        stop=jnp.int32(Stop.RUNNING),
        failed_step=never,
        skipped=zero if task.skips_bad_batches else None,
    )
    return review(task, run, jnp.int32(0))


def take_step(task: Task, run: Run, step: jax.Array, batch: Leaves) -> Run:
    """Move from iterate `step` to the next."""
    plan, settings = task.plan, run.settings
    rows, batch = len(batch[0]) if batch else 0, task.shared_out(batch)
    key = [jax.random.fold_in(jax.random.key(settings.seed), step)] if plan.takes_key else []

    step_loss, inputs = task.step_loss[rows], (batch, settings.loss, *key)

    def objective(params: Leaves) -> jax.Array:
        return step_loss(params, *inputs)[0]

    loss, gradient = run.slope or score.value_and_gradient(objective)(run.params)
    params, optimizer_state = task.optimizer.step(
        run.params,
        run.optimizer_state,
        settings.optimizer,
        loss,
        gradient,
        rows,
        (step_loss.captured, *inputs),
    )
    run = run._replace(params=_project(task, params), optimizer_state=optimizer_state)
    if task.optimizer.traits.skips_bad_batches:
        skipped = ~jnp.isfinite(loss)
        loss = jnp.where(skipped, 0, loss)
        if plan.rows and run.skipped is not None:
            run = run._replace(skipped=run.skipped + jnp.where(skipped, rows / plan.rows, 0))
    if plan.rows and plan.batch_size:
        run = run._replace(epoch_loss=run.epoch_loss.add(loss * (rows / plan.rows)))
    return run if run.slope else fail_unless(jnp.isfinite(loss), run, step)


def review(task: Task, run: Run, step: jax.Array) -> tuple[Run, Scores]:
    """End an epoch: score iterate `step`, and apply the stop rules."""
    plan, settings = task.plan, run.settings
    params = evaluation_params(task, run)
    reusable = not (plan.batch_size or plan.takes_key or task.optimizer.evaluates_elsewhere)
    slope = None
    if reusable or plan.checks_gradient:
        slope = score.training_slope(task, params, settings)
    if plan.batch_size:
        loss = run.epoch_loss.total
        if run.skipped is not None:
            is_empty = (loss == 0) & (run.skipped > 0.99)
            loss = jnp.where(is_empty, jnp.nan, loss / (1 - run.skipped))
        epoch_loss, skipped = jax.tree.map(jnp.zeros_like, (run.epoch_loss, run.skipped))
        run = run._replace(epoch_loss=epoch_loss, skipped=skipped)
    else:
        loss = slope.loss if slope else score.training_loss(task, params, settings)
        run = fail_unless(jnp.isfinite(loss), run._replace(slope=slope if reusable else None), step)
    scores = score.scores(task, params, settings, loss)

    if run.best:
        epoch = step // plan.steps_per_epoch
        improved = scores.validation_loss < run.best.validation_loss
        best = optax.tree.where(improved, Best(params, scores.validation_loss, epoch), run.best)
        stale = epoch - best.epoch >= settings.patience
        run = _stop_if(stale, run._replace(best=best), step, Stop.NO_IMPROVEMENT)
    if slope and plan.checks_gradient:
        flat = _gradient_norm(task, params, slope.gradient) < settings.gtol
        run = _stop_if(flat, run, step, Stop.CONVERGED)
    return run, scores


def evaluation_params(task: Task, run: Run) -> Leaves:
    """The parameters to score and return."""
    if not task.optimizer.evaluation_params:
        return run.params
    return _project(task, task.optimizer.evaluation_params(run.params, run.optimizer_state))


def fail_unless(finite: jax.Array, run: Run, step: jax.Array) -> Run:
    return run._replace(failed_step=jnp.minimum(run.failed_step, jnp.where(finite, NEVER, step)))


def _stop_if(condition: jax.Array, run: Run, step: jax.Array, reason: Stop) -> Run:
    return run._replace(
        last_step=jnp.where(condition, step, run.last_step),
        stop=jnp.where(condition, jnp.int32(reason), run.stop),
    )


def _project(task: Task, params: Leaves) -> Leaves:
    return task.project(params) if task.project else params


def _gradient_norm(task: Task, params: Leaves, gradient: Leaves) -> jax.Array:
    if task.project:
        landing = task.project(optax.tree.sub(params, gradient))
        # Where the projection changed nothing, subtracting would round a small gradient to zero.
        gradient = [
            jnp.where(new == old - slope, slope, old - new)
            for new, old, slope in zip(landing, params, gradient, strict=True)
        ]
    # Squares of small numbers underflow in half precision.
    wide = [leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)) for leaf in gradient]
    return optax.tree.norm(wide)
