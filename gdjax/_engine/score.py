"""Scores parameters on whole data sets, in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gdjax._engine.state import Scores, Slope
from gdjax._problem.data import Data
from gdjax._problem.model import Model
from gdjax._problem.problem import Settings
from gdjax._types import Function, Leaves

# Batches are scored many at once, up to about this many intermediate numbers.
_GROUP_ELEMENTS = 2**16


def value_and_gradient(function: Function) -> Callable[[Leaves], Slope]:
    def slope(params: Leaves) -> Slope:
        value, gradient = jax.value_and_grad(function)(params)
        # For complex parameters, JAX returns the conjugate of the way uphill.
        return Slope(value, [leaf.conj() if jnp.iscomplexobj(leaf) else leaf for leaf in gradient])

    return slope


def training_loss(model: Model, params: Leaves, settings: Settings) -> jax.Array:
    return _mean_over_batches(model, model.data, settings.dataset, params, settings, _itself)


def training_slope(model: Model, params: Leaves, settings: Settings) -> Slope:
    return _mean_over_batches(
        model, model.data, settings.dataset, params, settings, value_and_gradient
    )


def scores(model: Model, params: Leaves, settings: Settings, loss: jax.Array) -> Scores:
    """A history entry, given its training loss."""
    data, dataset = model.data, settings.dataset
    validation_loss = None
    if model.validation:
        data, dataset = model.validation, settings.validation_set
        if model.validation_loss:
            (validation_loss,) = model.validation_loss(params, data.whole(dataset), {})
        else:
            validation_loss = _mean_over_batches(model, data, dataset, params, settings, _itself)
    metrics = [f(params, data.whole(dataset) if data else [], {})[0] for f in model.metrics]
    return jax.tree.map(lambda x: x.astype(model.score_dtype), Scores(loss, validation_loss, metrics))


def _itself(function: Function) -> Function:
    return function


def _mean_over_batches(
    model: Model,
    data: Data | None,
    dataset: jax.Array,
    params: Leaves,
    settings: Settings,
    transform: Callable[[Function], Function],
) -> Any:
    """`transform` applies to each part of the mean, so a gradient needs no more memory than it."""
    size = model.plan.batch_size
    if data is None or size is None or data.rows <= size:
        loss = model.score_loss[data.rows if data else 0]
        batch = data.whole(dataset) if data else []
        return transform(lambda point: loss(point, batch, settings.loss)[0])(params)

    batches, left_over = divmod(data.rows, size)
    loss = model.score_loss[size]
    group = 1 if loss.calls_python else max(1, min(batches, _GROUP_ELEMENTS // (loss.elements + 1)))

    def add_group(total: Any, first: jax.Array) -> tuple[Any, None]:
        # The last group overlaps the one before it, so that all have one shape.
        start = jnp.minimum(first, batches - group)
        rows = data.slice(dataset, start * size, group * size)

        def share(point: Leaves) -> jax.Array:
            def batch_loss(batch: Leaves) -> jax.Array:
                return loss(point, batch, settings.loss)[0] * (size / data.rows)

            if group == 1:
                return batch_loss(rows)
            losses = jax.vmap(batch_loss)([x.reshape(group, size, *x.shape[1:]) for x in rows])
            return jnp.sum(losses, where=start + jnp.arange(group) >= first)

        return optax.tree.add(total, transform(share)(params)), None

    def last_share(point: Leaves) -> jax.Array:
        if not left_over:
            return jnp.zeros((), model.score_dtype)
        batch = data.slice(dataset, batches * size, left_over)
        return model.score_loss[left_over](point, batch, settings.loss)[0] * (left_over / data.rows)

    return jax.lax.scan(add_group, transform(last_share)(params), jnp.arange(0, batches, group))[0]
