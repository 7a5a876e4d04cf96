"""A network that knows the digits 0 to 4 learns 5 to 9: first a new head, and then all of it."""

import functools

import jax
import optax
from sklearn.datasets import load_digits

import gdjax as gd

pixels, digits = load_digits(return_X_y=True)
known, new = ((pixels[rows] / 16, digits[rows] % 5) for rows in (digits < 5, digits >= 5))
few, held_out = (tuple(x[rows] for x in new) for rows in (slice(100), slice(100, None)))


def loss(layers, X, y, frozen=False):
    *body, head = layers
    logits = gd.models.mlp([*(jax.lax.stop_gradient(body) if frozen else body), head], X)
    cross_entropy = optax.losses.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return cross_entropy, {"accuracy": (logits.argmax(axis=1) == y).mean()}


fit = functools.partial(gd.minimize, optimizer=optax.adam, steps=200)
start = gd.models.init_mlp(jax.random.key(0), [64, 32, 5])
pretrained = fit(loss, start, known, learning_rate=0.01).params

head_only = fit(
    functools.partial(loss, frozen=True),
    [*pretrained[:-1], start[-1]],
    few,
    learning_rate=0.01,
    validation_data=held_out,
)
# The head keeps Adam's running averages, and the body's start from zero.
whole = fit(
    loss,
    head_only.params,
    few,
    optimizer_state=head_only.optimizer_state,
    learning_rate=0.001,
    validation_data=held_out,
)
for name, run in {"head only": head_only, "whole network": whole}.items():
    print(f"{name}: {run.history['validation_accuracy'][-1]:.1%} of the held-out digits")
