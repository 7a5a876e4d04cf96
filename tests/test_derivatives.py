"""Derivatives through `minimize`, against closed forms and hand-written loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import DATA, HELD_OUT, assert_close, network_loss, parabola, row_orders

import gdjax as gd

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]
X, y = DATA


@pytest.mark.parametrize("steps", [0, 10, 1100])
def test_the_rate_and_the_start_on_a_parabola(steps):
    def end(rate, start):
        return gd.minimize(parabola, start, learning_rate=rate, steps=steps).params

    # The end is 1 + (start - 1) (1 - 2 rate) ** steps.
    expected = -4 * steps * 0.998 ** (steps - 1), 0.998**steps
    assert_close(jax.jit(jax.grad(end, (0, 1)))(1e-3, 3.0), expected, 1e-9)
    assert_close(jax.jvp(end, (1e-3, 3.0), (1.0, 0.0))[1], expected[0], 1e-9)


def test_second_derivatives():
    def end(rate):
        return gd.minimize(parabola, 3, learning_rate=rate, steps=5).params

    assert jax.jit(jax.hessian(end))(0.1) == pytest.approx(8 * 5 * 4 * 0.8**3)


def test_each_run_under_vmap_is_differentiated_to_its_own_end():
    def end(rate):
        run = gd.minimize(parabola, 3, learning_rate=rate, steps=200, gtol=0.01, throw=False)
        return run.params, run.steps

    rates = np.array([0.02, 0.1, 0.3, 1e60])
    slopes, steps = jax.jit(jax.vmap(jax.grad(end, has_aux=True)))(rates)
    assert len(np.unique(steps)) == 4
    assert_close(slopes, -4 * steps * (1 - 2 * rates) ** (steps - 1), 1e-9)


@pytest.mark.parametrize("options", [{}, {"validation_data": np.zeros(1), "patience": 99}])
def test_a_failed_run_has_nan_derivatives_even_if_it_ends_at_its_start(options):
    def end(rate, targets):
        def loss(x, targets):
            return jnp.mean((x - targets) ** 2)

        return gd.minimize(loss, 3, targets, learning_rate=rate, steps=50, **options).params

    rates, targets = np.array([0.01, 1.5, -0.1, 0.01]), np.array([[1], [1], [1], [np.nan]])
    for mode in (jax.grad, jax.jacfwd):
        by_rate, by_target = jax.jit(jax.vmap(mode(end, (0, 1))))(rates, targets)
        assert_close(by_rate, np.array([-200 * 0.98**49, np.nan, np.nan, np.nan]))
        assert_close(by_target[:, 0], np.array([1 - 0.98**50, np.nan, np.nan, np.nan]))


def test_the_history_has_one_length_with_or_without_jit():
    def last(start):
        run = gd.minimize(parabola, start, learning_rate=0.25, steps=30, gtol=0.6)
        assert run.history["loss"].shape == (31,)
        return run.history["loss"][run.epochs]

    # Three steps leave an eighth of the distance.
    assert jax.grad(last)(3.0) == pytest.approx(4 / 64)


def test_a_network_in_mini_batches_equals_a_hand_written_loop():
    steps, orders = 17, row_orders(50, 3, 0)

    def penalised(decay):
        return lambda p, X, y: network_loss(p, X, y) + decay * optax.tree.norm(p, squared=True)

    def by_gdjax(layers, X, rate, decay):
        run = gd.minimize(
            penalised(decay),
            layers,
            (X, y),
            optimizer=optax.adam,
            learning_rate=rate,
            batch_size=8,
            steps=steps,
            validation_data=HELD_OUT,
            trajectory=True,
        )
        on_the_way = run.history["validation_loss"][1] + run.trajectory[0]["w"][9].sum()
        return run.loss + run.history["loss"][3] + on_the_way

    def by_hand(layers, X, rate, decay):
        loss, optimizer = penalised(decay), optax.adam(rate)

        @jax.jit
        def step(layers, state, rows):
            value, gradient = jax.value_and_grad(loss)(layers, X[rows], jnp.asarray(y)[rows])
            updates, state = optimizer.update(gradient, state)
            return optax.apply_updates(layers, updates), state, value

        path, values, state = [layers], [], optimizer.init(layers)
        for rows in [rows for order in orders for rows in np.split(order, range(8, 50, 8))][:steps]:
            layers, state, value = step(layers, state, rows)
            path, values = [*path, layers], [*values, value]
        on_the_way = loss(path[7], *HELD_OUT) + path[9][0]["w"].sum()
        return loss(layers, X, y) + sum(values[14:]) / 3 + on_the_way

    inputs = gd.models.init_mlp(jax.random.key(0), [3, 4, 1]), jnp.asarray(X), 0.05, 0.01
    actual, expected = (jax.value_and_grad(f, (0, 1, 2, 3))(*inputs) for f in (by_gdjax, by_hand))
    assert_close(actual, expected, 1e-6, 1e-9)


def test_patience_differentiates_the_best_parameters():
    def best(rate):
        # The iterates pass 2, the validation loss's minimum, at step 3.
        return gd.minimize(
            parabola,
            3,
            learning_rate=rate,
            steps=50,
            validation_data=np.array([2.0]),
            validation_loss=lambda x, target: jnp.sum((x - target) ** 2),
            patience=4,
        ).params

    assert jax.grad(best)(0.1) == pytest.approx(-4 * 3 * 0.8**2)


def held_out_error(penalty, **options):
    def loss(w, X, y):
        return jnp.mean((X @ w - y) ** 2) + penalty * w @ w

    w = gd.minimize(loss, np.zeros(3), DATA, **options).params
    return jnp.mean((HELD_OUT[0] @ w - HELD_OUT[1]) ** 2)


def exact_held_out_error(penalty):
    w = jnp.linalg.solve(X.T @ X / 50 + penalty * np.eye(3), X.T @ y / 50)
    return jnp.mean((HELD_OUT[0] @ w - HELD_OUT[1]) ** 2)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.2, "steps": 200},
        {"learning_rate": 0.2, "steps": 10**6, "gtol": 1e-10, "implicit": True},
        {"optimizer": optax.lbfgs(), "steps": 100, "gtol": 1e-8, "implicit": True},
    ],
)
def test_a_ridge_penalty_on_held_out_rows(options):
    slope = jax.jit(jax.grad(lambda penalty: held_out_error(penalty, **options)))
    assert_close(slope(0.3), jax.grad(exact_held_out_error)(0.3), 1e-6)


def test_implicit_derivatives_of_any_order_and_mode():
    def error(penalty):
        return held_out_error(penalty, learning_rate=0.2, steps=999, gtol=1e-10, implicit=True)

    penalties = np.array([0.1, 2.0])
    actual, expected = (
        jax.jit(jax.vmap(jax.jacfwd(jax.grad(f))))(penalties) for f in (error, exact_held_out_error)
    )
    assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize("options", [{"gtol": 1e-10}, {}])
def test_implicit_needs_a_run_that_converged(options):
    def end(centre):
        run = gd.minimize(
            lambda x: (x - centre) ** 2, 0, learning_rate=0.1, steps=3, implicit=True, **options
        )
        return run.params, run

    slope, run = jax.grad(end, has_aux=True)(1.0)
    assert np.isnan(slope)
    assert run.params == pytest.approx(1 - 0.8**3)
    assert "implicit=True needs" in run.message


def test_implicit_heeds_a_bound_and_an_array_with_no_gradient():
    def minimum(target, ceiling, weight):
        def loss(p):
            x, coupling = p["x"], jax.lax.stop_gradient(p["weight"])
            return jnp.sum((x - target) ** 2) + coupling * (x[0] - x[1]) ** 2

        run = gd.minimize(
            loss,
            {"x": np.zeros(2), "weight": weight},
            project=lambda p: p | {"x": jnp.minimum(p["x"], ceiling)},
            learning_rate=0.1,
            steps=999,
            gtol=1e-10,
            implicit=True,
        )
        return run.params["x"][1] + 10 * run.params["weight"]

    # x[0] stays at the ceiling, so x[1] = (target[1] + weight * ceiling) / (1 + weight).
    slopes = jax.grad(minimum, (0, 1, 2))(np.array([9.0, 0.0]), 1.0, 3.0)
    assert_close(slopes, (np.array([0, 0.25]), 0.75, 10.0), 1e-6, 1e-9)


def test_implicit_gives_nan_where_the_minimum_is_not_determined():
    def first(total):
        def loss(x):
            return (x.sum() - total) ** 2

        options = {"learning_rate": 0.1, "steps": 999, "gtol": 1e-10, "implicit": True}
        return gd.minimize(loss, np.zeros(2), **options).params[0]

    assert np.isnan(jax.grad(first)(1.0))


@pytest.mark.parametrize(
    ("options", "copies"),
    [({}, 500), ({"batch_size": 1}, 500), ({"implicit": True, "gtol": 1e-9}, 100)],
)
def test_reverse_mode_keeps_far_fewer_states_than_steps(options, copies):
    def loss(x, targets):
        return jnp.sum(jnp.cosh(x - targets.mean()))

    def end(start, data):
        return gd.minimize(loss, start, data, learning_rate=1e-4, steps=10_000, **options).loss

    start = jnp.ones(10_000)
    memory = jax.jit(jax.grad(end, (0, 1))).lower(start, np.ones(100)).compile().memory_analysis()
    assert start.nbytes < memory.temp_size_in_bytes < copies * start.nbytes
