"""Scores parameters on whole data sets, in bounded memory."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gdjax._core.state import Iterate, LossAndLogs, Scores, Start, WithGradient
from gdjax._core.task import (
    Batches,
    ByShape,
    Settings,
    Task,
    context_at,
    evaluate,
    outline,
    unpacking,
)
from gdjax._tracing.traced import rows_in
from gdjax._types import Function, Leaves, PyTree

# Batches are scored in groups of about this many numbers.
_GROUP_ELEMENTS = 2**17


class Part(NamedTuple):
    """A range of groups. The parts of a score add up to it, so that cores can share the work."""

    first: Any
    stop: Any


def with_gradient(function: Function, params: Leaves) -> tuple[Any, Leaves]:
    """What `function` returns, and the gradient of its `loss`."""

    def loss_and_all(params: Leaves) -> tuple[jax.Array, Any]:
        value = function(params)
        return value.loss, value

    gradient, value = jax.grad(loss_and_all, has_aux=True)(params)
    # For complex parameters, JAX returns the conjugate of the way uphill.
    return value, [leaf.conj() if jnp.iscomplexobj(leaf) else leaf for leaf in gradient]


def all_finite(tree: PyTree) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def blank_scores(task: Task, filler: Any) -> Scores:
    """With `filler` for each score."""

    def blank(function: ByShape) -> LossAndLogs:
        return LossAndLogs(filler, [filler] * len(outline(function).logs))

    validation = blank(task.validation_loss or task.score_loss) if task.validation else None
    return Scores(blank(task.score_loss), validation, [filler] * len(task.metrics))


def assess(
    task: Task, iterate: Iterate, settings: Settings, start: Start | None, part: Part | None = None
) -> Scores:
    """All the scores of `iterate`, or one part of them. `start` is as for `training_loss`."""
    training = training_loss(task, iterate, settings, part, start)
    if part is None or not (task.validation or task.metrics):
        return scores(task, iterate, settings, training)
    only_training = blank_scores(task, jnp.zeros_like(training.loss))._replace(training=training)
    return jax.lax.cond(
        part.first == 0, lambda: scores(task, iterate, settings, training), lambda: only_training
    )


def training_loss(
    task: Task, iterate: Iterate, settings: Settings, part: Part | None = None, start: Any = None
) -> LossAndLogs:
    """A task that skips bad batches needs the run's `start`, and is scored in one part."""
    mean = _Mean(task, task.data, settings.dataset, settings, iterate)
    if not task.skips_bad_batches:
        return mean.of(_value, part)
    value, share = mean.of_finite_batches(_value)
    first = Iterate(task.projected(start.params), start.state, iterate.step)
    _, share_at_start = mean._replace(iterate=first).of_finite_batches(_value)
    # Batches that training itself has spoiled must count, or a broken run would score well.
    return value._replace(loss=jnp.where(share >= share_at_start * (1 - 1e-6), value.loss, jnp.nan))


def training_gradient(task: Task, iterate: Iterate, settings: Settings) -> WithGradient:
    mean = _Mean(task, task.data, settings.dataset, settings, iterate)
    if task.skips_bad_batches:
        return WithGradient(*mean.of_finite_batches(with_gradient)[0])
    return WithGradient(*mean.of(with_gradient))


def scores(task: Task, iterate: Iterate, settings: Settings, training: LossAndLogs) -> Scores:
    """A history entry, given its training loss."""
    scored, validation = _Mean(task, task.data, settings.dataset, settings, iterate), None
    if task.validation:
        scored = scored._replace(data=task.validation, dataset=settings.validation_set)
        validation = (
            scored.at_once(task.validation_loss) if task.validation_loss else scored.of(_value)
        )
    metrics = [scored.at_once(metric).loss for metric in task.metrics]
    return optax.tree.cast(Scores(training, validation, metrics), task.score_dtype)


def grouping(task: Task, data: Batches | None) -> tuple[int, int]:
    """How many batches make a group, and how many groups the full batches make."""
    size = task.batching.size
    if data is None or not 0 < size < data.rows:
        return 1, 1
    losses = (loss for loss in task.score_loss.values() if rows_in(loss.arguments[1]) == size)
    loss, batches = max(losses, key=lambda loss: loss.elements), data.rows // size
    budget = 4 * data.stream_elements if data.stream_elements else _GROUP_ELEMENTS
    batch_elements = sum(array.size for array in jax.tree.leaves(loss.arguments[1]))
    elements = loss.elements + batch_elements * (4 if data.stream_elements else 1)
    groups = batches if loss.calls_python else min(batches, math.ceil(batches * elements / budget))
    group = math.ceil(batches / groups)
    return group, math.ceil(batches / group)


def _value(function: Function, params: Leaves) -> LossAndLogs:
    return function(params)


class _Mean(NamedTuple):
    """The mean of the loss over a data set's consecutive batches, weighted by their rows."""

    task: Task
    data: Batches | None
    dataset: jax.Array
    settings: Settings
    iterate: Iterate

    def at_once(self, function: ByShape) -> LossAndLogs:
        """Another function's value, on all the rows in one call."""
        batch = self.data.whole(self.dataset) if self.data else []
        return self._call(function, self.iterate.params, batch)

    def of(self, measure: Function, part: Part | None = None) -> Any:
        """`measure` is `_value` or `with_gradient`. It takes a group at a time, to bound memory."""
        data, size, params = self.data, self.task.batching.size, self.iterate.params
        if data is None or not 0 < size < data.rows:
            batch = self.task.sharded(data.whole(self.dataset) if data else [])
            return measure(lambda point: self._loss(point, batch), params)

        batches, left_over = divmod(data.rows, size)
        group, groups = grouping(self.task, data)
        part = part or Part(0, groups)

        def add_group(number: jax.Array, total: Any) -> Any:
            # The last group overlaps the one before it, so that all have one shape.
            start = jnp.minimum(number * group, batches - group)
            rows = self.task.sharded(data.slice(self.dataset, start * size, group * size))

            def share(point: Leaves) -> LossAndLogs:
                if group == 1:
                    return optax.tree.scale(size / data.rows, self._loss(point, rows))
                stacked = [x.reshape(group, size, *x.shape[1:]) for x in rows]
                values = jax.vmap(lambda batch: self._loss(point, batch))(stacked)
                is_new = start + jnp.arange(group) >= number * group
                return jax.tree.map(lambda x: jnp.sum(x * (size / data.rows), where=is_new), values)

            return optax.tree.add(total, measure(share, params))

        def last_share(point: Leaves) -> LossAndLogs:
            zero = blank_scores(self.task, jnp.zeros((), self.task.score_dtype)).training
            if not left_over:
                return zero
            value = self._loss(point, data.slice(self.dataset, batches * size, left_over))
            share = optax.tree.scale(left_over / data.rows, value)
            return optax.tree.where(part.first == 0, share, zero)

        return jax.lax.fori_loop(part.first, part.stop, add_group, measure(last_share, params))

    def of_finite_batches(self, measure: Function) -> tuple[Any, jax.Array]:
        """For an optimizer that ignores the other batches. Also gives their share of the rows."""
        data: Any = self.data
        size = self.task.batching.size
        batches, left_over = divmod(data.rows, size)

        def share(start: Any, count: int) -> Any:
            rows = self.task.sharded(data.slice(self.dataset, start, count))
            term = measure(lambda point: self._loss(point, rows), self.iterate.params)
            weighted = optax.tree.scale(count / data.rows, (term, jnp.ones((), jnp.float32)))
            is_finite = all_finite(term.loss if measure is _value else (term[0].loss, term[1]))
            return optax.tree.where(is_finite, weighted, optax.tree.zeros_like(weighted))

        last = (
            share(batches * size, left_over) if left_over else optax.tree.zeros_like(share(0, size))
        )
        total, weight = jax.lax.fori_loop(
            0,
            batches,
            lambda number, total: optax.tree.add(total, share(number * size, size)),
            last,
        )
        return jax.tree.map(lambda leaf: leaf / weight.astype(leaf.dtype), total), weight

    def _loss(self, params: Leaves, batch: Leaves) -> LossAndLogs:
        return self._call(self.task.score_loss, params, batch)

    def _call(self, function: ByShape, params: Leaves, batch: Leaves) -> LossAndLogs:
        context = context_at(self.settings, self.iterate.state, self.iterate.step)
        output = unpacking(
            self.data, self.dataset, batch, lambda batch: evaluate(function, params, batch, context)
        )
        return LossAndLogs(output.loss, output.logs)
