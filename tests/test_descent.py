"""The update rule, the row order and the history."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    DATA,
    HELD_OUT,
    START,
    assert_close,
    assert_same_run,
    fit,
    linear_loss,
    numpy_descent,
    parabola,
    regression,
    row_orders,
)

import gdjax as gd


def random_shapes():
    rng = np.random.default_rng(0)
    edges = [(1, 1, 3), (7, None, 4), (9, 1, 20), (12, 4, 0), (12, 12, 3), (700, 3, 500)]
    return edges + [tuple(map(int, rng.integers([2, 1, 1], [90, 30, 60]))) for _ in range(6)]


@pytest.mark.parametrize(("rows", "batch_size", "steps"), random_shapes())
def test_any_shape_matches_numpy(rows, batch_size, steps, x64):
    X, y = regression(rows)
    shuffle = steps % 3 != 1
    run = fit((X, y), batch_size=batch_size, steps=steps, seed=rows, shuffle=shuffle)
    w, b, history = numpy_descent(X, y, 0.05, steps, batch_size, rows, shuffle)
    assert_close(run.params, {"w": w, "b": b}, 1e-10, 1e-13)
    assert_close(run.history["loss"], history, 1e-10, 1e-13)
    assert run.loss == pytest.approx(np.mean((X @ w + b - y) ** 2) / 2, rel=1e-10)
    assert (run.steps, run.epochs, run.status) == (steps, len(history) - 1, "completed")


def test_each_row_is_used_once_an_epoch_in_a_new_order():
    def count(visits, rows):
        return -visits[rows].sum()

    options = {"learning_rate": 1, "batch_size": 4, "epochs": 3000, "trajectory": True}
    run = gd.minimize(count, np.zeros(10), np.arange(10), **options)
    assert (run.trajectory[::3] == np.arange(3001)[:, None]).all()
    first_batches = run.trajectory[1::3] - run.trajectory[:-1:3]
    assert first_batches.mean(axis=0) == pytest.approx(0.4, abs=0.04)
    assert len(np.unique(first_batches, axis=0)) > 200  # of 210


@pytest.mark.parametrize("rows", [3, 5000, 300_000])
def test_order_depends_on_seed_and_epoch_alone(rows):
    orders = row_orders(rows, 7, seed=1)
    assert (np.sort(orders) == np.arange(rows)).all()
    assert (orders[:4] == row_orders(rows, 4, seed=1)).all()
    assert (orders != row_orders(rows, 7, seed=2)).any()


def test_rate_zero_gives_the_full_loss_each_epoch():
    X, y = regression(10)
    run = fit((X, y), learning_rate=0, batch_size=4, epochs=2)
    assert run.steps == 6
    assert run.history["loss"] == pytest.approx([np.mean(y**2) / 2] * 3)


@pytest.mark.optimised
def test_a_long_epoch_adds_up_accurately():
    run = gd.minimize(
        lambda p, y: (y + 0 * p).mean(),
        0.0,
        np.full(3_000_000, 0.1),
        learning_rate=0,
        batch_size=1,
        epochs=1,
    )
    assert [*run.history["loss"], run.loss] == pytest.approx([0.1] * 3, rel=1e-5)


def test_large_batch_size_is_batch_descent():
    assert_same_run(fit(batch_size=1000), fit(batch_size=None))


def test_parameters_move_at_once():
    run = gd.minimize(
        lambda p: p[0] * p[1] + p[0] ** 2 + p[1] ** 2, [1, 2], learning_rate=0.1, steps=1
    )
    assert_close(run.params, np.array([1 - 0.1 * 4, 2 - 0.1 * 5]))


@pytest.mark.parametrize("start", [3, 3.0, np.int64(3), np.array(3), jnp.array(3), np.float32(3)])
def test_any_number_is_a_start(start):
    assert gd.minimize(parabola, start, learning_rate=0.2, steps=10).params == pytest.approx(
        1 + 2 * 0.6**10
    )


def test_structure_is_kept_and_other_leaves_pass_through():
    start = {
        "w": [3, 3],
        "pair": (3, 3.0),
        "f": jnp.square,
        "n": np.array([1, 2]),
        "v": np.full(2, 3.0),
        "on": True,
    }

    def loss(p):
        return sum(p["f"](x - 1).sum() for x in (p["w"], *p["pair"], p["v"][p["n"] - 1]))

    params = gd.minimize(loss, start, learning_rate=0.5, steps=1).params
    assert all(params[name] is start[name] for name in ("f", "n", "on"))
    assert_close([params[name] for name in ("w", "pair", "v")], [np.ones(2), (1, 1), np.ones(2)])


def test_complex_parameters():
    run = gd.minimize(
        lambda z: jnp.abs(z - (1 + 2j)) ** 2, 0j, learning_rate=0.2, steps=100, gtol=1e-5
    )
    assert run.status == "converged"
    assert complex(run.params) == pytest.approx(1 + 2j, abs=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
def test_parameters_keep_their_type_with_x64(dtype, x64):
    start = {"w": np.zeros(3, dtype), "b": np.zeros((), dtype)}
    run = fit(params=start, optimizer=optax.adam)
    assert {leaf.dtype for leaf in jax.tree.leaves(run.params)} == {np.dtype(dtype)}
    assert run.loss < run.history["loss"][0]


def test_schedule_follows_the_step_number():
    run = gd.minimize(
        lambda x: x, 0, learning_rate=lambda step: step + 1.0, steps=4, trajectory=True
    )
    assert run.trajectory.tolist() == [0, -1, -3, -6, -10]


def test_keys_are_fresh_for_steps_and_left_out_for_scores():
    def loss(x, key=None):
        return x if key is None else x * jax.random.uniform(key)

    runs = [
        gd.minimize(loss, 0, learning_rate=1, steps=500, trajectory=True, seed=s) for s in (0, 0, 1)
    ]
    draws = -np.diff(runs[0].trajectory)
    assert (draws.mean(), draws.var()) == pytest.approx((1 / 2, 1 / 12), rel=0.15)
    assert (runs[0].history["loss"] == runs[0].trajectory).all()
    assert runs[0].params == runs[1].params != runs[2].params


def test_a_required_key_is_fixed_for_scores():
    run = gd.minimize(lambda x, key: x + jax.random.normal(key), 0, learning_rate=0, steps=3)
    assert len({*run.history["loss"].tolist(), run.loss}) == 1


def test_metrics_score_the_validation_data_or_else_the_data():
    def worst(params, X, y):
        return jnp.abs(gd.models.linear(params, X) - y).max()

    for held_out in (None, HELD_OUT):
        run = fit(metrics={"worst": worst}, validation_data=held_out, steps=10)
        ends = [float(worst(params, *held_out or DATA)) for params in (START, run.params)]
        assert run.history["worst"][[0, 2]] == pytest.approx(ends, rel=1e-5)
    assert run.validation_loss == pytest.approx(float(linear_loss(run.params, *HELD_OUT)), rel=1e-5)


def test_projection_applies_to_the_start_and_every_step():
    def at_least_two(x):
        return optax.projections.projection_box(x, 2, 5)

    run = gd.minimize(
        parabola, 9, learning_rate=0.25, steps=9, gtol=1e-6, project=at_least_two, trajectory=True
    )
    assert (run.trajectory.tolist(), run.status) == ([5, 3, 2], "converged")


def test_annotations_may_name_types_that_only_a_type_checker_imports():
    def loss(x: Vector, key: Key | None = None, *, centre: Centre = 1.0) -> Scalar:  # noqa: F821
        return (x - centre) ** 2

    def optimizer(learning_rate: Rate) -> Optimizer:  # noqa: F821
        return optax.sgd(learning_rate)

    options = {"optimizer": optimizer, "learning_rate": 0.25, "steps": 1}
    assert gd.minimize(loss, 3.0, **options).params == 2
    assert list(gd.sweep(loss, 3.0, grid={"centre": [1.0, 5.0]}, **options).params) == [2, 4]
    assert gd.check_grad(loss, 3.0)
    assert gd.diagnose(loss, 1.0).max_curvature == pytest.approx(2)
    with pytest.raises(TypeError, match="it takes"):
        gd.minimize(loss, 3.0, (np.ones(2),) * 3, **options)
