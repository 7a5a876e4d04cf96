"""Compiled code is found by what a function computes: never stale, and never compiled twice."""

import collections
import functools
import gc
import random
import types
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


SLOPE = None
settings = types.ModuleType("settings")


class Holder:
    slope = None

    def __call__(self, x):
        return x * SLOPE


def helper(x, by=None):
    return x * (by or SLOPE)


def importing(x):
    import random

    return x * random.slope


def recursive(x, depth=2):
    return recursive(x, depth - 1) if depth else x * SLOPE


HIDDEN_READS = {
    "global": lambda x: x * SLOPE,
    "helper": lambda x: helper(x),
    "nested function": lambda x: sum((lambda: x * SLOPE)() for _ in range(1)),
    "recursion": recursive,
    "dict": lambda x: x * box["scale"],
    "module": lambda x: x * settings.slope,
    "module as a value": lambda x: x * (lambda module: module.slope)(settings),
    "import": importing,
    "class": lambda x: x * Holder.slope,
    "object": Holder(),
    "method": Holder().__call__,
    "function's attribute": lambda x: x * helper.slope,
    "globals()": lambda x: x * globals()["SLOPE"],
    "patched library": lambda x: jnp.fabs(x),
    "partial": functools.partial(helper, by=None),
}


@pytest.mark.parametrize("loss", HIDDEN_READS.values(), ids=HIDDEN_READS)
def test_no_way_of_reading_a_value_goes_stale(loss, monkeypatch):
    for slope in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        monkeypatch.setitem(box, "scale", slope)
        monkeypatch.setattr(jnp, "fabs", lambda x, slope=slope: x * slope)
        if loss is HIDDEN_READS["function's attribute"]:
            monkeypatch.setitem(globals(), "SLOPE", None)
            monkeypatch.setattr(helper, "slope", slope, raising=False)
        for owner in (settings, Holder, random):
            monkeypatch.setattr(owner, "slope", slope, raising=False)
        assert one_step(loss) == -slope


def test_methods_of_the_parameters_are_read_again(monkeypatch):
    class Line(collections.namedtuple("Line", "x")):
        def value(self):
            return self.x * SLOPE

    for slope in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        run = gd.minimize(lambda line: line.value(), Line(0.0), learning_rate=1, steps=1)
        assert run.params.x == -slope


def test_a_trace_that_jax_kept_is_not_kept_longer(monkeypatch):
    def body(x, _):
        return x * SLOPE, None

    def loss(x):
        return jax.lax.scan(body, x, length=1)[0]

    for slope in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        one_step(loss)
    body = types.FunctionType(body.__code__, globals())  # as when a notebook's cell is run again
    assert one_step(loss) == -3


def test_a_changed_jax_setting_is_heeded():
    def loss(x):
        return jnp.sum(x * jnp.ones((2, 1)) * jnp.ones(3))

    assert one_step(loss) == -6
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        one_step(loss)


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


def classifier_loss(w, X, labels):
    return optax.losses.softmax_cross_entropy_with_integer_labels(X @ w, labels).mean()


@pytest.mark.parametrize("rate", [0.1, "auto"])
def test_a_call_frees_its_copy_of_the_data_at_once(rate):
    def copies():
        return sum(array.shape == (59, 3) for array in jax.live_arrays())

    data = regression(59)[0], np.arange(59) % 2
    fit(data, classifier_loss, np.zeros((3, 2)), learning_rate=rate)
    gc.collect()
    gc.disable()  # Memory that waits for the collector makes the next call fetch fresh pages.
    try:
        during = []
        fit(
            data,
            classifier_loss,
            np.zeros((3, 2)),
            learning_rate=rate,
            callback=lambda _: during.append(copies()),
        )
        assert during[0] > copies() == 0
    finally:
        gc.enable()


@pytest.mark.slow
def test_fresh_lambdas_leave_nothing_behind():
    def objects_after(calls):
        for _ in range(calls):
            fit(DATA, lambda *arguments: linear_loss(*arguments), epochs=1)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(10)
    assert objects_after(200) - before < 200


def test_a_kept_error_keeps_no_old_value_of_an_array():
    array = np.ones(3)

    def loss(x):
        return jnp.sum(x * array)

    with pytest.raises(ZeroDivisionError) as kept:
        one_step(loss, callback=lambda result: 1 / 0)
    array[:] = 5
    assert one_step(loss) == -15
    assert kept.value.result.params == -3
