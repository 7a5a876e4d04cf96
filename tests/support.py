"""Problems and an independent NumPy loop that the tests share."""

import functools
import os
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax._core import order

ROOT = Path(__file__).parent.parent
linear_loss = gd.models.linear_loss


def own_threads():
    """Without the placeholders that Python keeps for XLA's threads."""
    return {thread for thread in threading.enumerate() if not thread.name.startswith("Dummy")}


def one_in(count, cases):
    """CI runs every `count`th case, and the others are marked `exhaustive`."""
    marks = [()] + [pytest.mark.exhaustive] * (count - 1)
    return [pytest.param(case, marks=marks[i % count]) for i, case in enumerate(cases)]


def parabola(x):
    return (x - 1) ** 2 + 1


def regression(rows=50, features=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    return X, X @ np.linspace(1, -2, features) + 0.5 + 0.1 * rng.normal(size=rows)


DATA, HELD_OUT = regression(), regression(20, seed=1)
START = {"w": np.zeros(3), "b": 0.0}


def network_loss(layers, X, y):
    return jnp.mean((gd.models.mlp(layers, X) - y) ** 2)


def fit(data=DATA, loss=linear_loss, params=START, **options):
    """Mostly one shape, so that the tests share compiled code."""
    defaults = {"learning_rate": 0.05, "batch_size": 8} | (
        {} if "steps" in options else {"epochs": 5}
    )
    return gd.minimize(loss, params, data, **defaults | options)


def sweep(grid, data=DATA, loss=linear_loss, params=START, **options):
    defaults = {"batch_size": 8} | ({} if "steps" in options else {"epochs": 5})
    return gd.sweep(loss, params, data, grid=grid, **defaults | options)


def row_orders(rows, epochs, seed):
    return np.asarray(_row_orders(rows, np.uint32(seed), np.arange(epochs)))


@functools.partial(jax.jit, static_argnums=0)
def _row_orders(rows, seed, epochs):
    return jax.vmap(lambda epoch: order.rows_at(jnp.arange(rows), rows, seed, epoch))(epochs)


def numpy_descent(X, y, rate, steps, batch_size=None, seed=0, shuffle=True):
    """Linear regression that sums each row's gradient. Gives w, b and the history."""
    w, b, rows = np.zeros(X.shape[1]), 0.0, len(X)
    size = min(batch_size or rows, rows)
    epochs = -(-steps // -(-rows // size))
    orders = row_orders(rows, epochs, seed) if shuffle else [np.arange(rows)] * epochs
    history = [np.mean(y**2) / 2]
    for rows_in_order in orders:
        squares = []
        for batch in np.split(rows_in_order, range(size, rows, size))[:steps]:
            errors = [X[i] @ w + b - y[i] for i in batch]
            w = w - rate * sum(e * X[i] for e, i in zip(errors, batch, strict=True)) / len(batch)
            b = b - rate * sum(errors) / len(batch)
            squares += [e**2 / 2 for e in errors]
            steps -= 1
        history.append(np.mean(squares) if size < rows else np.mean((X @ w + b - y) ** 2) / 2)
    return w, b, np.array(history)


def assert_close(actual, expected, rtol=1e-4, atol=1e-6):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)


def assert_same_run(actual, expected, rtol=0.0, atol=0.0):
    """Bit for bit, by default."""
    assert (actual.status, actual.steps, actual.epochs) == (
        expected.status,
        expected.steps,
        expected.epochs,
    )
    fields = ("params", "state", "loss", "validation_loss", "history", "trajectory")
    assert_close(
        *([getattr(run, name) for name in fields] for run in (actual, expected)), rtol, atol
    )


def python(code, *arguments, **variables):
    """Start `code` in a new process, which can import this module."""
    environment = (
        os.environ | {"PYTHONPATH": str(ROOT / "tests"), "JAX_PLATFORMS": "cpu"} | variables
    )
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(process):
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0
    return output
