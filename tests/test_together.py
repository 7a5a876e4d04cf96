"""Each kind of model and data, with each way of running it: as by hand, or refused by name."""

import functools

import by_hand
import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from by_hand import DATA, HELD_OUT, START, STATE, Loader, assert_as_by_hand, waves
from support import output_of, python

import gdjax as gd

STEPS, RATE = 20, 0.05
# Half of the entries are zero, and a single row is full.
GAPPY = np.where((np.abs(DATA[0]) > 0.7) | (np.arange(44) == 5)[:, None], DATA[0], 0), DATA[1]
MOMENTS = jax.tree.map(lambda x: x + 1, optax.adam(RATE).init(START))

COMMON = {
    "loss": by_hand.plain_loss,
    "params": START,
    "data": DATA,
    "batch_size": 8,
    "steps": STEPS,
    "validation_data": HELD_OUT,
    "patience": 99,  # so that one program serves the runs with and without it
}
FEATURES = {
    "state, training, step and logs": {"loss": by_hand.full_loss, "state": STATE},
    "iterable": {"data": Loader(), "batch_size": None},
    "sparse": {"data": GAPPY},
    "mask": {"loss": by_hand.masked_loss, "batch_size": None},
    "optimizer_state": {"optimizer": optax.adam, "optimizer_state": MOMENTS},
    "record_every and min_delta": {"record_every": 3, "min_delta": 0.01},
}
REFUSED = {
    ("iterable", "auto"): "learning_rate='auto' cannot be used with an iterable",
    ("iterable", "tracing"): "An iterable as data needs the host",
}
SHORTER = waves(30, seed=2), waves(9, seed=3)


def expect(feature, **changes):
    return by_hand.train(**COMMON | FEATURES[feature] | {"learning_rate": RATE} | changes)


def arguments(feature, **changes):
    options = COMMON | FEATURES[feature] | changes
    if feature == "sparse":
        for name in ("data", "validation_data"):
            options[name] = scipy.sparse.csr_array(options[name][0]), options[name][1]
    return options


def fit(feature, **changes):
    return gd.minimize(**arguments(feature, **{"learning_rate": RATE} | changes))


def swept(feature, rates=(RATE, 0.01, 0.1), **changes):
    """The runs, and what each should be. With a mask, the data sets differ in length."""
    grid = [{"learning_rate": rate} for rate in rates]
    if feature == "mask" and not changes.get("prune"):
        grid[1] |= {"data": SHORTER[0], "validation_data": SHORTER[1]}
    return gd.sweep(**arguments(feature, grid=grid, **changes)), grid


def sweeps(feature, folder):
    for run, settings in zip(*swept(feature), strict=True):
        assert_as_by_hand(run, expect(feature, **settings))


def pruning(feature, folder):
    runs, grid = swept(feature, [1e-5, 1e-4, RATE], prune=True)
    assert list(runs.status) == ["pruned", "completed", "completed"]
    for run, settings in zip(runs, grid, strict=True):
        assert_as_by_hand(run, expect(feature, steps=run.steps, **settings), run.status)


def auto(feature, folder):
    run = fit(feature, learning_rate="auto")
    assert_as_by_hand(run, expect(feature, learning_rate=run.settings["learning_rate"]))
    assert run.validation_loss < 0.95 * run.history["validation_loss"][0]


def patience(feature, folder):
    options = {"patience": 2, "steps": 600, "learning_rate": 0.3}
    expected = expect(feature, **options)
    assert expected.status == "early_stopped"
    assert_as_by_hand(fit(feature, **options), expected)


def resuming(feature, folder):
    assert_as_by_hand(fit(feature, resume=fit(feature, steps=8)), expect(feature))
    runs, grid = swept(feature, steps=8)
    assert_as_by_hand(fit(feature, resume=runs[1], **grid[1]), expect(feature, **grid[1]))


def checkpoints(feature, folder):
    swept(feature, steps=8, checkpoint=folder)
    runs, grid = swept(feature, checkpoint=folder)
    loaded = gd.load(folder, START, FEATURES[feature].get("state"))
    for run, again, settings in zip(runs, loaded, grid, strict=True):
        assert_as_by_hand(run, expected := expect(feature, **settings))
        assert_as_by_hand(again, expected)
        assert again.settings["learning_rate"] == settings["learning_rate"]


def tracing(feature, folder):
    def loss_at(rate):
        run = fit(feature, learning_rate=rate)
        return run.history["loss"][-1], run

    (_, run), (slope, _) = jax.jit(lambda rate: jax.jvp(loss_at, (rate,), (1.0,)))(RATE)
    assert_as_by_hand(run, expect(feature))
    low, high = (expect(feature, learning_rate=RATE + x).history["loss"][-1] for x in (-5e-4, 5e-4))
    assert slope == pytest.approx((high - low) / 1e-3, rel=0.02, abs=0.005)


def on_all_devices(feature):
    assert_as_by_hand(fit(feature, devices=jax.devices()), expect(feature))
    for run, settings in zip(*swept(feature, devices=jax.devices()), strict=True):
        assert_as_by_hand(run, expect(feature, **settings))


def devices(feature, folder):
    assert feature in passed_on_two_devices()


@functools.cache
def passed_on_two_devices():
    code = "from test_together import *\nfor x in FEATURES: on_all_devices(x); print(x)"
    return output_of(python(code, JAX_NUM_CPU_DEVICES="2")).splitlines()


WAYS = sweeps, pruning, patience, resuming, checkpoints, auto, tracing, devices


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)
def test_together(way, feature, tmp_path):
    if message := REFUSED.get((feature, way.__name__)):
        with pytest.raises((TypeError, ValueError), match=message):
            way(feature, tmp_path)
    else:
        way(feature, tmp_path)
