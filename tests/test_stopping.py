"""gtol, patience, callbacks and divergence."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    DATA,
    HELD_OUT,
    START,
    assert_close,
    fit,
    linear_loss,
    parabola,
)

import gdjax as gd


@pytest.mark.parametrize(
    ("start", "budget", "status", "steps"),
    [
        (1, 9, "converged", 0),
        (3, 50, "converged", 17),
        (3, 17, "converged", 17),
        (3, 16, "max_steps", 16),
    ],
)
def test_gtol_stops_at_the_first_flat_point(start, budget, status, steps):
    # The gradient is 4 * 0.6 ** step, first below 1e-3 at step 17.
    run = gd.minimize(parabola, start, learning_rate=0.2, steps=budget, gtol=1e-3)
    assert (run.status, run.steps, len(run.history["loss"])) == (status, steps, steps + 1)


def test_gtol_with_mini_batches_uses_the_whole_gradient_at_epoch_ends():
    run = fit(gtol=0.05, epochs=100, trajectory=True)
    iterates = ({k: v[7 * e] for k, v in run.trajectory.items()} for e in range(run.epochs + 1))
    norms = [optax.tree.norm(gd.models.linear_gradient(params, *DATA)) for params in iterates]
    assert run.status == "converged"
    assert min(norms[:-1]) >= 0.05 > norms[-1]


@pytest.mark.parametrize(
    ("best", "status", "steps"),
    [
        (37, "completed", 40),
        (0, "early_stopped", 5),
        (40, "completed", 40),
        (9, "early_stopped", 14),
    ],
)
def test_patience_returns_the_best_parameters(best, status, steps):
    run = gd.minimize(
        lambda x, _: -x,
        0,
        np.zeros(1),
        learning_rate=1,
        epochs=40,
        patience=5,
        validation_data=np.array([best + 0.25]),
        validation_loss=lambda x, goal: (x - goal[0]) ** 2,
    )
    assert (run.params, run.loss, run.validation_loss) == (best, -best, 0.0625)
    assert (run.status, run.steps) == (status, steps)


def test_patience_counts_a_last_partial_epoch():
    run = fit(validation_data=HELD_OUT, patience=3, steps=10)
    assert_close(run.params, fit(steps=10).params)
    assert run.validation_loss == pytest.approx(run.history["validation_loss"][2])


def test_callback_sees_each_epoch_and_can_stop():
    seen = []
    run = fit(callback=lambda result: seen.append(result) or result.epochs == 3)
    assert [result.steps for result in seen] == [7, 14, 21]
    assert run.status == "early_stopped"
    assert_close((run.params, seen[1].history), (fit(epochs=3).params, fit(epochs=2).history), 0, 0)


@pytest.mark.parametrize(("answer", "epochs"), [(17, 5), ("text", 5), (np.True_, 1)])
def test_only_true_stops_a_run(answer, epochs):
    assert fit(callback=lambda result: answer).epochs == epochs


def test_a_large_target_is_named():
    with pytest.raises(gd.DivergedError, match=r"data\[1\] are around"):
        fit((DATA[0], 1e5 * DATA[1]), learning_rate=9)


def test_overflow_keeps_the_last_finite_point():
    with pytest.raises(gd.DivergedError, match="lower learning_rate") as caught:
        gd.minimize(jnp.square, 1, learning_rate=1.5, steps=1000, trajectory=True)
    run = caught.value.result
    # x doubles each step, and float32 ends just below 2 ** 128.
    assert (run.steps, run.params, run.loss) == (63, -(2.0**63), 2.0**126)
    assert (run.trajectory[-1], run.history["loss"][-1]) == (run.params, run.loss)


@pytest.mark.parametrize(("batch_size", "rate"), [(8, 5.0), (8, 1e30), (1, 1.5)])
def test_divergence_in_mini_batches_returns_a_finite_iterate(batch_size, rate):
    run = fit(learning_rate=rate, batch_size=batch_size, epochs=500, throw=False)
    assert run.status == "diverged"
    assert np.isfinite([run.loss, *run.history["loss"]]).all()
    same = fit(learning_rate=rate, batch_size=batch_size, steps=run.steps, throw=False)
    assert_close((run.params, run.history), (same.params, same.history), 0, 0)


def test_infinite_parameters_diverge_even_where_the_loss_stays_finite():
    doubling = optax.stateless(lambda _, params: params)
    run = gd.minimize(jnp.tanh, 1, optimizer=doubling, steps=500, throw=False)
    assert (run.status, run.steps, run.params) == ("diverged", 127, 2.0**127)


def test_divergence_with_patience_returns_the_best():
    run = fit(learning_rate=50, validation_data=HELD_OUT, patience=100, throw=False)
    assert run.status == "diverged"
    assert_close(run.params, START)


@pytest.mark.parametrize("offset", [0, 1000, -1000])
def test_a_finite_blow_up_is_divergence(offset):
    run = gd.minimize(lambda x: parabola(x) + offset, 3, learning_rate=1.05, steps=10, throw=False)
    assert (run.status, len(run.history["loss"])) == ("diverged", 11)


@pytest.mark.parametrize(
    "options", [{"epochs": 2}, {"epochs": 50, "patience": 2, "validation_data": HELD_OUT}]
)
def test_unscaled_features_blow_up(options):
    with pytest.raises(gd.DivergedError, match=r"stable only.*column \d are around"):
        fit((DATA[0] * 100, DATA[1]), batch_size=None, **options)


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam])
@pytest.mark.parametrize("batch_size", [8, None])
def test_noise_at_the_optimum_is_not_divergence(optimizer, scale, batch_size):
    X, y = DATA[0] * scale, DATA[1]
    *w, b = np.linalg.lstsq(np.column_stack([X, np.ones(50)]), y)[0]
    rates = np.logspace(-4, -0.7, 12) / (scale**2 if optimizer is optax.sgd else 1)
    grid = {"learning_rate": rates, "seed": range(6 if batch_size else 1)}
    for epochs in (1, 2, 3, 5, 10, 40):
        runs = gd.sweep(
            linear_loss,
            {"w": w, "b": b},
            (X, y),
            grid=grid,
            optimizer=optimizer,
            batch_size=batch_size,
            epochs=epochs,
        )
        assert set(runs.status) == {"completed"}


def test_a_doubtful_rise_is_mentioned():
    run = gd.minimize(parabola, 3, learning_rate=1.01, steps=2)
    assert run.status == "completed"
    assert "ended above its start" in run.message


def test_falling_far_below_zero_is_not_divergence():
    assert gd.minimize(lambda x: -(x**2), 1, learning_rate=0.5, steps=20).loss == -(4.0**20)
