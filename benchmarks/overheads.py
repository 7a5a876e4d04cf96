"""What gdjax's own machinery costs, and how its time grows."""

import functools
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil

import gdjax as gd
from benchmarks import jax_sides, workloads
from benchmarks.timing import milliseconds, print_table, warm


def _fit(work, data=None, **options):
    options = {"learning_rate": work.rate, "epochs": work.epochs, "progress": False} | options
    return functools.partial(
        gd.minimize,
        work.loss,
        work.params,
        data or work.data,
        batch_size=work.batch_size,
        **options,
    )


def fixed_cost():
    calls = {
        "no data": lambda: gd.minimize(lambda x: (x - 1) ** 2, 3, learning_rate=0.2, steps=1),
        "linear, mini-batches": _fit(workloads.linear(64, 8, 32, 1)),
        "housing network": _fit(workloads.housing(), steps=1, epochs=None, learning_rate=1e-5),
    }
    for name, seconds in warm(calls, 101).items():
        yield f"warm call of a step or two: {name}", f"{milliseconds(seconds)} ms"


def importing():
    code = "import jax, optax, time; t = time.time(); import gdjax; print(time.time() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    yield "`import gdjax`, after jax and optax", f"{milliseconds(np.median(times))} ms"


def growth():
    def job(rows=20_000, epochs=20, runs=0):
        rate = np.logspace(-4, -1, runs) if runs else 0.01
        return jax_sides.gdjax(workloads.linear(rows, 10, 32, epochs, rate))

    pairs = {
        "rows": (job(rows=200_000), job(rows=2_000_000)),
        "steps": (job(epochs=100), job(epochs=1000)),
        "runs": (job(runs=100), job(runs=1000)),
    }
    for name, pair in pairs.items():
        small, large = warm(dict(enumerate(pair)), 3).values()
        yield f"ten times the {name}", f"{large / small:.1f} times the time"


def early_ends():
    work = workloads.linear(2000, 10, None, 2000)

    def sweep(quick):
        grid = {"learning_rate": np.where(np.arange(256) % 4 < quick, 0.5, 1e-4)}
        problem = work.loss, work.params, work.data
        return lambda: gd.sweep(*problem, grid=grid, steps=2000, gtol=1e-3, progress=False)

    none, most = warm({quick: sweep(quick) for quick in (0, 3)}).values()
    yield "a sweep in which three quarters converge early", f"{most / none:.2f} of the time"


def checkpoints():
    work = workloads.housing()
    with tempfile.TemporaryDirectory() as root:
        fit = _fit(work, epochs=30_000, learning_rate=1e-4)
        calls = {False: fit, True: lambda: fit(checkpoint=tempfile.mkdtemp(dir=root))}
        plain, saving = warm(calls, 3).values()
    yield f"checkpoints in a run of {plain:.0f} s", f"{saving / plain - 1:+.1%} in time"


def streaming():
    work = workloads.linear(7_500_000, 100, 256, 1)
    X, y = work.data
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "X.npy"), X)
        streamed = _fit(work, (np.load(Path(folder, "X.npy"), mmap_mode="r"), y))
        added = _added_memory(streamed)
        in_memory, from_file = warm({0: _fit(work), 1: streamed}, 3).values()
    speed = f"{in_memory / from_file:.2f} of the in-memory speed"
    yield "a 3 GB memory map in the page cache", f"{speed}, adding {added / 2**20:.0f} MiB"


def _added_memory(function) -> int:
    """The peak of the process's own memory, without mapped files, above where it was."""

    def own() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    samples, thread = [own()], threading.Thread(target=function)
    thread.start()
    while thread.is_alive():
        samples.append(own())
        thread.join(0.01)
    return max(samples) - samples[0]


def report(only: str) -> None:
    parts = fixed_cost, importing, growth, early_ends, checkpoints, streaming
    print_table(["what", "measured"], (x for f in parts if only in f.__name__ for x in f()))
