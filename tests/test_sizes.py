"""Plain jobs over a ladder of sizes, as XLA changes its methods around the powers of two."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, row_orders

import gdjax as gd

pytestmark = pytest.mark.optimised

SIZES = [1, 2, 31, 33, 256, 1023, 1025, 4095, 4096, 5000, 8193, 16_384, 32_769, 65_536, 262_145]
each_size = pytest.mark.parametrize("size", SIZES)


def line_loss(p, x, y):
    return jnp.mean((p[0] * x + p[1] - y) ** 2)


def line_by_hand(x, y, rate, batches):
    p = np.zeros(2)
    for rows in batches:
        errors = p[0] * x[rows] + p[1] - y[rows]
        p -= 2 * rate * np.array([np.mean(errors * x[rows]), np.mean(errors)])
    return p


def line_data(rows):
    x = np.linspace(-1, 2, rows)
    return x, 2 * x + 1


@each_size
def test_a_line_by_batch_descent(size):
    x, y = line_data(size)
    run = gd.minimize(line_loss, [0, 0], (x, y), learning_rate=0.1, steps=5)
    assert_close(run.params, line_by_hand(x, y, 0.1, [slice(None)] * 5), 1e-3)


@pytest.mark.parametrize("size", SIZES[1::2])
def test_a_sweep_of_lines_in_batches_of_any_size(size):
    x, y = line_data(2 * size + 1)
    grid = {"learning_rate": [0.02, 0.05, 0.1, 0.2]}
    runs = gd.sweep(line_loss, [0, 0], (x, y), grid=grid, batch_size=size, epochs=1)
    batches = np.split(row_orders(len(x), 1, 0)[0], [size, 2 * size])
    for run in runs:
        assert_close(run.params, line_by_hand(x, y, run.settings["learning_rate"], batches), 1e-3)


@each_size
def test_a_bowl_of_many_parameters(size):
    run = gd.minimize(lambda w: jnp.sum((w - 1) ** 2), np.zeros(size), learning_rate=0.1, steps=5)
    assert_close(run.params, np.full(size, 1 - 0.8**5))
    assert run.loss == pytest.approx(size * 0.8**10, rel=1e-3)


@pytest.mark.parametrize("size", SIZES[::3])
def test_a_network_of_any_width(size):
    def loss(p, x, y):
        return jnp.mean((jnp.tanh(x[:, None] * p["in"]) @ p["out"] - y) ** 2)

    x, y = line_data(9)
    start = {"in": np.ones(size), "out": np.zeros(size)}
    run = gd.minimize(loss, start, (x, y), optimizer=optax.adam, learning_rate=1e-6, steps=1)
    # Adam's first step is the rate times the sign of the way down.
    assert_close(run.params, {"in": np.ones(size), "out": np.full(size, 1e-6)}, atol=0)
