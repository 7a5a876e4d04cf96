"""The parameters of a Flax Linen model with dropout, trained and swept as they are."""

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
        hidden = nn.Dropout(0.1, deterministic=not training)(nn.relu(nn.Dense(64)(X)))
        return nn.Dense(1)(hidden)[:, 0]


def loss(params, X, y, key=None):
    """Steps get a key. Scores get none, which turns dropout off."""
    rngs = None if key is None else {"dropout": key}
    return ((Network().apply(params, X, key is not None, rngs=rngs) - y) ** 2).mean()


params = Network().init(jax.random.key(0), X)
options = {"optimizer": optax.adam, "batch_size": 50, "epochs": 60}
run = gd.minimize(loss, params, (X, y), learning_rate=0.01, **options)
runs = gd.sweep(loss, params, (X, y), grid={"learning_rate": [1e-4, 1e-3, 1e-2]}, **options)
print(run, runs, sep="\n\n")
