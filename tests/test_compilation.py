"""Compiled code is found by what a function computes: never stale, and never compiled twice."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import DATA, fit, linear_loss, regression, sweep

import gdjax as gd


def one_step(loss, start=0.0, **options):
    """With this rate, the step lands on minus the gradient."""
    return float(
        gd.minimize(loss, start, **{"learning_rate": 1, "steps": 1} | options).params - start
    )


def test_new_values_compile_nothing(compilations):
    with compilations() as seen:
        fit(regression(53), optimizer=optax.adam)
        sweep({"learning_rate": [0.1, 0.2, 0.3]}, regression(53))
    assert seen
    with compilations() as seen:
        data = regression(53, seed=5)
        fit(
            data,
            lambda *a: linear_loss(*a),
            optimizer=optax.adam,
            learning_rate=0.3,
            seed=9,
            epochs=700,
        )
        fit(data, optimizer=lambda rate: optax.adam(rate), steps=3)
        runs = sweep({"learning_rate": [0.01, 5.0, 40.0]}, data, seed=4, epochs=50)
        assert list(runs.status) == ["completed", "diverged", "diverged"]
    assert not seen


def test_changed_values_are_read_again(compilations):
    number, array = 1.0, np.ones(3)

    def loss(x):
        return jnp.sum(x * array) * number

    assert one_step(loss) == -3
    number = 2.0
    assert one_step(loss) == -6
    array[:] = 5
    with compilations() as seen:
        gd.minimize(loss, 0.0, learning_rate=1, steps=1)
    assert not seen
    assert one_step(loss) == -30


def with_vjp(slope):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (jnp.sum(g * slope),))
    return f


def with_jvp(slope, primal=lambda x: x):
    f = jax.custom_jvp(primal)
    f.defjvps(lambda t, *_: jnp.sum(t * slope))
    return f


def with_callback(slope):
    def loss(x):
        return x * jax.pure_callback(
            lambda: np.float32(slope[0]), jax.ShapeDtypeStruct((), np.float32)
        )

    return loss


def with_rule_reading_a_tracer(slope):
    def loss(x):
        return with_vjp(jnp.cos(jnp.zeros(1)) * slope)(x)

    return loss


LOOKALIKES = {
    "vjp": with_vjp,
    "jvp": with_jvp,
    "rule around relu": lambda slope: with_jvp(slope, jax.nn.relu),
    "rule around tanh": lambda slope: with_jvp(slope, jax.nn.tanh),
    "rule in jit": lambda slope: jax.jit(with_vjp(slope)),
    "rule in scan": lambda slope: (
        lambda x: jax.lax.scan(lambda c, _: (with_jvp(slope)(c), None), x, length=1)[0]
    ),
    "array in jit": lambda slope: jax.jit(lambda x: jnp.sum(x * jnp.asarray(slope))),
    "checkpoint": lambda slope: jax.checkpoint(lambda x: jnp.sum(x * slope)),
    "callback": with_callback,
    "rule reading a tracer": with_rule_reading_a_tracer,
}


@pytest.mark.parametrize("make", LOOKALIKES.values(), ids=LOOKALIKES)
def test_losses_that_print_alike_get_their_own_results(make):
    assert [one_step(make(np.array([slope], np.float32))) for slope in (2, 3)] == [-2, -3]


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.softplus, with_vjp(np.ones(1))])
def test_custom_rules_do_not_defeat_the_cache(function, compilations):
    one_step(lambda x: function(x), 1.0)
    with compilations() as seen:
        gd.minimize(lambda x: function(x), 2.0, learning_rate=1, steps=1)
    assert not seen


def test_every_user_function_is_read_again():
    for scale in (2.0, 3.0):
        box["scale"] = scale
        assert one_step(lambda x: x, learning_rate=scaled_schedule) == -scale
        assert one_step(lambda x: x, optimizer=scaled_optimizer) == -scale
        assert one_step(lambda x: x, optimizer=optax.sgd(scale), learning_rate=None) == -scale
        assert one_step(lambda x: x, project=lambda x: x * box["scale"]) == -scale


box = {}


def scaled_schedule(step):
    return box["scale"]


@functools.wraps(optax.sgd)
def scaled_optimizer(learning_rate):
    return optax.sgd(learning_rate * box["scale"])


def test_the_cache_keeps_no_function_or_data():
    def call():
        array = jnp.arange(17.0)

        def loss(x):
            return jnp.sum(jnp.sin(x * array))

        one_step(loss)
        return weakref.ref(array), weakref.ref(loss)

    references = call()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_fresh_lambdas_leave_nothing_behind():
    def objects_after(calls):
        for _ in range(calls):
            fit(DATA, lambda *arguments: linear_loss(*arguments), epochs=1)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(10)
    assert objects_after(200) - before < 200
