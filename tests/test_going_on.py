"""`record_every`, `min_delta`, `optimizer_state` and `load`."""

import by_hand
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from by_hand import DATA, HELD_OUT, START, STATE, assert_as_by_hand, plain_loss
from support import assert_close, assert_same_run, parabola

import gdjax as gd


def fit(data=DATA, params=START, loss=plain_loss, **options):
    return gd.minimize(loss, params, data, **{"learning_rate": 0.05, "steps": 20} | options)


@pytest.mark.parametrize(("batch_size", "record_every"), [(None, 7), (8, 1), (8, 14), (8, 10**12)])
def test_record_every_equals_a_hand_written_loop(batch_size, record_every):
    options = {"batch_size": batch_size, "record_every": record_every, "validation_data": HELD_OUT}
    seen = []
    run = fit(callback=lambda result: seen.append(result.steps), **options)
    expected = by_hand.train(plain_loss, START, DATA, learning_rate=0.05, steps=20, **options)
    assert_as_by_hand(run, expected)
    assert seen == list(run.history["step"][1:])


def test_gtol_stops_at_the_same_step_whatever_is_recorded():
    options = {"grid": {"learning_rate": [0.1, 0.2, 0.3]}, "gtol": 1e-3, "steps": 100}
    for run, rate in zip(
        gd.sweep(parabola, 3, record_every=8, **options), [0.1, 0.2, 0.3], strict=True
    ):
        steps = int(np.ceil(np.log(1e-3 / 4) / np.log(1 - 2 * rate)))
        assert list(run.history["step"]) == [*range(0, steps, 8), steps]
        assert run.history["loss"] == pytest.approx(
            1 + 4 * (1 - 2 * rate) ** (2 * run.history["step"])
        )


def test_divergence_is_found_between_entries():
    run, same = (
        gd.minimize(parabola, 3, learning_rate=9, steps=99, throw=False, record_every=every)
        for every in (8, None)
    )
    assert (run.status, run.steps, run.params, run.loss) == (
        "diverged",
        same.steps,
        same.params,
        same.loss,
    )


def test_the_picture_follows_the_steps():
    ax = gd.plot.history(fit(record_every=7, validation_data=HELD_OUT))
    assert [list(line.get_xdata()) for line in ax.lines] == [[0, 7, 14, 20]] * 2
    assert ax.get_xlabel() == "step"


def test_small_gains_add_up_to_reset_patience_and_the_lowest_is_returned():
    losses = jnp.array([10, 9.6, 9.2, 8.8, 8.7, 8.5, 8.6, 1, 1, 1])
    scored = {"validation_data": np.ones(1), "validation_loss": lambda x, _, step: losses[step]}
    run = gd.minimize(
        lambda x: -x, 0.0, learning_rate=1, steps=9, patience=3, min_delta=1, **scored
    )
    assert (run.status, run.steps, run.params, run.validation_loss) == ("early_stopped", 6, 5, 8.5)


def test_optimizer_state_goes_on_with_other_data_as_optax_would():
    options = {"optimizer": optax.adam, "learning_rate": optax.linear_schedule(0.1, 0.01, 40)}
    first = fit(**options)
    second = fit(HELD_OUT, first.params, optimizer_state=first.optimizer_state, **options)

    adam = optax.adam(options["learning_rate"])
    params, state, slope = START, adam.init(START), jax.jit(jax.grad(plain_loss))
    for data in [DATA] * 20 + [HELD_OUT] * 20:
        updates, state = jax.jit(adam.update)(slope(params, *data), state)
        params = optax.apply_updates(params, updates)
    assert_close((second.params, second.optimizer_state), (params, state), 1e-3, 1e-5)


def test_a_new_rate_counts_although_the_state_holds_the_old():
    optimizer = optax.inject_hyperparams(optax.sgd)
    state = fit(optimizer=optimizer, learning_rate=0.3).optimizer_state
    assert_close(fit(optimizer=optimizer, optimizer_state=state).params, fit().params)


def test_a_schedule_is_checked_from_where_the_state_has_counted_to():
    state = fit(learning_rate=lambda t: 0.1 - t / 305).optimizer_state
    with pytest.raises(ValueError, match="at step 31"):
        fit(learning_rate=lambda t: 0.1 - t / 305, optimizer_state=state)


def test_load_gives_state_types_settings_and_the_verdict(tmp_path):
    start = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), START)
    grid = [{"optimizer": optax.adam, "learning_rate": 0.01}, {"learning_rate": 1e9}]
    options = {"state": STATE, "steps": 9, "trajectory": True, "checkpoint": tmp_path}
    runs = gd.sweep(by_hand.full_loss, start, DATA, grid=grid, **options)
    files = sorted(tmp_path.rglob("*"))
    loaded = gd.load(tmp_path, START, STATE)
    for run, same in zip(loaded, runs, strict=True):
        assert_same_run(run, same)
        assert (run.message, run.params["out"].dtype) == (same.message, jnp.bfloat16)
    assert loaded[0].settings == {"optimizer": "adam", "learning_rate": 0.01}
    assert list(runs.state["calls"]) == [run.steps for run in runs]
    assert sorted(tmp_path.rglob("*")) == files
    with pytest.raises(ValueError, match=r"state must be shaped like .* \[\(\), \(4,\)\]"):
        gd.load(tmp_path, START)
    with pytest.raises(ValueError, match="params must be shaped like"):
        gd.load(tmp_path, START | {"out": np.zeros(5)}, STATE)


def test_a_loaded_optimizer_state_goes_on(tmp_path):
    whole = fit(optimizer=optax.adam, steps=40)
    fit(optimizer=optax.adam, checkpoint=tmp_path)
    half = gd.load(tmp_path, START)
    rest = fit(params=half.params, optimizer=optax.adam, optimizer_state=half.optimizer_state)
    assert_close(rest.params, whole.params)


def test_arrays_under_other_keys_are_not_swapped(tmp_path):
    options = {"optimizer": optax.adam, "learning_rate": 0.1, "steps": 1}
    run = gd.minimize(optax.tree.sum, {"a": 1.0, "b": 2.0}, checkpoint=tmp_path, **options)
    other = {"b": 1.0, "z": 2.0}
    with pytest.raises(ValueError, match=r"params\['b'\] would get another array's values"):
        gd.load(tmp_path, other)
    with pytest.raises(ValueError, match="optimizer_state has other keys"):
        gd.minimize(optax.tree.sum, other, optimizer_state=run.optimizer_state, **options)


def test_load_makes_no_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        gd.load(tmp_path / "missing", START)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"record_every": 0}, "record_every must be a whole number"),
        ({"min_delta": 0.1}, "needs patience"),
        ({"min_delta": -1}, "min_delta must be"),
        ({"optimizer_state": optax.adam(1).init(START)}, "holds ScaleByAdamState"),
        ({"optimizer": optax.adam, "optimizer_state": optax.adam(1).init(np.ones(2))}, "shapes"),
        ({"optimizer": optax.contrib.schedule_free_sgd, "optimizer_state": ()}, "Use resume"),
    ],
)
def test_what_cannot_work_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)
