"""The update rule and the stop rules, for one run."""

import jax
import jax.numpy as jnp
import optax

from gdjax._core import score
from gdjax._core.state import NEVER, Best, Run, Scores, Stop, Sum
from gdjax._core.task import Context, Settings, Task
from gdjax._types import Array, Leaves


def begin(task: Task, params: Leaves, settings: Settings) -> tuple[Run, Scores]:
    """The state at step 0, and its scores. With mini-batches, `fit.init` fills in their loss."""
    params = task.projected(params)
    zero, step, never = jnp.zeros((), task.score_dtype), jnp.int32(0), jnp.int32(NEVER)
    run = Run(
        settings=settings,
        step=step,
        params=params,
        optimizer_state=task.optimizer.init(params, settings.optimizer),
        evaluation_params=None,
        cached=None,
        epoch_loss=Sum(zero, zero),
        skipped=zero if task.skips_bad_batches else None,
        best=None if settings.patience is None else Best(params, zero + jnp.inf, step),
        stop_step=never,
        stop=jnp.int32(Stop.RUNNING),
        failed_step=never,
    )
    run, scores = end_epoch(task, run, step)
    return end_chunk(task, run, step), scores


def take_step(task: Task, run: Run, step: Array, batch: Leaves) -> Run:
    """Move from iterate `step` to the next."""
    settings = run.settings
    rows, batch = len(batch[0]) if batch else 0, task.sharded(batch)
    key = jax.random.fold_in(jax.random.key(settings.seed), step) if task.takes_key else None
    step_loss, context = task.step_loss[rows], Context(settings.loss, key)

    def objective(params: Leaves) -> Array:
        return step_loss(params, batch, context)[0]

    # Batch descent reuses what `end_epoch` has computed, and checked.
    loss, gradient = run.cached or score.value_and_gradient(objective)(run.params)
    params, optimizer_state = task.optimizer.step(
        run.params,
        run.optimizer_state,
        settings.optimizer,
        loss,
        gradient,
        rows,
        (step_loss.captured, batch, context),
    )
    run = run._replace(params=task.projected(params), optimizer_state=optimizer_state)
    if task.optimizer.traits.skips_bad_batches:
        is_skipped = ~jnp.isfinite(loss)
        loss = jnp.where(is_skipped, 0, loss)
        if run.skipped is not None:
            share = jnp.where(is_skipped, rows / task.batching.rows, 0)
            run = run._replace(skipped=run.skipped + share)
    if task.batching.size:
        run = run._replace(epoch_loss=run.epoch_loss.add(loss * (rows / task.batching.rows)))
    return run if run.cached else _fail_unless(jnp.isfinite(loss), run, step)


def end_epoch(task: Task, run: Run, step: Array) -> tuple[Run, Scores]:
    """Score iterate `step`, and apply the stop rules."""
    settings, params = run.settings, params_to_score(task, run)
    # In plain batch descent, the score and the next step need the very same evaluation.
    reusable = not (task.batching.size or task.takes_key or task.optimizer.evaluates_elsewhere)
    evaluated = None
    if reusable or settings.gtol is not None:
        evaluated = score.training_gradient(task, params, settings)
    if task.batching.size:
        loss = run.epoch_loss.total
        if run.skipped is not None:
            is_empty = (loss == 0) & (run.skipped > 0.99)
            loss = jnp.where(is_empty, jnp.nan, loss / (1 - run.skipped))
        epoch_loss, skipped = jax.tree.map(jnp.zeros_like, (run.epoch_loss, run.skipped))
        run = run._replace(epoch_loss=epoch_loss, skipped=skipped)
    else:
        loss = evaluated.loss if evaluated else score.training_loss(task, params, settings)
        run = _fail_unless(
            jnp.isfinite(loss), run._replace(cached=evaluated if reusable else None), step
        )
    scores = score.scores(task, params, settings, loss)

    if run.best:
        epoch = step // task.batching.steps_per_epoch
        improved = improves(run.best, scores)
        best = optax.tree.where(improved, Best(params, scores.validation_loss, epoch), run.best)
        is_stale = epoch - best.epoch >= settings.patience
        run = _stop_if(is_stale, run._replace(best=best), step, Stop.NO_IMPROVEMENT)
    if evaluated and settings.gtol is not None:
        is_flat = _norm(projected_gradient(task, params, evaluated.gradient)) < settings.gtol
        run = _stop_if(is_flat, run, step, Stop.CONVERGED)
    return run, scores


def end_chunk(task: Task, run: Run, step: Array) -> Run:
    """What is too slow to do at every step: set the count, and check that `params` are finite."""
    params = params_to_score(task, run)
    evaluation_params = params if task.optimizer.evaluates_elsewhere else None
    run = run._replace(step=step, evaluation_params=evaluation_params)
    # `rewind` finds the exact step at which they stopped being finite.
    return _fail_unless(score.all_finite(run.params), run, step)


def improves(best: Best, scores: Scores) -> Array:
    return scores.deciding < best.validation_loss


def params_to_score(task: Task, run: Run) -> Leaves:
    if not task.optimizer.evaluation_params:
        return run.params
    return task.projected(task.optimizer.evaluation_params(run.params, run.optimizer_state))


def projected_gradient(task: Task, params: Leaves, gradient: Leaves) -> Leaves:
    """The part of the gradient that `project` lets a step follow. It is zero at a minimum."""
    if not task.project:
        return gradient
    landing = task.project(optax.tree.sub(params, gradient))
    # Where the projection changed nothing, subtracting would round a small gradient to zero.
    return [
        jnp.where(new == old - slope, slope, old - new)
        for new, old, slope in zip(landing, params, gradient, strict=True)
    ]


def _norm(leaves: Leaves) -> Array:
    # Squares of small numbers underflow in half precision.
    return optax.tree.norm([x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in leaves])


def _fail_unless(finite: Array, run: Run, step: Array) -> Run:
    return run._replace(failed_step=jnp.minimum(run.failed_step, jnp.where(finite, NEVER, step)))


def _stop_if(condition: Array, run: Run, step: Array, reason: Stop) -> Run:
    return run._replace(
        stop_step=jnp.where(condition, step, run.stop_step),
        stop=jnp.where(condition, jnp.int32(reason), run.stop),
    )
