"""Iterables of batches: generators, loaders, their errors, and their threads."""

import collections
import contextlib
import itertools
import os
import pickle
import signal
import sqlite3
import time

import by_hand
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from by_hand import DATA, HELD_OUT, START, Loader, assert_as_by_hand, cut, plain_loss
from support import assert_close, assert_same_run, own_threads

import gdjax as gd
from gdjax._data.iterables import stacks
from gdjax._host.tiles import Tiling
from gdjax._problem import iterables

BATCHES = cut(DATA, 8)
FULL = BATCHES[:5]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    threads = own_threads()
    yield
    assert own_threads() <= threads


def fit(data, loss=plain_loss, **options):
    budget = {} if "steps" in options else {"epochs": 1}
    return gd.minimize(loss, START, data, **{"learning_rate": 0.05} | budget | options)


def expect(steps, data=None, **options):
    return by_hand.train(
        plain_loss, START, data or Loader(), learning_rate=0.05, steps=steps, **options
    )


def endless():
    return (batch for batch in itertools.cycle(FULL))


class Tensor:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, "torch.float32"

    def __array__(self, dtype=None, copy=None):
        return self.array


def reusing_its_arrays():
    X, y = np.zeros((8, 3), np.float32), np.zeros(8, np.float32)
    for batch in BATCHES:
        rows = len(batch[1])
        X[:rows], y[:rows] = batch
        yield X[:rows], y[:rows]


def from_a_database():
    """A connection refuses any thread but the one that made it."""
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        for number in range(len(BATCHES)):
            yield BATCHES[connection.execute("SELECT ?", (number,)).fetchone()[0]]


def in_changing_column_orders():
    for number, (X, y) in enumerate(BATCHES):
        yield pd.DataFrame(X, columns=list("abc"))[list("cab" if number else "abc")], pd.Series(y)


KINDS = {
    "generator": lambda: (batch for batch in BATCHES),
    "list": lambda: BATCHES,
    "deque": lambda: collections.deque(BATCHES),
    "zip": lambda: zip(*zip(*BATCHES, strict=True), strict=True),
    "PyTorch's style": lambda: ([*map(Tensor, batch)] for batch in BATCHES),
    "JAX arrays": lambda: map(jax.device_put, BATCHES),
    "float64": lambda: ((X.astype(float), list(map(float, y))) for X, y in BATCHES),
    "reused arrays": reusing_its_arrays,
    "database": from_a_database,
    "tables": in_changing_column_orders,
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_pass_equals_a_hand_written_loop(kind):
    assert_as_by_hand(fit(KINDS[kind]()), expect(6))


def test_a_grain_loader_gives_an_epoch_for_each_pass():
    def loader(data):
        rows = grain.MapDataset.source(list(zip(*data, strict=True)))
        return rows.batch(8).to_iter_dataset(grain.ReadOptions(num_threads=0))

    run = fit(loader(DATA), epochs=3, validation_data=loader(HELD_OUT))
    assert_as_by_hand(run, expect(18, validation_data=HELD_OUT))


def test_arrays_may_be_validated_on_an_iterable():
    options = {"batch_size": 8, "epochs": 2, "metrics": {"loss again": plain_loss}}
    run = fit(DATA, validation_data=iter(cut(HELD_OUT, 5)), **options)
    assert_same_run(run, fit(DATA, validation_data=HELD_OUT, **options))


def test_a_loss_of_one_argument_gets_each_batch_whole():
    run = fit(({"X": X, "y": y} for X, y in FULL), lambda p, batch: plain_loss(p, **batch))
    assert_close(run.params, expect(5).params)


def test_rows_may_change_shape_from_batch_to_batch():
    def loss(params, X, y):
        return plain_loss(params, X.mean(axis=1), y)

    longer = ((np.stack([X] * (1 + i % 3), axis=1), y) for i, (X, y) in enumerate(FULL))
    assert_close(fit(longer, loss).params, expect(5).params)


def test_no_batch_is_taken_past_the_budget():
    numbered = itertools.count()
    run = fit((FULL[number % 5] for number in numbered), steps=17)
    assert (run.status, next(numbered)) == ("completed", 17)


def test_an_iterable_that_runs_dry_stops_the_run_and_says_so():
    run = fit(iter(BATCHES), steps=50)
    assert_as_by_hand(run, expect(6), "early_stopped")
    assert "ran out of batches" in run.message
    assert_close(fit(iter(BATCHES * 2), steps=12, resume=run).params, expect(12).params)


def test_a_loader_whose_second_pass_is_empty_runs_dry():
    class Once:
        batches = iter(BATCHES)

        def __iter__(self):
            return self.batches

    assert_as_by_hand(fit(Once(), epochs=3), expect(6), "early_stopped")


def test_many_batches_go_to_one_call_and_few_are_held(monkeypatch):
    monkeypatch.setattr(stacks, "WINDOW_BATCHES", 50)
    read, advance, leads = itertools.count(1), Tiling.advance, []
    last_read = [0]

    def generate():
        for last_read[0] in read:
            yield FULL[0]

    def watching(tiling, run, start, stop):
        time.sleep(0.002)
        leads.append(last_read[0] - start)
        return advance(tiling, run, start, stop)

    monkeypatch.setattr(Tiling, "advance", watching)
    assert fit(generate(), steps=3000).steps == 3000
    assert len(leads) < 3000 / 10
    assert 50 < max(leads) <= 4 * 50


def test_a_short_last_batch_does_not_end_a_call(monkeypatch):
    advance, calls = Tiling.advance, []
    monkeypatch.setattr(Tiling, "advance", lambda *given: calls.append(0) or advance(*given))
    assert_as_by_hand(fit(Loader(), epochs=100), expect(600))
    assert len(calls) < 100


def test_a_sweep_reads_each_batch_once_for_all_its_programs():
    loader, grid = Loader(cut(DATA, 40)[0]), {"optimizer": [optax.sgd, optax.adam]}
    runs = gd.sweep(plain_loss, START, loader, grid=grid, learning_rate=0.05, epochs=7)
    assert loader.given == 35
    for run, optimizer in zip(runs, grid["optimizer"], strict=True):
        assert_as_by_hand(run, expect(35, loader, optimizer=optimizer))


def test_the_callback_and_the_history_follow_record_every():
    seen, loader = [], Loader(cut(DATA, 40)[0])
    run = fit(loader, epochs=2, record_every=3, callback=lambda r: seen.append((r.steps, r.epochs)))
    assert seen == [(3, 1), (6, 2), (9, 2), (10, 2)]
    assert_as_by_hand(run, expect(10, loader, record_every=3))


def test_the_bar_counts_steps_without_a_total(capsys):
    fit(Loader(), epochs=2, progress=True)
    assert "12.0 steps" in capsys.readouterr().err


@pytest.mark.parametrize("steps", [4, 6, 12])
def test_epochs_resume_inside_and_between_passes(steps, tmp_path):
    half = pickle.loads(pickle.dumps(fit(Loader(), steps=steps, checkpoint=tmp_path)))
    assert_as_by_hand(fit(Loader(), epochs=2, resume=half), expect(12))
    assert_as_by_hand(fit(Loader(), epochs=3, checkpoint=tmp_path), expect(18))
    assert_as_by_hand(gd.load(tmp_path, START), expect(18))
    with pytest.raises(ValueError, match="has done 18 steps, but this call asks for 6"):
        fit(Loader(), epochs=1, checkpoint=tmp_path)


def test_a_loaders_error_carries_the_work_before_it():
    def failing():
        yield from BATCHES[:4]
        raise OSError("the disk has gone")

    with pytest.raises(OSError, match="the disk has gone") as caught:
        fit(failing())
    assert_as_by_hand(caught.value.result, expect(4), "interrupted")
    assert_as_by_hand(fit(Loader(), resume=caught.value.result), expect(6))


def test_ctrl_c_keeps_a_run_that_resumes_on_a_new_generator_or_the_same():
    def interrupting():
        for number, batch in enumerate(endless()):
            if number == 3000:
                os.kill(os.getpid(), signal.SIGINT)
            yield batch

    with pytest.raises(gd.Interrupted) as caught:
        fit(generator := interrupting(), steps=10**6)
    expected, so_far = fit(endless(), steps=5000), caught.value.result
    assert_same_run(fit(endless(), steps=5000, resume=so_far), expected)
    assert_same_run(fit(generator, steps=5000, resume=so_far), expected)


def spoiled(value, number=3):
    return [
        (X, np.where(np.arange(8) == 2, value, y) if i == number else y)
        for i, (X, y) in enumerate(FULL)
    ]


@pytest.mark.parametrize("number", [1, 4])
def test_a_nan_is_named_by_its_batch_and_the_run_can_go_on(number):
    with pytest.raises(ValueError, match=rf"batch {number} of data\[1\] holds nan in row 2") as bad:
        fit(iter(spoiled(np.nan, number)))
    assert_as_by_hand(bad.value.result, expect(number), "interrupted")
    assert_as_by_hand(fit(iter(FULL), resume=bad.value.result), expect(5))


def test_a_nan_that_spoils_only_the_gradient_is_named_too():
    def loss(params, X, y):
        return jnp.mean(jnp.where(jnp.isnan(y), 0, by_hand.errors(params, X, y) ** 2))

    with pytest.raises(ValueError, match=r"batch 3 of data\[1\] holds nan"):
        gd.sweep(loss, START, iter(spoiled(np.nan)), grid={"learning_rate": [0.1, 0.2]}, epochs=1)


def test_a_run_that_diverges_goes_back_to_its_last_finite_step_and_disturbs_no_other():
    runs = gd.sweep(plain_loss, START, endless(), grid={"learning_rate": [0.05, 30]}, steps=60)
    assert list(runs.status) == ["completed", "diverged"]
    assert_close(runs[0].params, expect(60, Loader(cut(DATA, 40)[0])).params)
    assert 5 < runs[1].steps < 60
    assert np.isfinite(plain_loss(runs[1].params, *FULL[0]))


def test_a_loss_that_blows_up_but_stays_finite_has_diverged():
    assert fit(endless(), learning_rate=3, steps=12, throw=False).status == "diverged"


def test_a_last_step_out_of_the_losss_domain_has_diverged():
    options = {"learning_rate": 0.6, "steps": 2, "throw": False}
    assert gd.minimize(lambda w, X, y: jnp.log(w), 1.0, endless(), **options).status == "diverged"


def test_a_blow_up_in_the_last_steps_is_not_lost_in_the_mean():
    run = fit(
        endless(), learning_rate=lambda t: jnp.where(t < 1995, 0.01, 3), steps=2000, throw=False
    )
    assert run.status == "diverged"


def test_an_optimizer_may_skip_the_first_batch_and_the_last():
    careful, (first, *_), (*_, last) = (
        optax.apply_if_finite(optax.sgd(0.05), 9),
        spoiled(np.nan, 0),
        spoiled(np.nan, 4),
    )
    run = fit(iter([first, *FULL, last]), optimizer=careful, learning_rate=None, record_every=6)
    assert run.status == "completed"
    assert_close(run.params, expect(5).params)


def test_one_pass_is_ranked_by_its_end_and_not_by_its_mean():
    def noisy():
        yield from np.random.default_rng(0).normal(10, 1, (1000, 1, 50)).astype(np.float32)

    grid = {"learning_rate": [1e-4, 0.01, 0.2]}
    runs = gd.sweep(lambda p, x: jnp.sum((x - p) ** 2), np.zeros(50), noisy(), grid=grid, epochs=1)
    assert (runs.loss.argmin(), np.abs(runs.params - 10).sum(axis=1).argmin()) == (2, 1)
    assert runs.best is runs[1]


def test_a_refused_call_takes_no_batch_from_an_iterator_that_is_resumed():
    half = fit(generator := endless(), steps=7)
    with pytest.raises(ValueError, match="another problem"):
        fit(generator, steps=20, resume=half, learning_rate=0.1)
    assert_same_run(fit(generator, steps=20, resume=half), fit(endless(), steps=20))
    with pytest.raises(ValueError, match="20 batches have been taken from this iterator"):
        fit(generator, steps=30, resume=half)


def test_a_loader_may_be_its_own_iterator():
    class Resetting:
        def __iter__(self):
            self.batches = iter(BATCHES)
            return self

        def __next__(self):
            return next(self.batches)

    half = fit(loader := Resetting(), steps=4)
    assert_as_by_hand(fit(loader, epochs=2, resume=half), expect(12))


def test_a_bad_label_is_named_by_its_batch():
    def loss(params, X, labels):
        return jnp.mean((X @ params["hidden"] - jax.nn.one_hot(labels, 4)) ** 2)

    labels = (np.full(8, 4 if number == 30 else number % 4) for number in itertools.count())
    with pytest.raises(ValueError, match=r"batch 30 of data\[1\] holds the integer 4") as caught:
        fit(zip(itertools.repeat(FULL[0][0]), labels), loss, steps=100)
    assert caught.value.result.steps <= 30


def test_a_schedule_is_checked_as_far_as_the_epochs_go():
    assert fit(Loader(), learning_rate=lambda t: 0.02 * (1 - t / 6.5)).status == "completed"
    with pytest.raises(ValueError, match="at step 7"):
        fit(Loader(), learning_rate=lambda t: 0.02 * (1 - t / 6.5), epochs=2)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (FULL, {"batch_size": 8}, "batch_size cannot be used"),
        (FULL, {"epochs": 2}, "one-shot iterator"),
        (FULL, {"validation_data": HELD_OUT, "patience": 2}, "patience without record_every"),
        (FULL, {"gtol": 0.1}, "gtol cannot be used"),
        (FULL, {"metrics": {"m": plain_loss}}, "return them as logs"),
        (FULL, {"trajectory": True}, "Give steps instead"),
        (FULL, {"validation_data": iter([])}, "validation_data is empty"),
        (FULL, {"validation_data": itertools.cycle(FULL)}, "read once and kept, up to"),
        ([], {}, "gave no batches"),
        ([1.0, 2.0], {}, "batch 0 of data is 1.0"),
        (spoiled(np.inf, 0), {}, r"batch 0 of data\[1\] holds inf"),
        (spoiled(np.float64(1e300)), {}, r"batch 3 of data\[1\] .* does not fit in float32"),
        ([*FULL, FULL[0][:1]], {}, "batch 5 of data must be shaped like batch 0"),
        ([*FULL, (FULL[0][0], FULL[0][1][:3])], {}, "batch 5 of data must have the same number"),
        ([*FULL, (FULL[0][0], np.array(["a"] * 8))], {}, r"batch 5 of data\[1\] holds text"),
        ([(scipy.sparse.csr_array(DATA[0]), DATA[1])], {}, "Pass the whole sparse matrix"),
    ],
)
def test_what_cannot_work_is_named(data, options, message, monkeypatch):
    monkeypatch.setattr(iterables, "MAX_VALIDATION_BATCHES", 100)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(iter(data), **options)


def test_a_grid_cannot_prune_without_steps_or_hold_iterables():
    with pytest.raises(ValueError, match="prune=True with epochs"):
        gd.sweep(plain_loss, START, Loader(), grid={"learning_rate": [1, 2]}, prune=True, epochs=1)
    with pytest.raises(TypeError, match="not a part of it or of a grid"):
        gd.sweep(plain_loss, START, grid={"data": [endless(), endless()]}, steps=1)
