"""An Equinox module with dropout, trained and swept as it is."""

import equinox as eqx
import jax
import numpy as np
import optax

import gdjax as gd

X = np.random.default_rng(0).normal(size=(600, 2))
y = np.sin(X[:, 0]) * X[:, 1]

first, second = jax.random.split(jax.random.key(0))
model = eqx.nn.Sequential(
    [
        eqx.nn.Linear(2, 64, key=first),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.Dropout(0.1),
        eqx.nn.Linear(64, "scalar", key=second),
    ]
)


def loss(model, X, y, key=None):
    """Steps get a key. Scores get none, which turns dropout off."""
    if key is None:
        predictions = jax.vmap(eqx.nn.inference_mode(model))(X)
    else:
        predictions = jax.vmap(model)(X, key=jax.random.split(key, len(X)))
    return ((predictions - y) ** 2).mean()


options = {"optimizer": optax.adam, "batch_size": 50, "epochs": 60}
run = gd.minimize(loss, model, (X, y), learning_rate=0.01, **options)
runs = gd.sweep(loss, model, (X, y), grid={"learning_rate": [1e-4, 1e-3, 1e-2]}, **options)
print(run, runs, sep="\n\n")
