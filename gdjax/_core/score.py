"""Scores parameters on whole data sets, in bounded memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gdjax._core.state import LossAndGradient, Scores
from gdjax._core.task import Batches, Context, Settings, Task
from gdjax._types import Function, Leaves, PyTree

# Batches are scored in groups of about this many numbers.
_GROUP_ELEMENTS = 2**17


class Part(NamedTuple):
    """A range of groups. The parts of a score add up to it, so that cores can share the work."""

    first: Any
    stop: Any


def value_and_gradient(function: Function) -> Callable[[Leaves], LossAndGradient]:
    def evaluate(params: Leaves) -> LossAndGradient:
        value, gradient = jax.value_and_grad(function)(params)
        # For complex parameters, JAX returns the conjugate of the way uphill.
        return LossAndGradient(
            value, [leaf.conj() if jnp.iscomplexobj(leaf) else leaf for leaf in gradient]
        )

    return evaluate


def all_finite(tree: PyTree) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def assess(
    task: Task, params: Leaves, settings: Settings, start: Leaves, part: Part | None = None
) -> Scores:
    """All the scores of `params`, or one part of them. `start` is as for `training_loss`."""
    loss = training_loss(task, params, settings, part, start)
    if part is None or not (task.validation or task.metrics):
        return scores(task, params, settings, loss)
    zero = jnp.zeros_like(loss)
    only_loss = Scores(loss, zero if task.validation else None, [zero] * len(task.metrics))
    return jax.lax.cond(
        part.first == 0, lambda: scores(task, params, settings, loss), lambda: only_loss
    )


def training_loss(
    task: Task, params: Leaves, settings: Settings, part: Part | None = None, start: Any = None
) -> Any:
    """A task that skips bad batches needs the run's `start`, and is scored in one part."""
    mean = _Mean(task, task.data, settings.dataset, settings)
    if not task.skips_bad_batches:
        return mean.of(_itself, params, part)
    loss, share = mean.of_finite_batches(_itself, params)
    _, share_at_start = mean.of_finite_batches(_itself, task.projected(start))
    # Batches that training itself has spoiled must count, or a broken run would score well.
    return jnp.where(share >= share_at_start * (1 - 1e-6), loss, jnp.nan)


def training_gradient(task: Task, params: Leaves, settings: Settings) -> LossAndGradient:
    mean = _Mean(task, task.data, settings.dataset, settings)
    if task.skips_bad_batches:
        return mean.of_finite_batches(value_and_gradient, params)[0]
    return mean.of(value_and_gradient, params)


def scores(task: Task, params: Leaves, settings: Settings, loss: jax.Array) -> Scores:
    """A history entry, given its training loss."""
    data, dataset, context = task.data, settings.dataset, Context(settings.loss)
    validation_loss = None
    if task.validation:
        data, dataset = task.validation, settings.validation_set
        if task.validation_loss:
            (validation_loss,) = task.validation_loss(params, data.whole(dataset), context)
        else:
            validation_loss = _Mean(task, data, dataset, settings).of(_itself, params)
    metrics = [
        metric(params, data.whole(dataset) if data else [], context)[0] for metric in task.metrics
    ]
    return jax.tree.map(
        lambda x: x.astype(task.score_dtype), Scores(loss, validation_loss, metrics)
    )


def grouping(task: Task, data: Batches | None) -> tuple[int, int]:
    """How many batches make a group, and how many groups the full batches make."""
    size = task.batching.size
    if data is None or not 0 < size < data.rows:
        return 1, 1
    loss, batches = task.score_loss[size], data.rows // size
    budget = 4 * data.stream_elements if data.stream_elements else _GROUP_ELEMENTS
    elements = loss.elements + size * data.row_elements * (4 if data.stream_elements else 1)
    groups = batches if loss.calls_python else min(batches, math.ceil(batches * elements / budget))
    group = math.ceil(batches / groups)
    return group, math.ceil(batches / group)


def _itself(function: Function) -> Function:
    return function


class _Mean(NamedTuple):
    """The mean of the loss over a data set's consecutive batches, weighted by their rows."""

    task: Task
    data: Batches | None
    dataset: jax.Array
    settings: Settings

    def of(self, transform: Function, params: Leaves, part: Part | None = None) -> Any:
        """`transform` applies to each group's share, so that a gradient is bounded too."""
        data, size = self.data, self.task.batching.size
        if data is None or not 0 < size < data.rows:
            batch = self.task.sharded(data.whole(self.dataset) if data else [])
            return transform(lambda point: self._loss(point, batch))(params)

        batches, left_over = divmod(data.rows, size)
        group, groups = grouping(self.task, data)
        part = part or Part(0, groups)

        def add_group(number: jax.Array, total: Any) -> Any:
            # The last group overlaps the one before it, so that all have one shape.
            start = jnp.minimum(number * group, batches - group)
            rows = self.task.sharded(data.slice(self.dataset, start * size, group * size))

            def share(point: Leaves) -> jax.Array:
                if group == 1:
                    return self._loss(point, rows) * (size / data.rows)
                stacked = [x.reshape(group, size, *x.shape[1:]) for x in rows]
                losses = jax.vmap(lambda batch: self._loss(point, batch))(stacked)
                is_new = start + jnp.arange(group) >= number * group
                return jnp.sum(losses * (size / data.rows), where=is_new)

            return optax.tree.add(total, transform(share)(params))

        def last_share(point: Leaves) -> jax.Array:
            if not left_over:
                return jnp.zeros((), self.task.score_dtype)
            loss = self._loss(point, data.slice(self.dataset, batches * size, left_over))
            return jnp.where(part.first == 0, loss * (left_over / data.rows), 0)

        return jax.lax.fori_loop(part.first, part.stop, add_group, transform(last_share)(params))

    def of_finite_batches(self, transform: Function, params: Leaves) -> tuple[Any, jax.Array]:
        """For an optimizer that ignores the other batches. Also gives their share of the rows."""
        data: Any = self.data
        size = self.task.batching.size
        batches, left_over = divmod(data.rows, size)

        def share(start: Any, count: int) -> Any:
            rows = self.task.sharded(data.slice(self.dataset, start, count))
            term = transform(lambda point: self._loss(point, rows))(params)
            weighted = optax.tree.scale(count / data.rows, (term, jnp.ones((), jnp.float32)))
            return optax.tree.where(all_finite(term), weighted, optax.tree.zeros_like(weighted))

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

    def _loss(self, params: Leaves, batch: Leaves) -> jax.Array:
        rows = len(batch[0]) if batch else 0
        return self.task.score_loss[rows](params, batch, Context(self.settings.loss))[0]
