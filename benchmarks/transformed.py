"""`minimize` inside `jit`, `vmap` and `grad`, beside the same loop written by hand."""

import functools

import jax
import numpy as np
import optax

import gdjax as gd
from benchmarks import jax_sides, workloads
from benchmarks.timing import print_table, seconds, warm


def _by_gdjax(work, params, data, rate):
    options = {"optimizer": getattr(optax, work.optimizer), "batch_size": work.batch_size}
    return gd.minimize(work.loss, params, data, learning_rate=rate, epochs=work.epochs, **options)


def _by_hand(work, params, data, rate, *, is_bare):
    """Batch descent as a `scan` with no checks. A bare one keeps no history either."""
    optimizer = getattr(optax, work.optimizer)(rate)

    def step(carry, _):
        params, state = carry
        loss, gradient = jax.value_and_grad(work.loss)(params, *data)
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), None if is_bare else loss

    (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), length=work.epochs)
    return params, losses


def _pair(work, transform, *, is_bare, data=None, calls=1):
    """Both sides return the same arrays. `calls` is for a job too short to time alone."""
    inputs = jax.device_put((work.params, data or work.data, work.rate))

    def by_gdjax(*arguments):
        run = _by_gdjax(work, *arguments)
        return run.params, None if is_bare else run.history["loss"]

    def side(fit):
        jitted = jax.jit(transform(fit))
        return lambda: [jax.block_until_ready(jitted(*inputs)) for _ in range(calls)]

    return side(by_gdjax), side(functools.partial(_by_hand, work, is_bare=is_bare)), calls


def mini_batches():
    work = workloads.linear(16_000, 8, 32, 20)
    fit = jax.jit(functools.partial(_by_gdjax, work))
    by_hand = [jax_sides.scan(work, gather_epoch=flag) for flag in (False, True)]
    times = warm(dict(enumerate(by_hand)))
    return (
        lambda: fit(work.params, work.data, work.rate).params,
        by_hand[min(times, key=times.get)],
        1,
    )


def small_fit():
    return _pair(workloads.linear(8, 3, None, 20), lambda fit: fit, is_bare=True, calls=200)


def many_fits(work, count):
    rng = np.random.default_rng(0)
    *features, targets = (np.stack([x] * count) for x in work.data)
    data = *features, targets + rng.normal(0, 0.1, targets.shape).astype(np.float32)
    return _pair(work, lambda fit: jax.vmap(fit, (None, 0, None)), is_bare=False, data=data)


def derivative_in_the_rate():
    work = workloads.curve_fit(1, 10_000)

    def slope(fit):
        return jax.grad(lambda params, data, rate: work.loss(fit(params, data, rate)[0], *data), 2)

    return _pair(work, slope, is_bare=True)


# By name: the least ratio, and the job.
JOBS = {
    "jit: batch 32, linear, 16,000 x 8, 20 epochs": (8, mini_batches),
    "jit: 20 steps, linear, 8 x 3": (0.67, small_fit),
    "vmap: 10,000 linear fits, 40 x 3, 200 steps": (
        0.95,
        lambda: many_fits(workloads.linear(40, 3, None, 200, 0.05), 10_000),
    ),
    "vmap: 10,000 curve fits, 50 points, 200 steps": (
        0.95,
        lambda: many_fits(workloads.curve_fit(1, 200), 10_000),
    ),
    "grad: curve fit, 10,000 steps, in the rate": ("", derivative_in_the_rate),
}


def report(only: str) -> None:
    def rows():
        for name in (name for name in JOBS if only in name):
            target, job = JOBS[name]
            ours, theirs, calls = job()
            first = seconds(ours)
            times = [1000 * x / calls for x in warm({0: ours, 1: theirs}, 15).values()]
            yield (
                name,
                *(f"{x:.3g}" for x in times),
                f"{times[1] / times[0]:.2f}",
                target,
                f"{first:.1f}",
            )

    print_table(["workload", "gdjax ms", "by hand ms", "ratio", "target", "first call s"], rows())
