"""An error during training loses no work, and disturbs no other run."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DATA, assert_same_run, fit, linear_loss, sweep

import gdjax as gd


def guarded(params, X, y):
    params = eqx.error_if(params, jnp.abs(params["w"]).max() > 1000, "the weights are too large")
    return linear_loss(params, X, y)


@jax.custom_vjp
def checked_backward(w):
    return w


checked_backward.defvjp(
    lambda w: (w, w),
    lambda w, g: (eqx.error_if(g, jnp.abs(w).max() > 1000, "the weights are too large"),),
)


def guarded_backward(params, X, y):
    return linear_loss(params | {"w": checked_backward(params["w"])}, X, y)


@pytest.mark.parametrize("loss", [guarded, guarded_backward])
@pytest.mark.parametrize("batch_size", [8, None])
def test_a_run_that_raises_disturbs_no_other(loss, batch_size):
    options = {"loss": loss, "batch_size": batch_size, "steps": 40, "trajectory": True}
    runs = sweep({"learning_rate": [0.01, 3, 0.1, 1e6, 0.2, 0.05]}, **options)
    for number, run in enumerate(runs):
        raised = number in (1, 3)
        assert (run.status == "diverged") == ("the weights are too large" in run.message) == raised
        plain = fit(
            **run.settings | options | {"loss": linear_loss, "steps": run.steps}, throw=False
        )
        assert np.allclose(run.trajectory["w"], plain.trajectory["w"], 1e-3, 1e-5)
        assert np.allclose(run.history["loss"], plain.history["loss"], 1e-3)
    assert runs[1].steps > 3


def test_a_lone_run_carries_its_result_and_a_checkpoint_its_error(tmp_path):
    with pytest.raises(gd.DivergedError, match=r"raised .*the weights are too large") as caught:
        fit(loss=guarded, learning_rate=3)
    assert 10 < np.abs(caught.value.result.params["w"]).max() <= 1000
    for _ in range(2):
        runs = sweep({"learning_rate": [0.1, 3]}, loss=guarded, checkpoint=tmp_path)
        assert "too large" in runs[1].message


@pytest.mark.parametrize("batch_size", [8, None])
def test_one_start_may_raise(batch_size):
    starts = [{"w": np.full(3, size), "b": 0} for size in (0.0, 1e4)]
    runs = sweep({"params": starts}, loss=guarded, learning_rate=0.05, batch_size=batch_size)
    assert list(runs.status) == ["completed", "diverged"]
    assert "too large" in runs[1].message
    assert runs[1].params["w"][0] == 1e4


@pytest.mark.slow
def test_auto_survives_a_solver_that_gives_up():
    times = np.linspace(0.1, 2, 10)

    def loss(rate):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: -rate * y),
            diffrax.Heun(),
            0,
            2,
            0.1,
            1.0,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(1e-3, 1e-4),
            max_steps=128,
        )
        return jnp.mean((solution.ys - np.exp(-1.5 * times)) ** 2)

    assert gd.minimize(loss, 1.0, learning_rate="auto", steps=40).params == pytest.approx(
        1.5, rel=0.02
    )


def test_a_run_goes_on_once_the_cause_of_its_error_has_passed():
    limit = [1.0]

    def service(w):
        if np.abs(w).max() > limit[0]:
            raise OSError("the service is down")
        return np.float32(1)

    def loss(params, X, y):
        one = jax.pure_callback(service, jnp.float32(1), jax.lax.stop_gradient(params["w"]))
        return one * linear_loss(params, X, y)

    stopped = fit(loss=loss, throw=False)
    assert "OSError: the service is down" in stopped.message
    limit[0] = np.inf
    assert_same_run(fit(loss=loss, resume=stopped), fit(), 1e-5)


def test_a_callbacks_error_carries_the_result():
    with pytest.raises(ZeroDivisionError) as caught:
        fit(callback=lambda result: 1 / (3 - result.epochs))
    assert_same_run(fit(DATA, resume=caught.value.result), fit())
