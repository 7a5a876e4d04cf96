"""Nearly equal programs, run in turn, each give what an uncached loop gives."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, one_in

import gdjax as gd

START, STEPS = np.array([1.0, -0.5, 2.0], np.float32), 6


def clipped_slope(limit):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -limit, limit),))
    return identity


def loss_from(pick):
    """`pick(a, b)` is one of two nearly equal choices."""
    centre, scale = np.array([3, pick(1, 1.5), 0.0]), pick(1, 1.25)
    bend, wrap = pick(jnp.tanh, jnp.sin), pick(lambda f: f, jax.jit)
    slope, order = clipped_slope(pick(1.0, 2.0)), pick(slice(None), slice(None, None, -1))
    power, turns = pick(2, 4), pick(1, 2)

    def loss(p):
        bent = jax.lax.scan(lambda x, _: (bend(x), None), p, length=turns)[0]
        return scale * jnp.sum((slope(p) - centre) ** 2) + jnp.sum(bent[order] * p**power) / 20

    return wrap(loss)


def schedule_from(pick):
    peak, decay, turn = pick(0.05, 0.06), pick(0, 1), pick(2, 3)
    return pick(
        lambda t: peak / (1 + decay * t) * jnp.where(t < turn, 1, 0.5),
        optax.piecewise_constant_schedule(peak, {turn: 0.5 / (1 + decay)}),
    )


def optimizer_from(pick, schedule):
    """Its choices hide from a trace at step 0, or with the parameters as the gradient."""
    decay, memory, first = pick(0, 10), pick(0.0, 0.5), pick(0, 1)
    signed, fitted = pick(0, 1), pick(0, 1)
    weights = np.array([1, 1, pick(1, 0.5)], np.float32)

    def update(g, state, p, *, value_fn, **_):
        t, size = state
        size = memory * size + jnp.abs(g)
        height = (value_fn, lambda x: optax.tree.norm(x, squared=True))[fitted](p)
        push = g + jnp.sign((g, p)[signed]) + 0.1 * size + 0.01 * height
        return weights * push / (1 + decay * t), (t + 1, size)

    own = optax.GradientTransformationExtraArgs(lambda p: (first, 0), update)
    known = pick(optax.trace(0.5), optax.trace(0.5, nesterov=True))
    return optax.chain(own, known, optax.scale_by_learning_rate(schedule))


def program(choices):
    remaining = iter(choices)

    def pick(*options):
        return options[next(remaining)]

    parts = loss_from(pick), optimizer_from(pick, schedule_from(pick))
    assert next(remaining, None) is None
    return parts


CHOICES = 19


def by_hand(loss, optimizer, start=START, steps=STEPS):
    params = jnp.asarray(start)
    state = optimizer.init(params)
    with jax.disable_jit():
        for _ in range(steps):
            updates, state = optimizer.update(jax.grad(loss)(params), state, params, value_fn=loss)
            params = params + updates
    return params


@pytest.mark.parametrize("changed", one_in(2, range(CHOICES)))
@pytest.mark.slow
def test_random_pairs_that_differ_in_one_choice(changed):
    choices = np.random.default_rng(changed).integers(2, size=CHOICES)
    for _ in range(2):
        loss, optimizer = program(choices)
        run = gd.minimize(loss, START, optimizer=optimizer, steps=STEPS, throw=False)
        assert_close(run.params, by_hand(*program(choices)))
        choices[changed] ^= 1


def decaying(rate, decay):
    return optax.GradientTransformation(
        lambda p: 0, lambda g, t, p=None: (-rate / (1 + decay * t) * g, t + 1)
    )


def test_a_counter_that_starts_as_a_python_zero():
    decays = [0, 1, 10]
    expected = [np.prod(1 - 0.2 / (1 + decay * np.arange(20))) for decay in decays]
    alone = [gd.minimize(jnp.square, 1, optimizer=decaying(0.1, d), steps=20) for d in decays]
    grid = {"decay": decays}
    swept = gd.sweep(jnp.square, 1, grid=grid, optimizer=decaying, learning_rate=0.1, steps=20)
    for runs in (alone, swept):
        assert [run.params for run in runs] == pytest.approx(expected, rel=1e-4)


def noisy(x, key):
    return jnp.sum((x - jax.random.normal(key, (3,))) ** 2)


def noisy_by_hand(seed):
    x = np.zeros(3)
    for step in range(STEPS):
        x += 0.2 * (
            np.asarray(jax.random.normal(jax.random.fold_in(jax.random.key(seed), step), (3,))) - x
        )
    return x


@pytest.mark.parametrize(
    "setting",
    [
        contextlib.nullcontext,
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.default_prng_impl("unsafe_rbg"),
    ],
)
def test_each_run_draws_as_it_would_alone_whatever_the_generator(setting):
    options = {"learning_rate": 0.1, "steps": STEPS}
    gd.minimize(noisy, np.zeros(3), **options)
    with setting():
        assert_close(gd.minimize(noisy, np.zeros(3), **options).params, noisy_by_hand(0))
        for seed, run in enumerate(
            gd.sweep(noisy, np.zeros(3), grid={"seed": range(6)}, **options)
        ):
            assert_close(run.params, noisy_by_hand(seed))


def test_a_setting_of_the_compiler_is_heeded():
    def halved():
        return float(gd.minimize(lambda x: x**2, 2e-38, learning_rate=0.25, steps=1).params)

    assert halved() != pytest.approx(1e-38, abs=0, rel=1e-3)
    jax.config.update("jax_cpu_flush_subnormals", False)
    try:
        assert halved() == pytest.approx(1e-38, abs=0, rel=1e-3)
    finally:
        jax.config.update("jax_cpu_flush_subnormals", True)


def test_logging_compilations_causes_none(compilations):
    gd.minimize(jnp.square, 1, learning_rate=0.1, steps=1)
    with compilations() as seen, jax.log_compiles():
        gd.minimize(jnp.square, 1, learning_rate=0.1, steps=1)
    assert not seen
