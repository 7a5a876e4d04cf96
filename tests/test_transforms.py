"""`minimize` inside `jit`, `vmap` and `scan` gives what it gives outside."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    DATA,
    HELD_OUT,
    START,
    assert_close,
    assert_same_run,
    fit,
    linear_loss,
    network_loss,
    parabola,
    regression,
)

import gdjax as gd

LAYERS = gd.models.init_mlp(jax.random.key(0), [3, 8, 1])


def noisy_loss(layers, X, y, key=None):
    return network_loss(layers, X, y if key is None else y + jax.random.normal(key, y.shape))


CALLS = {
    "batch descent": {"batch_size": None, "steps": 30, "trajectory": True},
    "everything": {
        "loss": noisy_loss,
        "optimizer": optax.adam,
        "steps": 150,
        "validation_data": HELD_OUT,
        "patience": 2,
        "metrics": {"size": lambda layers, X, y: optax.tree.norm(layers)},
        "project": lambda layers: jax.tree.map(lambda x: jnp.clip(x, -1, 1), layers),
        "trajectory": True,
    },
    "a partial epoch": {"steps": 10, "validation_data": HELD_OUT, "patience": 9},
    "gtol": {"batch_size": None, "steps": 500, "gtol": 0.3},
    "schedule-free": {"optimizer": optax.contrib.schedule_free_sgd, "epochs": 2},
    "no steps": {"steps": 0, "trajectory": True},
}


def train(rate, data=DATA, **options):
    return fit(data, **{"loss": network_loss, "params": LAYERS, "learning_rate": rate} | options)


def run_of(results, number):
    return jax.tree.map(lambda leaf: leaf[number], results)


@pytest.mark.parametrize(
    "name",
    [x if x == "everything" else pytest.param(x, marks=pytest.mark.exhaustive) for x in CALLS],
)
@pytest.mark.slow
def test_vmap_gives_each_plain_run(name):
    options = CALLS[name]
    rates = np.float32([0.01, 0.05, 0.1])
    results = jax.vmap(functools.partial(train, **options))(rates)
    for number, rate in enumerate(rates):
        expected = train(rate, **options)
        assert_same_run(run_of(results, number), expected, 1e-3, 1e-5)
        assert results.status[number] == expected.status


@pytest.mark.parametrize("name", ["everything", "gtol"])
@pytest.mark.slow
def test_jit_gives_the_plain_run(name):
    expected = train(0.05, **CALLS[name])
    assert expected.steps < CALLS[name]["steps"]
    jitted = jax.jit(lambda rate, data: train(rate, data, **CALLS[name]))
    run = pickle.loads(pickle.dumps(jitted(0.05, DATA)))
    assert_same_run(run, expected, 1e-3, 1e-5)
    assert (run.message, run.settings) == (expected.message, {"learning_rate": 0.05})
    assert (type(run.loss), type(run.steps), type(run.status)) == (float, int, gd.Status)
    assert str(run).startswith(expected.message)


def test_runs_under_vmap_have_their_own_data_start_seed_and_end():
    sets = [regression(seed=seed) for seed in range(4)]
    X, y = (np.stack(arrays).reshape(2, 2, *arrays[0].shape) for arrays in zip(*sets, strict=True))
    seeds = np.arange(4).reshape(2, 2)

    def one(X, y, seed):
        return fit((X, y), params=START | {"b": 2.0 * seed}, seed=seed, gtol=0.1, epochs=30)

    results = jax.jit(jax.vmap(jax.vmap(one)))(X, y, seeds)
    assert len(np.unique(results.steps)) > 1
    assert results.history["loss"].shape == (2, 2, 31)
    assert "4 converged" in str(results)
    for index, seed in np.ndenumerate(seeds):
        expected = one(*sets[seed], seed)
        assert_same_run(run_of(results, index), expected, 1e-3, 1e-5)
        assert results.message[index] == expected.message
        assert np.isnan(results.history["loss"][index][expected.epochs + 1 :]).all()


def test_scan_goes_on_from_each_result():
    def stage(x, rate):
        run = gd.minimize(parabola, x, learning_rate=rate, steps=3)
        return run.params, (run, run.status == "completed", run.status != gd.Status.completed)

    rates = np.float32([0.1, 0.2, 0.3])
    x, (runs, is_completed, is_not) = jax.lax.scan(stage, 3.0, rates)
    assert_close(runs.params, 1 + 2 * np.cumprod((1 - 2 * rates) ** 3))
    assert x == runs.params[-1]
    assert is_completed.all() & ~is_not.any()


@pytest.mark.parametrize("throw", [True, False])
@pytest.mark.parametrize("batch_size", [8, None])
def test_divergence_is_judged_as_outside(batch_size, throw):
    rates = np.float32([0.1, 1.2, 1.7, 2.0, 50, 1e30])
    options = {"batch_size": batch_size, "steps": 40}
    results = jax.vmap(lambda rate: fit(learning_rate=rate, throw=throw, **options))(rates)
    assert {"grew" in text for text in results.message[results.status == "diverged"]} == {0, 1}
    for number, rate in enumerate(rates):
        run, expected = run_of(results, number), fit(learning_rate=rate, throw=False, **options)
        assert (run.status, run.steps) == (expected.status, expected.steps)
        if throw and run.status == "diverged":
            assert np.isnan([run.loss, run.params["b"], *run.params["w"]]).all()
        else:
            assert_same_run(run, expected, 1e-2)


def test_slow_growth_is_proven_by_a_copy_inside_jit():
    call = jax.jit(lambda rate: gd.minimize(jnp.square, 1, learning_rate=rate, steps=100))
    assert [call(rate).status for rate in (0.999, 1.001)] == ["completed", "diverged"]


@pytest.mark.slow
def test_an_equinox_module_keeps_its_functions():
    def loss(model, X, y):
        return jnp.mean((jax.vmap(model)(X) - y) ** 2)

    def one(key):
        return fit(loss=loss, params=eqx.nn.MLP(3, "scalar", 8, 1, key=key), optimizer=optax.adam)

    keys = jax.random.split(jax.random.key(0), 2)
    run, expected = run_of(jax.jit(jax.vmap(one))(keys), 1), one(keys[1])
    assert run.params.activation is expected.params.activation
    assert loss(run.params, *DATA) == pytest.approx(expected.loss, rel=1e-3)


def test_typed_integers_and_narrow_floats_train_as_outside():
    def call(start):
        return fit(loss=lambda p, X, y: p["count"][0] * linear_loss(p, X, y), params=start)

    start = {"w": jnp.zeros(3, jnp.bfloat16), "b": 0, "count": np.array([1])}
    run, expected = jax.jit(call)(start), call(start)
    assert run.params["w"].dtype == jnp.bfloat16
    assert_close(run.params["b"], expected.params["b"], 1e-2)
    assert run.params["count"] == 1


def label_loss(w, X, labels):
    return -jnp.mean(jax.nn.log_softmax(X @ w) * jax.nn.one_hot(labels, 2))


@pytest.mark.slow
def test_bad_input_raises_if_it_is_known_and_else_gives_nan():
    def classify(labels):
        return fit((DATA[0], labels), label_loss, np.zeros((3, 2)), throw=False)

    def scheduled(end):
        return fit(learning_rate=lambda step: 0.1 * (1 - step / end), throw=False)

    labels = np.arange(50) % 2
    for call, good, bad, cause in (
        (classify, labels, labels + 1, "must be from 0 to 1"),
        (scheduled, 40.0, 30.0, "the schedule gives -"),
        (lambda rate: fit(learning_rate=rate, throw=False), 0.1, -0.01, ">= 0"),
        (
            lambda gtol: gd.minimize(parabola, 3, learning_rate=0.1, steps=5, gtol=gtol),
            1,
            -1,
            "gtol",
        ),
    ):
        with pytest.raises(ValueError, match=cause):
            jax.jit(functools.partial(call, bad))()
        jitted = jax.jit(call)
        assert_same_run(jitted(good), call(good), 1e-3)
        assert jitted(bad).status == "diverged"
        assert "Did not start" in jitted(bad).message
        assert np.isnan(jitted(bad).loss)


def test_an_optimizer_that_goes_uphill_is_named():
    def masked(rate):
        return optax.masked(optax.sgd(rate), {"w": True, "b": False})

    run = jax.jit(lambda rate: fit(optimizer=masked, learning_rate=rate, steps=1))(0.1)
    assert "moves params['b'] uphill" in run.message


def test_what_needs_the_host_is_refused_by_name(tmp_path):
    np.save(tmp_path / "X.npy", DATA[0])
    for name, options in {
        "callback": {"callback": print},
        "checkpoint": {"checkpoint": tmp_path / "saves"},
        "resume": {"resume": fit()},
        "devices": {"devices": jax.devices()},
        "progress": {"progress": True},
        "auto": {"learning_rate": "auto"},
        "file as data": {"data": (np.load(tmp_path / "X.npy", mmap_mode="r"), DATA[1])},
        "iterable as data": {"data": iter([DATA])},
    }.items():
        with pytest.raises(TypeError, match=f"{name}.* needs the host"):
            jax.jit(functools.partial(fit, **options))()
    assert not (tmp_path / "saves").exists()
    with pytest.raises(TypeError, match="steps cannot be a traced value"):
        jax.jit(lambda steps: fit(steps=steps))(3)
    with pytest.raises(TypeError, match="seed must be one integer"):
        jax.jit(lambda key: fit(seed=key))(jax.random.key(0))
    with pytest.raises(ValueError, match="lacks what a run goes on from"):
        fit(resume=jax.jit(lambda run: run)(fit(epochs=1)))


def test_plain_results_are_pytrees_too():
    runs = [fit(learning_rate=rate) for rate in (0.01, 0.1)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *runs)
    assert list(stacked.loss) == [run.loss for run in runs]
    assert list(stacked.settings["learning_rate"]) == [0.01, 0.1]
    assert jax.jit(lambda run: linear_loss(run.params, *DATA))(runs[0]) == pytest.approx(
        runs[0].loss
    )


@pytest.mark.slow
def test_a_transformation_without_jit_compiles_once(compilations):
    def final_loss(rate):
        return fit(learning_rate=rate, epochs=2).loss

    for call in (jax.vmap(final_loss), jax.vmap(jax.grad(final_loss))):
        call(np.float32([0.01, 0.02]))
        with compilations() as seen:
            call(np.float32([0.03, 0.04]))
        assert not seen


def test_no_tracer_leaks():
    with jax.checking_leaks():
        run = jax.jit(lambda scale: gd.minimize(lambda x: scale * x, 0, learning_rate=1, steps=2))
        assert [run(scale).params for scale in (1.0, 2.0)] == [-2, -4]
