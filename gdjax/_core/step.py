"""The update rule and the stop rules, for one run."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from gdjax._core import score
from gdjax._core.state import (
    NEVER,
    Best,
    Iterate,
    Lately,
    LossAndLogs,
    Mark,
    Run,
    Scores,
    Start,
    Stop,
    Sum,
)
from gdjax._core.task import Output, Settings, Task, context_at, evaluate, outline, unpacking
from gdjax._tracing.traced import batch_key, rows_in
from gdjax._types import Array, Leaves


def begin(task: Task, start: Start, settings: Settings) -> tuple[Run, Scores]:
    """The state at step 0, and its scores. With mini-batches, `fit.init` fills in their loss."""
    params, step, never = task.projected(start.params), jnp.int32(0), jnp.int32(NEVER)
    nothing = jnp.zeros(2 + len(outline(task.step_loss).logs), task.score_dtype)
    unscored = Mark(jnp.array(jnp.inf, task.score_dtype), step)
    run = Run(
        settings=settings,
        step=step,
        params=params,
        state=start.state,
        optimizer_state=task.optimizer.first_state(
            params, settings.optimizer, start.optimizer_state
        ),
        evaluation_params=None,
        cached=None,
        recent=Sum(nothing, nothing) if task.batching.size else None,
        lately=Lately(*nothing[:2]) if task.batching.is_fed else None,
        best=None if settings.patience is None else Best(params, start.state, unscored, unscored),
        stop_step=never,
        stop=jnp.int32(Stop.RUNNING),
        failed_step=never,
    )
    run, scores = make_entry(task, end_epoch(task, run, step), step, entry=step)
    if task.batching.size:  # NaN would read as an error in the user's code.
        scores = scores._replace(training=optax.tree.zeros_like(scores.training))
    return end_chunk(task, run, step), scores


def take_step(task: Task, run: Run, step: Array, batch: Leaves) -> Run:
    """Move from iterate `step` to the next."""
    settings = run.settings
    key = jax.random.fold_in(jax.random.key(settings.seed), step) if task.takes_key else None
    context = context_at(settings, run.state, step)._replace(key=key)

    def update(batch: Leaves) -> tuple[Output, Array, Leaves, Leaves]:
        def objective(params: Leaves) -> Output:
            return evaluate(task.step_loss, params, batch, context)

        if run.cached:  # Batch descent reuses what `end_epoch` has computed, and checked.
            output, gradient = Output(run.cached.value.loss, [], [], {}), run.cached.gradient
        else:
            output, gradient = score.with_gradient(objective, run.params)
        loss = task.step_loss[shape := batch_key(batch)]
        params, optimizer_state = task.optimizer.step(
            [output.rewritten.get(number, leaf) for number, leaf in enumerate(run.params)],
            run.optimizer_state,
            settings.optimizer,
            output.loss,
            gradient,
            shape,
            (loss.captured, batch, context.only_for(loss)),
        )
        # Only such an optimizer has a use for it, and a gradient can be large.
        skips = task.optimizer.traits.skips_bad_batches
        is_sound = score.all_finite((output.loss, gradient)) if skips else None
        return output, is_sound, params, optimizer_state

    output, is_sound, params, optimizer_state = unpacking(
        task.data, settings.dataset, task.sharded(batch), update
    )
    run = run._replace(params=task.projected(params), optimizer_state=optimizer_state)
    return _with_output(task, run, step, output, is_sound, rows_in(batch))


def _with_output(
    task: Task, run: Run, step: Array, output: Output, is_sound: Array, rows: int
) -> Run:
    """Keep what the loss returned in a step, and check it."""
    loss, state, logs, _ = output
    terms, lately = (
        jnp.stack([jnp.ones_like(loss), loss, *logs]),
        run.lately and run.lately.add(loss, step),
    )
    if task.optimizer.traits.skips_bad_batches:
        terms = jnp.where(jnp.isfinite(loss), terms, 0)
        state, lately = optax.tree.where(is_sound, (state, lately), (run.state, run.lately))
    elif not run.cached:
        run = _fail_unless(jnp.isfinite(loss), run, step)
    recent = run.recent and run.recent.add(terms * (rows / task.batching.rows))
    return run._replace(state=state, recent=recent, lately=lately)


def end_epoch(task: Task, run: Run, step: Array) -> Run:
    """Take the gradient on all the data, if `gtol` or the next step needs it."""
    settings, iterate = run.settings, Iterate(params_to_score(task, run), run.state, step)
    # In plain batch descent, the score and the next step need the very same evaluation.
    is_plain = not (task.batching.size or task.optimizer.evaluates_elsewhere)
    is_reusable = is_plain and task.scores_as_it_steps
    if not is_reusable and settings.gtol is None:
        return run
    evaluated = score.training_gradient(task, iterate, settings)
    if is_reusable:
        run = _fail_unless(jnp.isfinite(evaluated.value.loss), run._replace(cached=evaluated), step)
    if settings.gtol is not None:
        slope = _norm(projected_gradient(task, iterate.params, evaluated.gradient))
        run = _stop_if(slope < settings.gtol, run, step, Stop.CONVERGED)
    return run


def make_entry(task: Task, run: Run, step: Array, entry: Array) -> tuple[Run, Scores]:
    """Score iterate `step` as this entry of the history, and apply `patience`."""
    settings, iterate = run.settings, Iterate(params_to_score(task, run), run.state, step)
    if run.recent:
        training = recent_mean(jnp, run.recent)
        run = run._replace(recent=optax.tree.zeros_like(run.recent))
    elif run.cached:
        training = run.cached.value
    else:
        training = score.training_loss(task, iterate, settings)
        run = _fail_unless(jnp.isfinite(training.loss), run, step)
    scores = score.scores(task, iterate, settings, training)
    if not run.best:
        return run, scores

    mark, last_gain = Mark(scores.deciding, entry), run.best.last_gain
    has_gained = mark.validation_loss < last_gain.validation_loss - settings.min_delta
    last_gain = optax.tree.where(has_gained, mark, last_gain)
    here = Best(iterate.params, iterate.state, mark, last_gain)
    best = optax.tree.where(improves(run.best, scores), here, run.best)
    is_stale = (entry - last_gain.entry >= settings.patience) & (run.stop == Stop.RUNNING)
    return _stop_if(is_stale, run._replace(best=best), step, Stop.NO_IMPROVEMENT), scores


def recent_mean(xp: Any, recent: Sum) -> LossAndLogs:
    """Of the batches since the last entry, or NaN if there are none."""
    weight, totals = recent.total[..., :1], recent.total[..., 1:]
    # Dividing by zero would spoil the derivative of a run that has no such batch.
    means = xp.where(weight > 0, totals / xp.where(weight > 0, weight, 1), xp.nan)
    loss, *logs = xp.unstack(means, axis=-1)
    return LossAndLogs(loss, logs)


def end_chunk(task: Task, run: Run, step: Array) -> Run:
    """What is too slow to do at every step: set the count, and check that `params` are finite."""
    params = params_to_score(task, run)
    evaluation_params = params if task.optimizer.evaluates_elsewhere else None
    run = run._replace(step=step, evaluation_params=evaluation_params)
    # `rewind` finds the exact step at which they stopped being finite.
    return _fail_unless(score.all_finite(run.params), run, step)


def improves(best: Best, scores: Scores) -> Array:
    return scores.deciding < best.mark.validation_loss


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
