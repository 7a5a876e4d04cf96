"""Generators, model state and data sets of different lengths, beside their peers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

import gdjax as gd
from benchmarks import workloads
from benchmarks.timing import milliseconds, print_table, seconds, warm

RATE = 1e-3


def generator(sizes, batch_size, steps):
    """The peer is a jitted step that reuses its buffers, and never waits for the loss."""
    X, y = workloads.regression_data(20_000, sizes[0])
    start, adam = workloads.glorot_layers(sizes), optax.adam(RATE)

    def batches():
        for rows in np.random.default_rng(0).integers(len(X), size=(steps, batch_size)):
            yield X[rows], y[rows]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, X, y):
        params, state = carry
        loss, gradient = jax.value_and_grad(workloads.network_loss)(params, X, y)
        updates, state = adam.update(gradient, state)
        return (optax.apply_updates(params, updates), state), loss

    def by_hand():
        carry = jax.tree.map(jnp.array, (start, adam.init(start)))
        for batch in batches():
            carry, _ = step(carry, *batch)
        return carry[0]

    options = {"optimizer": optax.adam, "learning_rate": RATE, "steps": steps}
    return lambda: gd.minimize(workloads.network_loss, start, batches(), **options).params, [
        by_hand
    ]


def _normalised_loss(layers, X, y, *, state, training):
    """A classifier with BatchNorm after each hidden layer, which logs its accuracy."""
    next_state = []
    for layer, running in zip(layers[:-1], state, strict=True):
        X = X @ layer["w"]
        mean, variance = moments = (X.mean(0), X.var(0)) if training else running
        X = jax.nn.relu((X - mean) * jax.lax.rsqrt(variance + 1e-5) + layer["b"])
        next_state.append(optax.incremental_update(moments, running, 0.1))
    logits = X @ layers[-1]["w"] + layers[-1]["b"]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return loss, next_state, {"accuracy": (logits.argmax(1) == y).mean()}


def batch_norm(rows, sizes, batch_size, epochs):
    work, adam = workloads.softmax(rows, sizes, batch_size, epochs), optax.adam(RATE)
    state = [(np.zeros(n, np.float32), np.ones(n, np.float32)) for n in sizes[1:-1]]

    def step(carry, batch):
        def loss(params):
            value, *rest = _normalised_loss(params, *batch, state=carry[1], training=True)
            return value, rest

        (value, (state, logs)), gradient = jax.value_and_grad(loss, has_aux=True)(carry[0])
        updates, moments = adam.update(gradient, carry[2])
        return (optax.apply_updates(carry[0], updates), state, moments), (value, logs)

    @functools.partial(jax.jit, static_argnums=0)
    def by_hand(gathers_epoch, params, state, data):
        def epoch(carry, key):
            order = jax.random.permutation(key, rows).reshape(-1, batch_size)
            if gathers_epoch:
                carry, records = jax.lax.scan(step, carry, [x[order] for x in data])
            else:
                carry, records = jax.lax.scan(
                    lambda c, i: step(c, [x[i] for x in data]), carry, order
                )
            return carry, jax.tree.map(jnp.mean, records)

        keys = jax.random.split(jax.random.key(0), epochs)
        return jax.lax.scan(epoch, (params, state, adam.init(params)), keys)

    def by_gdjax():
        options = {"optimizer": optax.adam, "learning_rate": RATE, "batch_size": batch_size}
        run = gd.minimize(
            _normalised_loss, work.params, work.data, state=state, epochs=epochs, **options
        )
        return run.params, run.state

    inputs = work.params, state, work.data
    return by_gdjax, [functools.partial(by_hand, flag, *inputs) for flag in (False, True)]


# By name: the least ratio, and the job.
JOBS = {
    "generator, network 20-32-1, batch 32": (2, lambda: generator([20, 32, 1], 32, 20_000)),
    "generator, network 8-16-16-1, batch 8": (2, lambda: generator([8, 16, 16, 1], 8, 20_000)),
    "generator, network 50-64-64-1, batch 64": (2, lambda: generator([50, 64, 64, 1], 64, 8000)),
    "BatchNorm and logs, 20-64-64-5, batch 64": (
        0.9,
        lambda: batch_norm(6400, [20, 64, 64, 5], 64, 80),
    ),
    "BatchNorm and logs, 100-256-10, batch 128": (
        0.9,
        lambda: batch_norm(12_800, [100, 256, 10], 128, 30),
    ),
}


def _curve_fits():
    """Rows of a table. Adam stops at a gradient of 1e-4, and `curve_fit` at its own default."""
    rng = np.random.default_rng(0)
    sets = []
    for rows in rng.integers(20, 301, 5000):
        t, (height, rate, floor) = np.linspace(0, 4, rows), rng.uniform(0.5, 2, 3)
        sets.append((t, height * np.exp(-rate * t) + floor + rng.normal(0, 0.05, rows)))

    def curve(xp, t, height, rate, floor):
        return height * xp.exp(-rate * t) + floor

    def loss(params, t, y, mask):
        return jnp.mean((curve(jnp, t, *params) - y) ** 2, where=mask)

    fits, compiled = {}, []

    def by_gdjax():
        options = {"optimizer": optax.adam, "learning_rate": 0.1, "gtol": 1e-4, "steps": 2000}
        fits["gdjax"] = np.asarray(
            gd.sweep(loss, np.ones(3), grid={"data": sets}, **options).params
        )

    def by_scipy():
        model = functools.partial(curve, np)
        fits["SciPy"] = np.array([scipy.optimize.curve_fit(model, *x, np.ones(3))[0] for x in sets])

    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event.endswith("backend_compile_duration"))
    )
    first = seconds(by_gdjax)
    programs, times = sum(compiled), warm({"gdjax": by_gdjax, "SciPy": by_scipy}, 3)
    yield "programs compiled (target: under 6)", programs
    yield "gdjax, first call, ms", milliseconds(first)
    yield "gdjax, warm, ms", milliseconds(times["gdjax"])
    yield "a loop over `curve_fit`, ms", milliseconds(times["SciPy"])
    ours, theirs = (
        np.array([np.mean((curve(np, t, *p) - y) ** 2) for p, (t, y) in zip(x, sets, strict=True)])
        for x in fits.values()
    )
    yield "gdjax's loss above `curve_fit`'s, at worst", f"{(ours / theirs).max() - 1:.2%}"


def report(only: str) -> None:
    def rows():
        for name in (name for name in JOBS if only in name):
            target, job = JOBS[name]
            ours, peers = job()
            first = seconds(peers[0]) / seconds(ours)
            mine, *theirs = warm(dict(enumerate([ours, *peers]))).values()
            ratio = f"{min(theirs) / mine:.2f}"
            yield name, milliseconds(mine), milliseconds(min(theirs)), ratio, target, f"{first:.2f}"

    header = ["workload", "gdjax ms", "by hand ms", "ratio", "target", "first call ratio"]
    print_table(header, rows())
    if only in (name := "5,000 curve fits of 20 to 300 rows"):
        print_table([name, "measured"], _curve_fits())
