"""Checkpoints of every released format open whole, and go on."""

import json
import shutil

import jax
import numpy as np
import pytest
from stored_calls import CALLS, DATA, NEWER_CALLS, START, STEPS, call, contents, loss
from support import ROOT, assert_close, assert_same_run, row_orders

import gdjax as gd
from gdjax._host.checkpoint.saves import Saves
from gdjax._host.checkpoint.schema import FORMAT
from gdjax._host.tiles import Tiling


def unpacked(number, folder):
    shutil.unpack_archive(ROOT / f"tests/saves/format-{number}.zip", folder)
    return folder


@pytest.fixture(params=range(1, FORMAT + 1))
def saves(request, tmp_path):
    return unpacked(request.param, tmp_path)


def assert_holds(runs, path, unknown=lambda key, value: False):
    found = contents(runs)
    with np.load(path) as expected:
        assert found.keys() == expected.keys()
        for key, value in found.items():
            wanted = np.where(unknown(key, value), value, expected[key])
            if "loss" in key or "history" in key:  # The last scores are worked out again.
                np.testing.assert_allclose(value, wanted, rtol=1e-5, err_msg=key)
            else:
                np.testing.assert_array_equal(value, wanted, err_msg=key)


@pytest.mark.parametrize("name", CALLS)
def test_a_save_gives_back_all_that_its_call_returned(name, saves):
    assert_holds(call(name, checkpoint=saves / name), saves / f"{name}.npz")


@pytest.mark.parametrize("name", CALLS | NEWER_CALLS)
def test_load_gives_back_all_that_the_call_returned(name, tmp_path):
    saves, state = unpacked(FORMAT, tmp_path), NEWER_CALLS.get(name, {}).get("state")
    loaded = gd.load(saves / name, START, state)
    assert isinstance(loaded, list) == ("sweep" in name)
    assert_holds(loaded if "sweep" in name else [loaded], saves / f"{name}.npz")


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("name", ["shuffled sweep", "pruned sweep"])
def test_load_reads_an_older_save_but_for_its_verdict(name, number, tmp_path):
    def unknown(key, value):
        return "status" in key and value == "interrupted"

    saves = unpacked(number, tmp_path)
    assert_holds(runs := gd.load(saves / name, START), saves / f"{name}.npz", unknown)
    rates = np.unique([run.settings["learning_rate"] for run in runs])
    assert rates == pytest.approx(CALLS[name]["grid"]["learning_rate"])


@pytest.mark.parametrize("number", [1, 2])
def test_load_gives_the_best_recorded_parameters_of_an_older_save(number, tmp_path):
    run = gd.load(unpacked(number, tmp_path) / "run", START)
    best = np.nanargmin(run.history["validation_loss"])
    assert (run.steps, run.validation_loss) == (STEPS, run.history["validation_loss"][best])
    assert_close(run.params, {name: path[7 * best] for name, path in run.trajectory.items()})


def test_a_save_with_state_and_a_loader_goes_on(tmp_path):
    name = "stateful loader"
    (run,) = call(name, 60, checkpoint=unpacked(FORMAT, tmp_path) / name)
    assert_same_run(run, *call(name, 60), 1e-3, 1e-5)


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_a_save_goes_on_as_if_it_had_never_stopped(name, saves, monkeypatch):
    expected, advance, starts = call(name, 60), Tiling.advance, []

    def watching(tiling, run, start, stop):
        starts.append(start)
        return advance(tiling, run, start, stop)

    monkeypatch.setattr(Tiling, "advance", watching)
    for run, same in zip(call(name, 60, checkpoint=saves / name), expected, strict=True):
        if same.status != "diverged":  # An explosion magnifies another machine's rounding.
            assert_same_run(run, same, 1e-3, 1e-5)
    assert starts[0] == STEPS


def test_a_shuffled_save_goes_on_in_todays_order(saves):
    name = "shuffled sweep"
    stored, longer = (call(name, n, checkpoint=saves / name) for n in (STEPS, STEPS + 1))
    for before, after in zip(stored, longer, strict=True):
        epoch, batch = divmod(STEPS, 7)
        rows = row_orders(50, epoch + 1, before.settings["seed"])[epoch, 8 * batch :][:8]
        gradient = jax.grad(loss)(before.params, *(x[rows] for x in DATA))
        rate = before.settings["learning_rate"]
        assert_close(after.params, {k: before.params[k] - rate * g for k, g in gradient.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.04}, "learning rate"),
        ({"patience": 3}, "patience was 2"),
        ({"validation_data": (DATA[0][:20], DATA[1][:20])}, "data differ"),
    ],
)
def test_a_save_of_another_problem_is_refused(change, message, saves):
    with pytest.raises(ValueError, match=message):
        call("run", checkpoint=saves / "run", **change)


@pytest.mark.parametrize("name", ["run", "sweep", *NEWER_CALLS])
def test_todays_saves_have_the_newest_format(name, tmp_path):
    def layout(folder):
        saves = Saves(folder)
        arrays = saves.read(saves.latest())
        header = json.loads(arrays.pop("header").tobytes())
        jobs = [(list(job), list(job["digests"]), job["facts"]) for job in header["jobs"]]
        return header["format"], jobs, {key: (x.shape, x.dtype) for key, x in arrays.items()}

    call(name, checkpoint=tmp_path / "today")
    assert layout(tmp_path / "today") == layout(unpacked(FORMAT, tmp_path / "stored") / name)
