"""Verdicts on runs whose truth is known from the curvature."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import DATA, linear_loss, network_loss, regression

import gdjax as gd

X, y = regression(64, 4)
X = X * [0.3, 1, 1, 2]
CURVATURE = np.linalg.eigvalsh(X.T @ X / 64)[-1]
ROW_CURVATURE = (X**2).sum(axis=1).max()  # Below 2 over this, no batch can be unstable.
OPTIMUM = np.linalg.lstsq(X, y)[0]
STARTS = [np.zeros(4), OPTIMUM, OPTIMUM + 1e-3, OPTIMUM + np.array([100, 0, 0, 0])]
SCALES = [1e-6, 1e-2, 1.0, 1e6]


def squares(w, X, y, scale, offset):
    return scale * (jnp.mean((X @ w - y) ** 2) / 2 + offset)


def noisy_squares(w, X, y, scale, offset, key):
    return squares(w, X, y + jax.random.normal(key, y.shape), scale, offset)


def decayed(learning_rate, decay, momentum):
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(learning_rate, momentum))


def runs_at(shares, limit, *, decays=(0.0,), momenta=(0.0,), loss=squares, **options):
    """Rates as shares of the highest stable one, for every start, scale and offset."""
    settings = itertools.product(shares, STARTS, SCALES, (0.0, -5.0), decays, momenta)
    grid = [
        {
            "learning_rate": share * 2 * (1 + momentum) / (scale * (limit + decay)),
            "params": start,
            "decay": decay * scale,
            "momentum": momentum,
            "scale": scale,
            "offset": offset,
        }
        for share, start, scale, offset, decay, momentum in settings
    ]
    return gd.sweep(loss, None, (X, y), grid=grid, optimizer=decayed, **options)


def healthy_runs(steps):
    shares = [1e-4, 1e-2, 0.5, 0.99]
    yield runs_at(shares, CURVATURE, decays=(0.0, 0.1, 3.0), momenta=(0.0, 0.9), steps=steps)
    yield runs_at(shares, CURVATURE, loss=noisy_squares, steps=steps)
    for size in (1, 8):
        yield runs_at(shares, ROW_CURVATURE, decays=(0.0, 0.1), batch_size=size, epochs=steps)


def unstable_runs(steps):
    yield runs_at([1.02, 1.2, 3], CURVATURE, decays=(0.0, 0.1), momenta=(0.0, 0.9), steps=steps)
    yield runs_at([1.02, 1.2, 3], CURVATURE, loss=noisy_squares, steps=steps)
    yield runs_at([1.5, 3], CURVATURE, batch_size=8, epochs=steps)


def has_plainly_risen(run):
    """An unstable direction that is still too small to see in the loss has spoiled nothing."""
    low = run.history["loss"].min()
    return run.loss - low > 2 * abs(low)


@pytest.mark.parametrize("steps", [1, 4, 12, 50, 300])
def test_no_stable_run_diverges(steps):
    for runs in healthy_runs(steps):
        assert set(runs.status) == {"completed"}


@pytest.mark.parametrize("steps", [4, 12, 50, 300])
def test_unstable_runs_diverge_once_it_shows(steps):
    risen = [run for runs in unstable_runs(steps) for run in runs if has_plainly_risen(run)]
    assert len(risen) > 200
    assert sum(run.status != "diverged" for run in risen) == 0


@pytest.mark.parametrize("steps", [80, 92])
def test_a_rise_that_ends_below_the_start(steps):
    with pytest.raises(gd.DivergedError, match=r"grew from 0.000"):
        gd.minimize(
            lambda p: p[0] ** 2 + 11 * p[1] ** 2, [100, 1e-6], learning_rate=0.1, steps=steps
        )


@pytest.mark.parametrize("rate", [1e-3, lambda t: 2e-3 * (1 - t / 50)])
def test_weight_decay_may_lift_a_warm_start(rate):
    *w, b = np.linalg.lstsq(np.column_stack([DATA[0], np.ones(50)]), DATA[1])[0]
    run = gd.minimize(
        linear_loss,
        {"w": np.array(w), "b": b},
        DATA,
        optimizer=lambda rate: decayed(rate, 0.1, None),
        learning_rate=rate,
        steps=50,
    )
    assert run.status == "completed"
    assert run.loss > run.history["loss"][0]


@pytest.mark.parametrize(("optimizer", "top"), [(optax.sgd, 0.1), (optax.adam, 0.05)])
def test_a_network_that_ends_on_a_spike_has_not_diverged(optimizer, top):
    start, grid = (
        gd.models.init_mlp(jax.random.key(0), [4, 32, 1]),
        {"learning_rate": np.linspace(top / 3, top, 8)},
    )
    options = {"grid": grid, "optimizer": optimizer}
    longest = gd.sweep(network_loss, start, (X, y), steps=2000, **options)
    for run in longest:
        losses = run.history["loss"]
        spike = int((losses / np.minimum.accumulate(losses)).argmax())
        assert set(gd.sweep(network_loss, start, (X, y), steps=spike, **options).status) == {
            "completed"
        }
    assert (
        max((x.history["loss"] / np.minimum.accumulate(x.history["loss"])).max() for x in longest)
        > 2
    )


@pytest.mark.parametrize(("rate", "steps"), [(1.002, 300), (1.001, 100)])
def test_slow_but_steady_growth_is_divergence(rate, steps):
    assert (
        gd.minimize(jnp.square, 1, learning_rate=rate, steps=steps, throw=False).status
        == "diverged"
    )


@pytest.mark.parametrize(("period", "offset", "steps"), [(1, 1e5, 92), (4, 0, 369), (32, 0, 3000)])
def test_a_constant_or_gathered_gradients_hide_no_rise(period, offset, steps):
    def loss(p):
        return p[0] ** 2 + 11 * p[1] ** 2 + offset

    optimizer = optax.MultiSteps(optax.sgd(0.1), period) if period > 1 else optax.sgd(0.1)
    assert (
        gd.minimize(loss, [100, 1e-6], optimizer=optimizer, steps=steps, throw=False).status
        == "diverged"
    )


@pytest.mark.parametrize("optimizer", [optax.rmsprop, optax.adam])
@pytest.mark.parametrize("steps", [1, 3])
def test_an_adaptive_optimizer_may_leave_an_exact_minimum(optimizer, steps):
    run = gd.minimize(jnp.square, 2e-10, optimizer=optimizer, learning_rate=1e-3, steps=steps)
    assert run.status == "completed"
    assert run.loss > 10 * run.history["loss"][0]


def test_a_schedule_that_would_recover_within_its_budget():
    options = {"learning_rate": optax.cosine_decay_schedule(1.05, 100), "steps": 100}
    assert (
        gd.minimize(jnp.square, 1, callback=lambda r: r.steps == 10, **options).status
        == "early_stopped"
    )
