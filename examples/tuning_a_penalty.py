"""Tune a ridge penalty by its own gradient: the slope of the held-out error, through the fit."""

import jax.numpy as jnp
import numpy as np
import optax

import gdjax as gd

rng = np.random.default_rng(0)
X = rng.normal(size=(240, 30))
y = X @ rng.normal(0, 0.3, 30) + rng.normal(size=240)
training, held_out = (X[:40], y[:40]), (X[40:], y[40:])


def error(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def held_out_error(log_penalty):
    def penalised(w, X, y):
        return error(w, X, y) + jnp.exp(log_penalty) * w @ w

    options = {"optimizer": optax.lbfgs(), "steps": 200, "gtol": 1e-3}
    fit = gd.minimize(penalised, np.zeros(30), training, implicit=True, **options)
    return error(fit.params, *held_out)


run = gd.minimize(held_out_error, -4.0, learning_rate=1.0, steps=60)
print(f"A penalty of {np.exp(run.params):.3f} lowers the held-out error ", end="")
print(f"from {run.history['loss'][0]:.3f} to {run.loss:.3f}.")
