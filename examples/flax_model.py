"""A Flax Linen model with BatchNorm and dropout, trained and swept."""

import flax.linen as nn
import jax
import numpy as np
import optax

import gdjax as gd

X = np.random.default_rng(0).normal(size=(600, 2))
y = np.sin(X[:, 0]) * X[:, 1]


class Network(nn.Module):
    @nn.compact
    def __call__(self, X, training=False):
        hidden = nn.BatchNorm(use_running_average=not training, momentum=0.9)(nn.Dense(64)(X))
        hidden = nn.Dropout(0.1, deterministic=not training)(nn.relu(hidden))
        return nn.Dense(1)(hidden)[:, 0]


def loss(params, X, y, *, state, training, key):
    predicted, state = Network().apply(
        {"params": params, **state}, X, training, rngs={"dropout": key}, mutable=["batch_stats"]
    )
    return ((predicted - y) ** 2).mean(), state


state = Network().init(jax.random.key(0), X)
params = state.pop("params")
options = {"state": state, "optimizer": optax.adam, "batch_size": 50, "epochs": 60}
run = gd.minimize(loss, params, (X, y), learning_rate=0.01, **options)
runs = gd.sweep(loss, params, (X, y), grid={"learning_rate": [1e-4, 1e-3, 1e-2]}, **options)
print(run, runs, sep="\n\n")
