"""`resume` and `checkpoint`."""

import functools
import os
import pickle
import shutil
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    DATA,
    HELD_OUT,
    ROOT,
    assert_same_run,
    fit,
    linear_loss,
    output_of,
    python,
    regression,
    sweep,
)

import gdjax as gd
from gdjax import _devices
from gdjax._host.checkpoint import schema
from gdjax._host.tiles import Tiling
from gdjax._tuning import search


def noisy_loss(params, X, y, key=None):
    return linear_loss(params, X, y if key is None else y + jax.random.normal(key, y.shape))


EVERYTHING = {
    "loss": noisy_loss,
    "optimizer": optax.adam,
    "learning_rate": optax.cosine_decay_schedule(0.2, 200),
    "validation_data": HELD_OUT,
    "patience": 4,
    "trajectory": True,
    "seed": 3,
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.optimised
@pytest.mark.parametrize("batch_size", [8, None])
@pytest.mark.parametrize("stop", [0, 1, 6, 7, 24, 299])
def test_resuming_at_any_step_is_exact(stop, batch_size):
    run = functools.partial(fit, batch_size=batch_size, **EVERYTHING)
    partial = pickle.loads(pickle.dumps(run(steps=stop)))
    assert_same_run(run(steps=300, resume=partial), run(steps=300))


def test_resuming_after_a_callback_auto_or_a_sweep():
    assert_same_run(fit(resume=fit(callback=lambda result: True)), fit())
    chosen = fit(learning_rate="auto")
    assert_same_run(
        fit(learning_rate="auto", epochs=9, resume=chosen), fit(**chosen.settings, epochs=9)
    )
    best = sweep({"learning_rate": [0.01, 0.05]}).best
    assert_same_run(fit(epochs=9, resume=best), fit(epochs=9), 1e-4)


def test_a_checkpoint_asks_the_callback_again(tmp_path):
    for _ in range(2):
        assert fit(callback=lambda result: result.epochs == 2, checkpoint=tmp_path).epochs == 2
    assert_same_run(fit(checkpoint=tmp_path), fit())


OTHER_PROBLEMS = [
    {"data": regression(seed=9)},
    {"data": regression(51)},
    {"loss": lambda *arguments: 2 * linear_loss(*arguments)},
    {"learning_rate": 0.06},
    {"optimizer": optax.adam},
    {"batch_size": 9},
    {"seed": 1},
]


@pytest.mark.parametrize("change", OTHER_PROBLEMS)
def test_another_problem_is_refused_and_nothing_is_lost(change, tmp_path):
    earlier = fit(checkpoint=tmp_path)
    saved = contents(tmp_path)
    for source in ({"resume": earlier}, {"checkpoint": tmp_path}):
        with pytest.raises(ValueError, match="another problem"):
            fit(epochs=9, **source, **change)
    assert contents(tmp_path) == saved


@pytest.mark.parametrize(
    "change",
    [
        {"params": {"w": np.ones(3), "b": 0}},
        {"data": (DATA[0][::-1], DATA[1][::-1])},
        {"optimizer": functools.partial(optax.adam, b2=0.99)},
    ],
)
def test_a_checkpoint_also_notices_what_scores_the_same(change, tmp_path):
    fit(checkpoint=tmp_path, optimizer=optax.adam)
    with pytest.raises(ValueError, match="another problem"):
        fit(**{"checkpoint": tmp_path, "optimizer": optax.adam} | change)


def test_the_budget_is_the_new_total():
    with pytest.raises(ValueError, match="new total"):
        fit(epochs=2, resume=fit())


@pytest.mark.parametrize("step", [0, 35, 105])
def test_an_interrupted_pruned_sweep_finishes_exactly(step, tmp_path, monkeypatch):
    grid = {"learning_rate": np.logspace(-4, 1, 16), "optimizer": [optax.sgd, optax.adam]}
    call = functools.partial(sweep, grid, epochs=50, prune=True)
    expected, advance = call(), Tiling.advance

    def interrupting(tiling, run, start, stop):
        if stop > step:
            raise KeyboardInterrupt
        return advance(tiling, run, start, stop)

    monkeypatch.setattr(Tiling, "advance", interrupting)
    with pytest.raises(gd.Interrupted):
        call(checkpoint=tmp_path)
    monkeypatch.undo()
    for run, same in zip(call(checkpoint=tmp_path), expected, strict=True):
        assert_same_run(run, same)


@pytest.mark.slow
def test_kill_at_any_moment(tmp_path):
    # Saving after every short chunk, the process is nearly always killed during a save.
    code = """
import sys, optax, support
from gdjax._host import job
from gdjax._host.checkpoint import checkpoint
checkpoint.SAVE_SECONDS, checkpoint._WORK_PER_SAVE, job.CHUNK_SECONDS = 0, 0, 1e-3
support.fit(optimizer=optax.adam, epochs=300_000, checkpoint=sys.argv[1])
"""
    for saves, delay in ((3, 0.004), (8, 0.017), (12, 0.029)):
        with python(code, tmp_path) as process:
            while process.poll() is None and not any(
                (tmp_path / f"save-{n}").exists() for n in range(saves, 99)
            ):
                time.sleep(0.002)
            time.sleep(delay)
            process.kill()
        assert process.returncode < 0
    call = functools.partial(fit, optimizer=optax.adam, epochs=300_000)
    assert_same_run(call(checkpoint=tmp_path), call())
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_damage_is_reported_and_left_alone(damage, tmp_path):
    fit(checkpoint=tmp_path)
    for path, data in contents(tmp_path).items():
        if path.parent.name == "d":
            path.write_bytes(damage(data))
    saved = contents(tmp_path)
    with pytest.raises(ValueError, match="damaged"):
        fit(epochs=9, checkpoint=tmp_path)
    assert contents(tmp_path) == saved


def test_a_full_disk_keeps_the_last_save(tmp_path):
    code = """
import resource, signal, sys, support
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
try:
    support.fit(epochs=9, checkpoint=sys.argv[1])
except OSError as error:
    print(error, error.result.steps)
"""
    fit(checkpoint=tmp_path)
    saved = contents(tmp_path)
    output = output_of(python(code, tmp_path))
    assert "disk full" in output
    assert output.split()[-1] == "63"
    assert contents(tmp_path) == saved


def stored_call(**options):
    return fit(**EVERYTHING | {"loss": linear_loss} | options)


def test_the_stored_format_1_still_opens(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/saves/format-1-first", tmp_path, dirs_exist_ok=True)
    advance, starts = Tiling.advance, []

    def watching(tiling, run, start, stop):
        starts.append(start)
        return advance(tiling, run, start, stop)

    monkeypatch.setattr(Tiling, "advance", watching)
    stored = stored_call(steps=17, checkpoint=tmp_path)
    assert not starts
    assert linear_loss(stored.params, *HELD_OUT) == pytest.approx(stored.validation_loss, rel=1e-5)
    longer = stored_call(steps=40, checkpoint=tmp_path)
    assert starts[0] == 17
    assert (longer.trajectory["w"][:18] == stored.trajectory["w"]).all()
    assert longer.validation_loss < stored.validation_loss


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    fit(checkpoint=tmp_path)
    monkeypatch.setattr(schema, "FORMAT", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        fit(checkpoint=tmp_path)


def test_resuming_after_ctrl_c_in_the_search(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Tiling, "advance", interrupt)
        with pytest.raises(gd.Interrupted) as caught:
            fit(learning_rate="auto")
    partial = caught.value.result
    assert partial.settings == {"learning_rate": "auto"}
    assert_same_run(fit(learning_rate="auto", resume=partial), fit(learning_rate="auto"))


def test_an_auto_checkpoint_goes_on_at_its_rate(tmp_path, monkeypatch):
    rate = fit(learning_rate="auto", checkpoint=tmp_path / "run").settings["learning_rate"]
    seeds = functools.partial(
        sweep, {"seed": range(4)}, learning_rate="auto", checkpoint=tmp_path / "sweep"
    )
    rates = seeds().table()["learning_rate"]
    monkeypatch.delattr(search, "_Trials")
    monkeypatch.setattr(_devices, "cores", lambda: 1)
    longer = fit(learning_rate="auto", epochs=90, checkpoint=tmp_path / "run")
    assert_same_run(longer, fit(learning_rate=rate, epochs=90))
    assert (seeds(epochs=9).table()["learning_rate"] == rates).all()
    fit(checkpoint=tmp_path / "given")
    with pytest.raises(ValueError, match="was given"):
        fit(learning_rate="auto", checkpoint=tmp_path / "given")


def test_a_checkpoint_moves_to_a_device_with_another_precision(tmp_path):
    options = {"loss": lambda p, X, y: jax.jit(linear_loss)(p, X, y), "checkpoint": tmp_path}
    fit(**options)
    with jax.default_matmul_precision("highest"):
        assert_same_run(fit(epochs=9, **options), fit(epochs=9), 1e-5)
        with pytest.raises(ValueError, match="loss, optimizer"):
            fit(epochs=9, project=None, optimizer=lambda r: optax.sgd(2 * r), **options)


@pytest.mark.parametrize("name", ["layers=[64,64]", "[a]/run", "a*b?", "a\\b", "50%25 #1|é"])
def test_any_folder_name_works(name, tmp_path):
    fit(checkpoint=tmp_path / name)
    with pytest.raises(ValueError, match="has done 35 steps"):
        fit(epochs=1, checkpoint=tmp_path / name)
    assert_same_run(fit(epochs=9, checkpoint=tmp_path / name), fit(epochs=9))


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket", Path("gs://bucket/run")])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="local or mounted"):
        fit(checkpoint=url)
    assert not list(tmp_path.iterdir())


def test_the_users_own_files_are_left_alone(tmp_path):
    import orbax.checkpoint as orbax

    for name in ("save-0/notes.txt", "save-9/notes.txt", "save-3", "save-4.orbax-checkpoint-tmp/x"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    orbax.PyTreeCheckpointer().save(tmp_path / "save-12", {"w": np.ones(3)})
    own = contents(tmp_path)
    fit(checkpoint=tmp_path)
    assert_same_run(fit(epochs=9, checkpoint=tmp_path), fit(epochs=9))
    assert own.items() <= contents(tmp_path).items()
    assert len(list(tmp_path.iterdir())) == 6


def test_a_save_is_on_disk_before_the_last_one_goes(tmp_path, monkeypatch):
    fit(checkpoint=tmp_path)
    (older,), synced, sync = tmp_path.iterdir(), set(), os.fsync

    def watching(descriptor):
        node = os.fstat(descriptor).st_ino
        if older.exists() and (
            node != tmp_path.stat().st_ino or len(list(tmp_path.glob("save-*"))) == 2
        ):
            synced.add(node)
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", watching)
    fit(epochs=9, checkpoint=tmp_path)
    assert not older.exists()
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= synced


def test_a_second_process_is_refused_and_disturbs_nothing(tmp_path):
    code = """
import sys, support
try:
    support.fit(checkpoint=sys.argv[1])
except ValueError as error:
    print(error)
"""

    def intrude(result):
        if result.epochs == 2:
            assert "in use" in output_of(python(code, tmp_path))
            with pytest.raises(ValueError, match="in use"):
                fit(checkpoint=tmp_path)

    assert_same_run(fit(checkpoint=tmp_path, callback=intrude), fit())
    assert_same_run(fit(epochs=9, checkpoint=tmp_path), fit(epochs=9))


STORED = {
    "bfloat16": {"params": {"w": jnp.zeros(3, jnp.bfloat16), "b": 0.0}, "optimizer": optax.adam},
    "[brackets]": {
        "optimizer": lambda rate: optax.apply_if_finite(optax.adam(rate), 3),
        "learning_rate": "auto",
    },
}


@pytest.mark.parametrize("name", STORED)
def test_other_stored_saves_of_format_1_open(name, tmp_path):
    shutil.unpack_archive(ROOT / "tests/saves/format-1-odd.zip", tmp_path)
    call = functools.partial(fit, checkpoint=tmp_path / name, **STORED[name])
    with pytest.raises(ValueError, match="has done 17 steps"):
        call(steps=16)
    stored, longer = call(steps=17), call(steps=70)
    assert (longer.history["loss"][:3] == stored.history["loss"][:3]).all()
    assert longer.loss < stored.loss < stored.history["loss"][0]
    assert longer.params["w"].dtype == (jnp.bfloat16 if name == "bfloat16" else np.float32)
