"""Pruning, "auto" and curvature."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import DATA, HELD_OUT, START, assert_same_run, fit, linear_loss, parabola, sweep

import gdjax as gd
from gdjax._host import job
from gdjax._tuning import search

RATES = {"learning_rate": np.logspace(-5, 0, 64)}


@pytest.mark.parametrize("held_out", [None, HELD_OUT])
def test_pruning_saves_work_and_changes_no_finisher(held_out):
    full, pruned = (
        sweep(RATES, epochs=100, validation_data=held_out, prune=p) for p in (False, True)
    )
    assert pruned.table()["steps"].sum() < full.table()["steps"].sum() / 5
    score = "validation_loss" if held_out else "loss"
    assert getattr(pruned.best, score) < 1.05 * getattr(full.best, score)
    for run, whole in zip(pruned, full, strict=True):
        if run.status == "completed":
            assert_same_run(run, whole, 1e-4)
        elif run.status == "pruned":
            assert run.loss == pytest.approx(float(linear_loss(run.params, *DATA)), rel=1e-4)


def test_pruning_keeps_the_slow_rate_that_wins():
    # Every rate passes the validation minimum; only one is there at the end.
    options = {"validation_data": np.array([1.0]), "validation_loss": lambda x, v: (x - v[0]) ** 2}
    runs = gd.sweep(lambda x: -x, 0, grid=RATES, steps=1000, prune=True, **options)
    assert runs.best.settings["learning_rate"] == pytest.approx(1e-3, rel=0.3)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("batch_size", [8, None])
def test_auto_matches_a_grid_at_any_scale(scale, batch_size):
    factor = np.array([scale])

    def loss(params, X, y):
        return (linear_loss(params, X, y) * factor)[0]

    options = {"loss": loss, "epochs": 30, "batch_size": batch_size}
    run = fit(learning_rate="auto", **options)
    assert run.loss < 1.1 * scale * sweep(RATES, epochs=30, batch_size=batch_size).best.loss
    assert_same_run(run, fit(learning_rate=run.settings["learning_rate"], **options))


def test_auto_uses_the_validation_data():
    options = {"validation_data": np.array([2.0]), "validation_loss": lambda x, v: (x - v[0]) ** 2}
    run = gd.minimize(parabola, 3, learning_rate="auto", steps=200, **options)
    # x = 1 + 2 (1 − 2η)²⁰⁰ ends at 2 for this rate. The training loss would choose 0.5.
    assert run.settings["learning_rate"] == pytest.approx(np.log(2) / 400, rel=0.5)


def test_auto_in_a_sweep_searches_for_each_run():
    runs = gd.sweep(
        lambda x, k: k * parabola(x),
        3,
        grid={"k": [1.0, 1e4]},
        learning_rate="auto",
        steps=50,
        gtol=0.1,
    )
    assert set(runs.status) == {"converged"}
    assert runs.table()["learning_rate"] * [1, 1e4] == pytest.approx([0.5, 0.5], rel=0.5)


def test_auto_says_when_no_rate_works():
    run = fit(optimizer=lambda rate: optax.sgd(-rate), learning_rate="auto", throw=False)
    assert "no learning rate" in run.message


def test_auto_needs_an_optimizer_that_takes_a_traced_rate():
    with pytest.raises(TypeError, match="'auto' needs"):
        fit(optimizer=lambda rate: optax.sgd(max(rate, 0.1)), learning_rate="auto")


@pytest.mark.parametrize("size", [3, 2000])
@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [(0.5, 4, "minimum"), (-1, 2, "saddle"), (-3, -1, "maximum"), (0, 0, "flat"), (0, 2, "flat")],
)
def test_diagnose_finds_the_extreme_curvatures(size, low, high, kind):
    curvatures = np.linspace(low, high, size)
    found = gd.diagnose(lambda x: jnp.sum(curvatures * x**2) / 2, np.zeros(size))
    assert found.kind == kind
    assert (found.min_curvature, found.max_curvature) == pytest.approx((low, high), abs=1e-6)
    assert found.max_stable_rate == pytest.approx(2 / high if high > 0 else np.inf)


def test_the_error_gives_the_stable_limit():
    A = np.column_stack([DATA[0], np.ones(50)])
    limit = 2 / np.linalg.eigvalsh(A.T @ A / 50)[-1]
    assert gd.diagnose(linear_loss, START, DATA).kind == "slope"
    assert fit(learning_rate=0.99 * limit, batch_size=None, epochs=500).status == "completed"
    with pytest.raises(gd.DivergedError, match=f"below {limit:.5g}"):
        fit(learning_rate=1.01 * limit, batch_size=None, epochs=500)


@pytest.mark.parametrize("period", [4, 32])
@pytest.mark.slow
def test_auto_waits_for_an_optimizer_that_gathers_gradients(period):
    options = {"batch_size": None, "steps": 40 * period}
    run = fit(
        optimizer=lambda r: optax.MultiSteps(optax.sgd(r), period), learning_rate="auto", **options
    )
    assert run.loss == pytest.approx(fit(learning_rate=0.5, **options).loss, rel=1e-3)


def test_auto_waits_for_any_optimizer_that_starts_late():
    def make(rate):
        return optax.chain(optax.apply_every(32), optax.sgd(rate))

    options = {"batch_size": None, "steps": 1280}
    run = fit(optimizer=make, learning_rate="auto", **options)
    assert run.loss == pytest.approx(fit(learning_rate=0.5, **options).loss, rel=1e-3)


def test_trials_too_large_to_keep_take_turns_and_choose_alike(monkeypatch, x64):
    options = {"learning_rate": "auto", "optimizer": optax.adam, "epochs": 30, "trajectory": True}
    expected, sizes, begin = fit(**options), [], job.Job.__init__

    def counting(self, problem, *arguments):
        sizes.append(len(problem.members))
        begin(self, problem, *arguments)

    monkeypatch.setattr(job.Job, "__init__", counting)
    monkeypatch.setattr(search, "_TRIAL_BYTES", 250)  # A run has 4 weights and 8 moments.
    assert_same_run(fit(**options), expected)
    assert max(sizes) == 2
