"""Grids, and what a sweep gives back."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from support import (
    DATA,
    HELD_OUT,
    START,
    assert_close,
    assert_same_run,
    fit,
    linear_loss,
    parabola,
    regression,
    sweep,
)

import gdjax as gd
from gdjax._host import sizing
from gdjax._host.tiles import Tiling


def ridge(params, X, y, l2=0.0):
    return linear_loss(params, X, y) + l2 * jnp.sum(params["w"] ** 2)


def branching_ridge(params, X, y, l2=0.0):
    return ridge(params, X, y, l2) if l2 > 0 else linear_loss(params, X, y)


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 31, "trajectory": True},
        {"epochs": 60, "validation_data": HELD_OUT, "patience": 2},
        {"epochs": 300, "batch_size": None, "gtol": 1e-3},
    ],
)
@pytest.mark.parametrize("in_turns", [False, True])
def test_each_run_equals_its_solo_run(options, in_turns, x64, monkeypatch):
    monkeypatch.setattr(sizing, "_takes_turns", lambda *_: in_turns)
    rates = [1e9, *np.logspace(-3, 1, 8)]
    seeds = [0] if "gtol" in options else [0, 7]
    runs = sweep({"learning_rate": rates, "seed": seeds}, **options)
    assert [tuple(run.settings.values()) for run in runs] == [(r, s) for r in rates for s in seeds]
    for run in runs:
        assert_same_run(run, fit(**run.settings, **options, throw=False), 1e-7, 1e-12)
    assert runs[0].status == "diverged" != runs.best.status


@pytest.mark.parametrize(
    "grid",
    [
        {"batch_size": [8, None], "optimizer": [optax.sgd, optax.adam]},
        {"params": [START, {"w": [1, 2, 3], "b": 4}, {"w": np.ones(3), "b": -1}]},
        {"data": [DATA, regression(seed=3), regression(31), regression(seed=4)]},
        {"validation_data": [HELD_OUT, regression(20, seed=2), regression(20, seed=3)]},
        {"learning_rate": [0.1, optax.linear_schedule(0.1, 0, 20)]},
        [
            {"learning_rate": 0.1},
            {"optimizer": optax.adam(0.1), "learning_rate": None},
            {"seed": 2},
        ],
    ],
)
@pytest.mark.slow
def test_arguments_can_vary(grid):
    names = grid if isinstance(grid, dict) else ()
    given = {"learning_rate": 0.05} | {name: None for name in names if name not in ("optimizer",)}
    for run in sweep(grid, **given):
        assert_same_run(run, fit(**run.settings), 1e-3, 1e-6)


@pytest.mark.parametrize("loss", [ridge, branching_ridge])
def test_keywords_of_the_loss_and_the_optimizer_can_vary(loss):
    for run in sweep({"l2": [0, 0.3], "optimizer.momentum": [0.5]}, loss=loss, learning_rate=0.05):
        solo = fit(
            loss=functools.partial(ridge, l2=run.settings["l2"]),
            optimizer=functools.partial(optax.sgd, momentum=0.5),
        )
        assert_same_run(run, solo, 1e-3, 1e-6)


def test_ten_thousand_starts():
    starts = np.linspace(-5, 5, 10_000)
    runs = gd.sweep(parabola, None, grid={"params": starts}, learning_rate=0.2, steps=5)
    assert_close(runs.params, 1 + (starts - 1) * 0.6**5)
    assert runs[-1].settings == {"params": 5, "learning_rate": 0.2}


def test_a_bad_start_disturbs_no_other():
    runs = gd.sweep(
        lambda x: jnp.sqrt(x) + (x - 4) ** 2,
        None,
        grid={"params": [0, -1, 3]},
        learning_rate=0.1,
        steps=50,
    )
    assert list(runs.status) == ["diverged", "diverged", "completed"]
    assert runs.best is runs[2]


def test_missing_values_in_one_data_set_name_it():
    X, y = regression(seed=1)
    y[6] = np.nan
    with pytest.raises(ValueError, match=r"grid\['data'\]\[1\]\[1\] holds nan in row 6"):
        sweep({"data": [DATA, (X, y)]}, None, learning_rate=0.1)


def test_best_goes_by_validation_loss():
    options = {"validation_data": np.array([1.5]), "validation_loss": lambda x, v: (x - v[0]) ** 2}
    runs = gd.sweep(parabola, 3, grid={"learning_rate": [0.5, 0.25, 0.1]}, steps=2, **options)
    assert (runs.best.params, runs.loss.argmin()) == (1.5, 0)


def test_best_refuses_unlike_runs_and_finds_none_among_diverged():
    by_data = {"grid": {"data": [DATA, regression(seed=3)]}, "data": None, "learning_rate": 0.1}
    by_loss = {
        "grid": {"l2": [0, 0.3]},
        "loss": ridge,
        "learning_rate": 0.1,
        "validation_data": HELD_OUT,
    }
    for options, reason in ((by_data, "different data"), (by_loss, "validation_loss")):
        with pytest.raises(ValueError, match=reason):
            _ = sweep(**options).best
        with pytest.raises(ValueError, match=reason):
            sweep(**options, prune=True)
    assert sweep(**by_loss, validation_loss=linear_loss).best.settings["l2"] == 0
    with pytest.raises(gd.DivergedError):
        _ = sweep({"learning_rate": [50, 60]}).best


def test_finished_runs_cost_nothing(monkeypatch):
    lane_steps, advance = [], Tiling.advance

    def counting(tiling, run, start, stop):
        lane_steps.append(len(run.step) * (stop - start))
        return advance(tiling, run, start, stop)

    monkeypatch.setattr(Tiling, "advance", counting)
    rates = [1e-4, 50, 60, 70] * 16
    runs = sweep({"learning_rate": rates}, epochs=3000)
    assert 16 * 21_000 <= sum(lane_steps) < 0.3 * 64 * 21_000
    assert_same_run(runs[4], fit(learning_rate=1e-4, epochs=3000), 1e-3)


def test_table_printing_and_pickling():
    def tagged(params, X, y, tag):
        return linear_loss(params, X, y)

    grid = {"learning_rate": [1e-3, optax.constant_schedule(0.1)], "tag": ["<b>"]}
    runs = sweep(grid, loss=tagged)
    table = pd.DataFrame(runs.table())
    assert list(table) == ["learning_rate", "tag", "loss", "status", "steps", "epochs"]
    assert table["loss"].tolist() == [run.loss for run in runs]
    assert [line.split()[0] for line in str(runs).splitlines()[2:]] == ["1", "0"]
    for shown in (runs, runs[1]):
        assert "&lt;b&gt;" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()
    assert_same_run(pickle.loads(pickle.dumps(runs)).best, runs.best)
    assert_same_run(pickle.loads(pickle.dumps(runs.best)), runs.best)
    assert pickle.loads(pickle.dumps(gd.DivergedError("no", runs[0]))).result.steps == 35


def bell(height, x, y, width=1.0):
    return jnp.mean((height * jnp.exp(-((x / width) ** 2)) - y) ** 2)


BELL = np.linspace(-3, 3, 30), 2 * np.exp(-((np.linspace(-3, 3, 30) / 2) ** 2))


def sweep_bell(grid, **options):
    options = {"validation_data": BELL, "learning_rate": 0.5, "steps": 200} | options
    return gd.sweep(bell, 0, BELL, grid=grid, **options)


@pytest.mark.parametrize(
    "grid", [{"width": [1.0, 2.0, 3.0]}, {"width": [1, 2, 3]}, [{}, {"width": 2.0}, {"width": 3.0}]]
)
def test_a_scorer_with_no_default_gets_each_runs_keyword(grid):
    def score(height, *data, width):
        return bell(height, *data, width)

    runs = sweep_bell(grid, validation_loss=score, metrics={"again": score})
    assert runs.best is runs[1]
    for run in runs:
        assert [run.validation_loss, run.history["again"][-1]] == pytest.approx(
            [run.loss] * 2, abs=1e-6
        )


def test_a_scorers_default_is_refused_unless_a_partial_fixed_it():
    grid = {"width": [1.0, 2.0]}
    for options in ({"validation_loss": bell}, {"metrics": {"m": jax.jit(bell)}}):
        with pytest.raises(
            ValueError, match=r"width=width\).*functools.partial\(bell, width=1.0\)"
        ):
            sweep_bell(grid, **options)
    with pytest.raises(ValueError, match="Say which is meant"):
        sweep_bell(
            grid, validation_loss=lambda *arguments, **keywords: bell(*arguments, **keywords)
        )
    for run in sweep_bell(grid, validation_loss=jax.jit(functools.partial(bell, width=3.0))):
        assert run.validation_loss == pytest.approx(float(bell(run.params, *BELL, 3.0)), rel=1e-4)


def summed(params, X, y):
    return 2 * len(y) * linear_loss(params, X, y)


@pytest.mark.parametrize("held_out", [None, HELD_OUT])
def test_runs_are_scored_alike_whatever_their_batch_size(held_out):
    options = {"loss": summed, "epochs": 50, "validation_data": held_out}
    grid = [{"batch_size": 2, "learning_rate": rate} for rate in np.linspace(5e-4, 6e-4, 30)]
    grid.append({"batch_size": 100, "learning_rate": 2e-3})
    for prune in (False, True):
        runs = sweep(grid, batch_size=None, prune=prune, **options)
        assert runs.best is runs[-1]
        for run in runs[::10]:
            assert run.loss == pytest.approx(float(summed(run.params, *DATA)), rel=1e-4)
    again = fit(**runs[0].settings, **options, resume=runs[0])
    assert_close(again.params, fit(**runs[0].settings, **options).params)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"shuffle": False},
        {"batch_size": 50, "loss": lambda p, X, y, key: linear_loss(p, X, y)},
    ],
)
def test_seeds_that_change_nothing_are_refused(options):
    with pytest.raises(ValueError, match=r"identical.*grid of starts"):
        sweep({"seed": range(3), "learning_rate": [0.1, 0.2]}, **options)
    labelled = [
        {"seed": seed, "params": {"w": np.full(3, 1.0 * seed), "b": 0}} for seed in range(3)
    ]
    assert len(set(sweep(labelled, learning_rate=0.1, **options).loss)) == 3
