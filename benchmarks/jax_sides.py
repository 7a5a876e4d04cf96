"""gdjax, and the JAX loops that it is measured against.

A side takes a workload, and returns None if it cannot do that work, or else a function that does
it, from NumPy arrays to the fitted parameters.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import Workload


def gdjax(work: Workload):
    import gdjax as gd

    options = {
        "optimizer": getattr(optax, work.optimizer),
        "epochs": work.epochs,
        "batch_size": work.batch_size,
        "validation_data": work.validation,
        "patience": work.patience,
        "gtol": work.gtol,
        "trajectory": work.trajectory,
        "progress": False,
    }
    if "learning_rate" not in work.grid:
        options["learning_rate"] = work.rate
    data = None if work.datasets else work.data or None
    fit = functools.partial(gd.sweep, grid=work.grid) if work.grid else gd.minimize
    return lambda: fit(work.loss, work.params, data, **options).params


def _step(work: Workload, optimizer, carry, batch):
    params, state = carry
    loss, gradient = jax.value_and_grad(work.loss)(params, *batch)
    updates, state = optimizer.update(gradient, state, params)
    params = optax.apply_updates(params, updates)
    # What a step records: unused entries cost nothing once compiled.
    norm = optax.tree.norm(gradient) if work.gtol and not work.batch_size else None
    return (params, state), (loss, params if work.trajectory else None, norm)


def epoch(work: Workload, optimizer, data, validation, gather_epoch, carry, key):
    step = functools.partial(_step, work, optimizer)
    if not work.batch_size:
        return step(carry, data)
    rows = jax.random.permutation(key, len(data[0]))
    whole = len(rows) - len(rows) % work.batch_size
    batches = rows[:whole].reshape(-1, work.batch_size)
    if gather_epoch:
        carry, records = jax.lax.scan(step, carry, [x[batches] for x in data])
    else:
        carry, records = jax.lax.scan(lambda c, i: step(c, [x[i] for x in data]), carry, batches)
    if whole < len(rows):
        carry, _ = step(carry, [x[rows[whole:]] for x in data])
    score = work.loss(carry[0], *validation) if validation else None
    norm = optax.tree.norm(jax.grad(work.loss)(carry[0], *data)) if work.gtol else None
    return carry, (records[0].mean(), records[1], score, norm, carry[0] if work.patience else None)


def scan(work: Workload, *, gather_epoch: bool):
    """The loop that an expert writes: one `jit` over nested scans, under `vmap` for a sweep.

    It computes what validation, `patience` and `gtol` need. None of them ends a workload early.
    """
    if gather_epoch and not work.batch_size:
        return None

    def train(params, data, validation, rate, seed):
        optimizer = getattr(optax, work.optimizer)(rate)
        one_epoch = functools.partial(epoch, work, optimizer, data, validation, gather_epoch)
        keys = jax.random.split(jax.random.key(seed), work.epochs) if work.batch_size else None
        start = params, optimizer.init(params)
        (params, _), records = jax.lax.scan(one_epoch, start, keys, length=work.epochs)
        return params, records

    if work.grid:
        names = "params", "data", "validation_data", "learning_rate", "seed"
        train = jax.vmap(train, [0 if name in work.grid else None for name in names])
    compiled = jax.jit(train)

    def fit():
        data = (
            [np.stack(x) for x in zip(*work.datasets, strict=True)] if work.datasets else work.data
        )
        params, seed = work.grid.get("params", work.params), work.grid.get("seed", 0)
        return compiled(params, data, work.validation, work.rate, seed)[0]

    return fit


def bare_loop(work: Workload):
    """The limit: data already on the device, rows in order, no loss, no checks, no history.

    A sweep's runs are split evenly into one `vmap` for each core of a CPU.
    """
    from gdjax._devices import Placement

    size = work.batch_size

    def train(params, data, rate):
        optimizer = getattr(optax, work.optimizer)(rate)
        whole, rest = data

        def step(carry, batch):
            return _step(work, optimizer, carry, batch)[0], None

        def epoch(_, carry):
            carry = jax.lax.scan(step, carry, whole)[0] if size else step(carry, whole)[0]
            return step(carry, rest)[0] if rest else carry

        return jax.lax.fori_loop(0, work.epochs, epoch, (params, optimizer.init(params)))[0]

    def cut(data):
        end = len(data[0]) - len(data[0]) % size if size else None
        whole = [x[:end].reshape(-1, size, *x.shape[1:]) if size else x for x in data]
        return whole, [x[end:] for x in data if size and end < len(x)]

    def stack(runs):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *runs)

    shared = {"params": work.params, "data": cut(work.data), "learning_rate": work.rate}
    if not work.grid:
        compiled, arrays = jax.jit(train), jax.device_put(list(shared.values()))
        return lambda: compiled(*arrays)

    ((name, runs),) = work.grid.items()
    if name == "seed":  # With rows in order, only the amount of work is left of it.
        name, runs = "learning_rate", [work.rate] * len(runs)
    runs = list(map(cut, runs)) if name == "data" else runs
    compiled = jax.jit(jax.vmap(train, [0 if key == name else None for key in shared]))
    parts = np.array_split(range(len(runs)), min(len(runs), Placement.on(None).threads))
    tiles = [shared | {name: stack(runs[i] for i in part)} for part in parts]
    tiles = jax.device_put([list(tile.values()) for tile in tiles])
    pool = ThreadPoolExecutor(len(tiles))

    def fit():
        fitted = pool.map(lambda tile: jax.device_get(compiled(*tile)), tiles)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *fitted)

    return fit


def batches(work: Workload):
    """Every batch of every epoch, shuffled by NumPy."""
    rng = np.random.default_rng(0)
    for _ in range(work.epochs):
        if not work.batch_size:
            yield work.data
            continue
        order = rng.permutation(len(work.data[0]))
        shuffled = [x[order] for x in work.data]
        for start in range(0, len(order), work.batch_size):
            yield [x[start : start + work.batch_size] for x in shuffled]


def jitted_step(work: Workload):
    if not work.is_plain:
        return None
    optimizer = getattr(optax, work.optimizer)(work.rate)
    step = jax.jit(functools.partial(_step, work, optimizer))

    def fit():
        carry = work.params, optimizer.init(work.params)
        for batch in batches(work):
            carry, _ = step(carry, batch)
        return carry[0]

    return fit


def optimistix(work: Workload):
    if work.batch_size or not work.is_plain:
        return None
    import optimistix as optx

    solver = optx.OptaxMinimiser(getattr(optax, work.optimizer)(work.rate), rtol=0, atol=0)

    def loss(params, data):
        return work.loss(params, *data)

    def fit():
        start = jax.tree.map(jnp.asarray, work.params)
        return optx.minimise(
            loss, solver, start, work.data, max_steps=work.epochs, throw=False
        ).value

    return fit
