"""Meta-learning (MAML): find a start from which three steps fit any sine wave of a family."""

import jax
import jax.numpy as jnp
import optax

import gdjax as gd


def loss(layers, x, y):
    return jnp.mean((gd.models.mlp(layers, x) - y) ** 2)


def error_after_adapting(start, key):
    """Fit ten points of a random wave, and score on ten more."""
    for_wave, for_points = jax.random.split(key)
    height, phase = jax.random.uniform(for_wave, (2,), minval=0.5, maxval=2.5)
    x = jax.random.uniform(for_points, (20, 1), minval=-3, maxval=3)
    y = height * jnp.sin(x[:, 0] + phase)
    fit = gd.minimize(loss, start, (x[:10], y[:10]), learning_rate=0.01, steps=3, throw=False)
    return loss(fit.params, x[10:], y[10:])


def mean_error(start, key):
    return jax.vmap(error_after_adapting, (None, 0))(start, jax.random.split(key, 16)).mean()


start = gd.models.init_mlp(jax.random.key(0), [1, 32, 32, 1])
run = gd.minimize(mean_error, start, optimizer=optax.adam, learning_rate=3e-3, steps=500)
print(f"The error after three steps fell from {run.history['loss'][0]:.2f} to {run.loss:.2f}.")
