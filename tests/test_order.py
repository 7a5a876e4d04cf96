"""Row orders are uniform, and independent between seeds and epochs."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import row_orders

import gdjax as gd
from gdjax._core.order import rows_at

pytestmark = pytest.mark.optimised

each_way = pytest.mark.parametrize("varied", ["seed", "epoch"])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def draw(rows, count, varied):
    """Orders for consecutive seeds, or for consecutive epochs."""

    def order(number):
        seed, epoch = (number, jnp.int32(0)) if varied == "seed" else (jnp.uint32(0), number)
        return rows_at(jnp.arange(rows), rows, seed, epoch)

    return jax.vmap(order)(jnp.arange(count, dtype=jnp.uint32))


def orders_of(rows, count, varied):
    return np.asarray(draw(rows, count, varied))


def assert_uniform(cells, count):
    assert stats.chisquare(np.bincount(cells.ravel(), minlength=count)).pvalue > 1e-4


@pytest.mark.parametrize("rows", [1, 2, 3, 17, 255, 256, 257, 1023, 1025, 65_537, 1_000_003])
def test_every_row_comes_once(rows):
    assert (np.sort(row_orders(rows, 2, seed=2**32 - 1)) == np.arange(rows)).all()


def test_the_largest_count_of_rows_needs_no_memory():
    rows = 2**31 - 1
    found = np.asarray(rows_at(rows - 1 - jnp.arange(10**5), rows, jnp.uint32(0), jnp.int32(0)))
    assert len(np.unique(found)) == len(found)
    assert_uniform(found // 2**21, 1024)


@each_way
@pytest.mark.parametrize("rows", [2, 3, 4, 5, 6, 7])
def test_whole_orders_of_a_few_rows_are_equally_likely(rows, varied):
    orders = orders_of(rows, 200_000, varied)
    kinds, cells = np.unique(orders @ rows ** np.arange(rows), return_inverse=True)
    assert len(kinds) == math.factorial(rows)
    assert_uniform(cells, len(kinds))


@each_way
@pytest.mark.parametrize("rows", [33, 200, 256, 257, 600, 1023])
@pytest.mark.slow
def test_places_and_neighbours_are_uniform(rows, varied):
    orders = orders_of(rows, 12 * rows + 2000, varied)
    assert_uniform(orders * rows + np.arange(rows), rows**2)
    # Rows one place apart begin on one line of the grid, and those a width apart in one column.
    for gap in (1, 2, 8, 16, 32):
        first, distance = orders[:, :-gap], (orders[:, gap:] - orders[:, :-gap]) % rows - 1
        assert_uniform(first * (rows - 1) + distance, rows * (rows - 1))
        assert_uniform(distance, rows - 1)


@each_way
@pytest.mark.parametrize("rows", [4, 257])
def test_one_order_says_nothing_about_the_next(rows, varied):
    orders = orders_of(rows, 20_000, varied)
    for gap in (1, 2, 256):
        assert_uniform((orders[gap:, 0] - orders[:-gap, 0]) % rows, rows)
    pairs = orders[::2] * rows + orders[1::2]
    assert_uniform(pairs if rows > 4 else pairs[:, 0], rows**2)


def test_no_seed_repeats_the_epochs_of_another():
    orders = np.concatenate([row_orders(300, 100, seed) for seed in range(100)])
    assert len(np.unique(orders, axis=0)) == len(orders)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_training_takes_these_orders_from_memory_and_from_a_file(batch_size, tmp_path):
    def loss(x, numbers):  # With this rate, each step lands on its batch's first row.
        return (x - numbers[0]) ** 2 / 2

    np.save(tmp_path / "rows.npy", numbers := np.arange(257.0))
    options = {"learning_rate": 1, "batch_size": batch_size, "epochs": 3, "trajectory": True}
    for data in (numbers, np.load(tmp_path / "rows.npy", mmap_mode="r")):
        run = gd.minimize(loss, 0, data, seed=5, **options)
        assert (run.trajectory[1:] == row_orders(257, 3, 5)[:, ::batch_size].ravel()).all()
