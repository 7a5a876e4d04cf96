"""No result depends on how the host cuts up the work, and Ctrl-C loses none of it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    HELD_OUT,
    assert_same_run,
    fit,
    output_of,
    own_threads,
    python,
    regression,
    sweep,
)

import gdjax as gd
from gdjax import _devices
from gdjax._host import job, sizing
from gdjax._host.tiles import Tiling

RATES = {"learning_rate": [1e-3, 0.01, 0.1, 0.5, 2.5, 5, 1e5]}
OPTIONS = {"steps": 200, "validation_data": HELD_OUT, "patience": 20, "trajectory": True}


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("batch_size", [8, None])
def test_chunk_length_changes_nothing(steps, batch_size, monkeypatch):
    expected, end = sweep(RATES, batch_size=batch_size, **OPTIONS), Tiling.chunk_end
    monkeypatch.setattr(Tiling, "chunk_end", lambda self, step: min(step + steps, end(self, step)))
    for run, same in zip(sweep(RATES, batch_size=batch_size, **OPTIONS), expected, strict=True):
        assert_same_run(run, same)


@pytest.mark.parametrize(("cores", "elements"), [(1, 2**20), (5, 2**20), (2, 1)])
@pytest.mark.slow
def test_threads_and_tiles_change_only_rounding(cores, elements, monkeypatch, x64):
    expected = sweep(RATES, **OPTIONS)
    monkeypatch.setattr(_devices, "cores", lambda: cores)
    monkeypatch.setattr(sizing, "_TILE_ELEMENTS", elements)
    for run, same in zip(sweep(RATES, **OPTIONS), expected, strict=True):
        assert_same_run(run, same, 1e-8, 1e-12)


def test_block_size_changes_only_rounding(monkeypatch):
    data = regression(3000, 30)
    options = {"params": gd.models.init_linear(30), "batch_size": 7, "steps": 1000}
    expected = fit(data, **options)
    monkeypatch.setattr(sizing, "_LARGE_DATA_ELEMENTS", 0)
    assert_same_run(fit(data, **options), expected, 1e-4, 1e-6)


def test_a_sweep_over_one_large_batch_matches_its_lone_runs():
    data = regression(2000, 200)
    options = {"params": gd.models.init_linear(200), "batch_size": None}
    for run in sweep({"learning_rate": [0.01, 0.1, 0.3]}, data, **options):
        assert_same_run(run, fit(data, **run.settings, **options), 1e-4, 1e-5)


def test_the_bar_shows_progress_and_changes_nothing(capsys):
    quiet = fit()
    assert capsys.readouterr().err == ""
    assert_same_run(fit(progress=True), quiet)
    assert f"loss {quiet.history['loss'][-1]:.4g}" in capsys.readouterr().err
    sweep({"learning_rate": [0.1, 1e5]}, progress=True)
    assert "1/2 alive, best" in capsys.readouterr().err


def test_calls_from_several_threads():
    def call(seed):
        return fit(regression(seed=seed), seed=seed, learning_rate=0.01 * seed, epochs=40)

    with ThreadPoolExecutor(6) as pool:
        for seed, run in enumerate(pool.map(call, range(12))):
            assert_same_run(run, call(seed))


@pytest.fixture
def ctrl_c(monkeypatch):
    """Sends a real SIGINT during the third chunk."""
    advance, calls = Tiling.advance, []

    def interrupting(*arguments):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return advance(*arguments)

    monkeypatch.setattr(Tiling, "advance", interrupting)
    monkeypatch.setattr(job, "CHUNK_SECONDS", 1e-4)
    threads = own_threads()
    yield
    assert own_threads() == threads


def test_ctrl_c_keeps_a_run_that_resumes(ctrl_c):
    with pytest.raises(gd.Interrupted) as caught:
        fit(epochs=20_000)
    partial = caught.value.result
    assert partial.status == "interrupted"
    assert 0 < partial.steps < 140_000
    total = partial.steps + 10
    assert_same_run(fit(steps=total, resume=partial), fit(steps=total))


def test_ctrl_c_keeps_a_threaded_sweep(ctrl_c):
    with pytest.raises(KeyboardInterrupt) as caught:
        sweep({"learning_rate": np.logspace(-3, -1, 7)}, epochs=1_000_000)
    runs = caught.value.result
    assert set(runs.status) == {"interrupted"}
    solo = fit(**runs[3].settings, steps=runs[3].steps)
    assert runs[3].loss == pytest.approx(solo.loss, rel=1e-3)


def test_importing_is_light_and_changes_no_setting():
    code = """
import sys, os, jax, optax
before = dict(jax.config.values), dict(os.environ)
import gdjax
print(before == (dict(jax.config.values), dict(os.environ)))
print({"matplotlib", "pandas", "sklearn", "tqdm", "orbax", "scipy.sparse"} & sys.modules.keys())
"""
    assert output_of(python(code)).split() == ["True", "set()"]
