"""What gdjax adds around an optimizer, where a hand-written loop would silently go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from support import (
    DATA,
    START,
    assert_close,
    assert_same_run,
    fit,
    linear_loss,
    network_loss,
    row_orders,
    sweep,
)

import gdjax as gd
from gdjax.sklearn import GDRegressor

X, y = DATA
NETWORK = gd.models.init_mlp(jax.random.key(0), [3, 8, 1])


@pytest.mark.parametrize("optimizer", [optax.adamw, contrib.schedule_free_adamw])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_an_array_with_no_gradient_stays_as_it_is(optimizer, wrap):
    def loss(p, X, y):
        first, last = p["layers"]
        return network_loss([jax.lax.stop_gradient(first), last], X, y)

    start = {"layers": NETWORK, "unused": np.ones(2, np.float32)}
    run = fit(
        loss=wrap(loss), params=start, optimizer=lambda rate: optimizer(rate, weight_decay=0.5)
    )
    assert_close([run.params["layers"][0], run.params["unused"]], [NETWORK[0], np.ones(2)], 0, 0)
    assert run.loss < run.history["loss"][0] / 2


@pytest.mark.parametrize(
    "flat", [jnp.argmax, jnp.round, jnp.sign, lambda z: z > 0, jax.lax.stop_gradient]
)
def test_a_loss_with_no_gradient_is_refused(flat):
    with pytest.raises(ValueError, match="no gradient in any parameter"):
        fit(loss=lambda p, X, y: jnp.mean((flat(gd.models.linear(p, X)) - y) ** 2))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_small_updates_to_16_bit_parameters_add_up(dtype):
    def loss(x):
        assert x.dtype == dtype
        return (x - 3) ** 2

    options = {"steps": 2000, "trajectory": True, "project": lambda x: jnp.maximum(x, 0)}
    run = gd.minimize(loss, jnp.ones((), dtype), learning_rate=1e-4, **options)
    runs = gd.sweep(loss, jnp.ones((), dtype), grid={"learning_rate": [1e-4, 1]}, **options)
    assert run.params.dtype == run.trajectory.dtype == runs.params.dtype == dtype
    assert [float(run.params), float(runs.params[0])] == pytest.approx(
        [3 - 2 * (1 - 2e-4) ** 2000] * 2, rel=0.01
    )
    half = gd.minimize(loss, jnp.ones((), dtype), learning_rate=1e-4, **options | {"steps": 7})
    resumed = gd.minimize(loss, jnp.ones((), dtype), learning_rate=1e-4, resume=half, **options)
    assert (resumed.trajectory == run.trajectory).all()


def falling(step):
    return 0.02 * (1 - step / 50)


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"learning_rate": falling}, 51),
        ({"learning_rate": lambda t: 0.02 * jnp.sqrt(1 - t / 64)}, 65),
        ({"learning_rate": lambda t: 0.02 / t}, 0),
        ({"learning_rate": None, "optimizer": optax.adam(falling)}, 51),
        ({"learning_rate": falling, "optimizer": optax.inject_hyperparams(optax.adam)}, 51),
        ({"optimizer": lambda r: optax.chain(optax.scale_by_schedule(falling), optax.sgd(r))}, 51),
        ({"optimizer": lambda peak: optax.sgd(lambda t: peak * falling(t))}, 51),
        ({"optimizer": lambda _: optax.MultiSteps(optax.sgd(falling), 20), "steps": 2000}, 1020),
    ],
)
def test_a_schedule_that_goes_wrong_is_refused(options, step):
    assert fit(**options | {"steps": step}).steps == step
    for _ in range(2):
        with pytest.raises(ValueError, match=f"schedule gives .* at step {step} "):
            fit(**{"steps": 98} | options)


def test_a_table_of_rates_is_checked_again_when_it_changes():
    rates = np.full(35, 0.01)
    fit(learning_rate=lambda step: jnp.asarray(rates)[step])
    rates[20] = -0.01
    with pytest.raises(ValueError, match="at step 20 "):
        fit(learning_rate=lambda step: jnp.asarray(rates)[step])


def test_sweeps_and_estimators_refuse_such_a_schedule():
    with pytest.raises(ValueError, match="at step 51"):
        sweep({"learning_rate": [0.1, falling]}, steps=98)
    with pytest.raises(ValueError, match="at step 51"):
        GDRegressor(learning_rate=falling).fit(X, y)


def test_projection_is_refused_with_lbfgs_alone():
    project = optax.projections.projection_non_negative
    with pytest.raises(ValueError, match=r"project cannot be used with optax.lbfgs.*optax.sgd"):
        fit(optimizer=optax.lbfgs(), learning_rate=None, project=project)
    assert fit(optimizer=optax.adam, project=project).params["w"][2] == 0


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20)),
        optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(20)),
        optax.lbfgs(),
    ],
)
@pytest.mark.parametrize("quartic", [0, 1])
@pytest.mark.slow
def test_complex_line_searches_follow_the_real_problem(optimizer, quartic, x64):
    # With no quartic, a whole step lands at the same loss, and only the right slope rejects it.
    def loss(z):
        distances = z - jnp.array([2j, 1 - 3j])
        return jnp.vdot(distances, distances).real + quartic * jnp.vdot(z[0], z[0]).real ** 2

    options = {"optimizer": optimizer, "steps": 6, "trajectory": True}
    run = gd.minimize(loss, np.zeros(2, complex), **options)
    real = gd.minimize(lambda p: loss(p[:2] + 1j * p[2:]), np.zeros(4), **options)
    assert_close(
        np.hstack([run.trajectory.real, run.trajectory.imag]), real.trajectory, 1e-8, 1e-10
    )


SKIPPERS = [
    optax.apply_if_finite(optax.adam(0.05), 3),
    optax.chain(optax.zero_nans(), optax.sgd(0.05)),
    optax.MultiSteps(optax.sgd(0.05), 2, should_skip_update_fn=optax.skip_not_finite),
]


@pytest.mark.parametrize("optimizer", SKIPPERS)
def test_an_optimizer_may_skip_a_bad_batch(optimizer):
    spoiled = np.where(np.arange(50) == 13, np.nan, y)
    run = fit(
        (X, spoiled), network_loss, NETWORK, optimizer=optimizer, learning_rate=None, epochs=2
    )
    params, state = NETWORK, optimizer.init(NETWORK)

    @jax.jit
    def step(params, state, X, y):
        loss, gradient = jax.value_and_grad(network_loss)(params, X, y)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, loss

    for order in row_orders(50, 2, 0):
        losses = []
        for rows in np.split(order, range(8, 50, 8)):
            params, state, loss = step(params, state, X[rows], spoiled[rows])
            losses += [loss] * len(rows)
    assert run.status == "completed"
    assert_close(run.params, params)
    assert run.history["loss"][2] == pytest.approx(np.nanmean(losses), rel=1e-4)
    kept = np.r_[:8, 16:50]
    assert run.loss == pytest.approx(float(network_loss(params, X[kept], y[kept])), rel=1e-4)


def test_an_optimizer_that_gives_up_skipping_has_diverged():
    optimizer = optax.apply_if_finite(optax.sgd(50.0), 3)
    run = fit(optimizer=optimizer, learning_rate=None, epochs=50, throw=False)
    assert run.status == "diverged"


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.flatten(contrib.schedule_free_sgd(0.1)), "inside optax.flatten"),
        (
            optax.partition({0: optax.lbfgs(), 1: optax.sgd(0.1)}, {"w": 0, "b": 1}),
            "optax.partition",
        ),
        (
            optax.GradientTransformation(lambda p: None, lambda g, s, p: (g, g)),
            "keep its structure",
        ),
    ],
)
def test_wrappers_that_cannot_work_say_why(optimizer, reason):
    with pytest.raises(ValueError, match=reason):
        fit(optimizer=optimizer, learning_rate=None)


def test_sam_in_a_partition_is_scored_between_its_probes():
    def make(rate):
        sam = contrib.sam(optax.sgd(rate), optax.sgd(0.01))
        return optax.partition({0: sam, 1: optax.sgd(rate)}, {"w": 0, "b": 1})

    assert_close(*(fit(optimizer=make, steps=steps).params["w"] for steps in (4, 5)), 0, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.masked(optax.sgd(rate), {"w": True, "b": False}),
        lambda rate: optax.MultiSteps(optax.masked(optax.sgd(rate), {"w": True, "b": False}), 2),
        lambda rate: optax.masked(contrib.schedule_free_sgd(rate), {"w": True, "b": False}),
        lambda rate: optax.chain(
            optax.scale(0.9), optax.masked(optax.sgd(rate), {"w": True, "b": False})
        ),
    ],
)
def test_an_array_that_moves_uphill_is_named(make):
    with pytest.raises(gd.DivergedError, match=r"moves params\['b'\] uphill") as caught:
        fit(optimizer=make)
    assert "lower learning_rate" not in str(caught.value)
    assert "params['b'] uphill" in sweep({"learning_rate": [0.01, 0.1]}, optimizer=make)[0].message
    assert "uphill" not in fit(learning_rate=9, throw=False).message


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.debug_infs(True),
        lambda: jax.set_mesh(jax.make_mesh((1,), ("rows",))),
    ],
)
def test_settings_for_debugging_and_meshes_change_nothing(setting):
    def calls():
        yield fit(validation_data=DATA, patience=3)
        yield fit(learning_rate=1e9, throw=False)
        yield sweep({"learning_rate": [0.01, 0.1, 1e9]})[1]

    expected = list(calls())
    with setting():
        for run, same in zip(calls(), expected, strict=True):
            assert_same_run(run, same)
        assert gd.check_grad(linear_loss, START, DATA)


def test_disabled_jit_is_refused_with_what_to_do():
    with jax.disable_jit(), pytest.raises(ValueError, match=r"disable_jit.*jax.debug.print"):
        fit()


def test_batches_that_training_spoiled_are_not_left_out_of_the_score():
    x = np.linspace(1, 10, 200)
    runs = gd.sweep(
        lambda p, x, y: jnp.mean((jnp.sqrt(x - p) - y) ** 2),
        -20,
        (x, np.sqrt(x - 0.5)),
        grid={"learning_rate": [0.01, 40]},
        optimizer=lambda rate: optax.chain(optax.zero_nans(), optax.sgd(rate)),
        batch_size=10,
        epochs=20,
    )
    assert list(runs.status) == ["completed", "diverged"]
    assert np.isnan(runs[1].history["loss"][-1])


def test_a_bad_batch_may_have_a_finite_gradient():
    def absolute_error(params, X, y):
        return jnp.abs(gd.models.linear(params, X) - y).mean()

    data = X, np.where(np.arange(50) == 13, np.inf, y)
    run = fit(data, absolute_error, optimizer=SKIPPERS[0], learning_rate=None, epochs=30)
    assert run.loss < 0.2


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.sgd(falling), lambda count: jnp.where(count < 5, 1, 4)),
        optax.MultiSteps(optax.chain(optax.scale_by_schedule(falling), optax.scale(-1)), 2),
        optax.scale_by_schedule(lambda step: -0.1 / (1 + step)),
        contrib.schedule_free(optax.sgd(0.1), lambda step: 0.1 / jnp.sqrt(step)),
    ],
)
def test_schedules_that_last_are_not_refused(optimizer):
    run = fit(optimizer=optimizer, learning_rate=None, steps=98)
    assert run.loss < run.history["loss"][0]
