"""Two small models, as pure functions on plain pytrees. Your own run just as fast."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gdjax._data.columns import is_sparse
from gdjax._problem.arguments import whole_number

__all__ = ["init_linear", "init_mlp", "linear", "linear_gradient", "linear_loss", "mlp"]

Layer = dict[str, jax.Array]


def init_linear(n_features: int) -> Layer:
    """Weights `w` and a bias `b`, all zero."""
    return {"w": jnp.zeros(whole_number("n_features", n_features, 0)), "b": jnp.zeros(())}


def linear(params: Layer, X: ArrayLike) -> jax.Array:
    """a = wᵀx + b, for each row x."""
    return _rows(X) @ params["w"] + params["b"]


def linear_loss(params: Layer, X: ArrayLike, y: ArrayLike) -> jax.Array:
    """J = (1/2m) Σ (a − y)², over the m rows."""
    return jnp.mean(_errors(params, X, y) ** 2) / 2


def linear_gradient(params: Layer, X: ArrayLike, y: ArrayLike) -> Layer:
    """The gradient of `linear_loss` by hand: ∂J/∂w = (1/m) Σ (a − y) x, ∂J/∂b = (1/m) Σ (a − y)."""
    errors = _errors(params, X, y)
    return {"w": _rows(X).T @ errors / len(errors), "b": jnp.mean(errors, axis=0)}


def init_mlp(key: jax.Array, sizes: Sequence[int]) -> list[Layer]:
    """Dense layers from `sizes[0]` inputs to `sizes[-1]` outputs: Glorot-uniform, with zero biases.

    >>> [layer["w"].shape for layer in init_mlp(jax.random.key(0), [13, 64, 1])]
    [(13, 64), (64, 1)]
    """
    if len(sizes) < 2:
        raise ValueError(f"sizes needs inputs and outputs, such as [13, 64, 1], but got {sizes}.")
    return _glorot_layers(key, tuple(whole_number("Each size", size, 1) for size in sizes))


@functools.partial(jax.jit, static_argnames="sizes")  # One program compiles sooner than many.
def _glorot_layers(key: jax.Array, sizes: tuple[int, ...]) -> list[Layer]:
    shapes = list(itertools.pairwise(sizes))
    glorot = jax.nn.initializers.glorot_uniform()
    return [
        {"w": glorot(layer_key, shape), "b": jnp.zeros(shape[1])}
        for layer_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def mlp(params: Sequence[Layer], X: ArrayLike) -> jax.Array:
    """The network's output, with ReLU between layers. One output gives shape `(rows,)`."""
    for layer in params[:-1]:
        X = jax.nn.relu(linear(layer, X))
    output = linear(params[-1], X)
    return output.squeeze(-1) if output.shape[-1] == 1 else output


def _rows(X: Any) -> Any:
    return X if is_sparse(X) else jnp.asarray(X)


def _errors(params: Layer, X: ArrayLike, y: ArrayLike) -> jax.Array:
    predictions, targets = linear(params, X), jnp.asarray(y)
    if predictions.shape != targets.shape:
        raise ValueError(
            f"y must have the predictions' shape {predictions.shape}, but has {targets.shape}. Use "
            "y.ravel(), or df['target'] for df[['target']]."
        )
    return predictions - targets
