"""Times every side on a suite's workloads, each side in a process of its own."""

import contextlib
import dataclasses
import functools
import math
import multiprocessing
import resource
import statistics

import jax
from matplotlib import pyplot

from benchmarks import jax_sides, other_sides
from benchmarks.timing import milliseconds, print_table, seconds
from benchmarks.workloads import SUITES

PEERS = {
    "scan": functools.partial(jax_sides.scan, gather_epoch=False),
    "scan, epoch gathered": functools.partial(jax_sides.scan, gather_epoch=True),
    "Optimistix": jax_sides.optimistix,
    "scikit-learn": other_sides.scikit_learn,
    "NumPy": other_sides.numpy,
    "jitted step": jax_sides.jitted_step,
    "Keras": other_sides.keras,
    "PyTorch": other_sides.pytorch,
}
SIDES = {
    "gdjax": jax_sides.gdjax,
    "estimator": other_sides.estimator,
    "bare loop": jax_sides.bare_loop,
    **PEERS,
}

_ROUNDS = 15
_WARM_SECONDS = 3  # for each side, after which it sits out


@dataclasses.dataclass
class Entry:
    first: float = math.inf  # if it ran out of time
    megabytes: float = math.nan
    loss: float = math.nan
    times: list[float] = dataclasses.field(default_factory=list)

    @property
    def warm(self) -> float:
        return statistics.median(self.times or [math.inf])


@functools.cache
def _prepared(suite: str, name: str, side: str):
    work = SUITES[suite][name][1]()
    jax.block_until_ready(jax.numpy.zeros(1))  # Starting JAX is no side's work.
    return work, SIDES[side](work)


def _can_run(*task: str) -> bool:
    return _prepared(*task)[1] is not None


def _first_call(*task: str) -> Entry:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # KiB on Linux

    work, fit = _prepared(*task)
    before, fitted = peak(), []
    first = seconds(lambda: fitted.append(fit()) or fitted)
    return Entry(first, peak() - before, work.final_loss(fitted[0]))


def _warm_call(*task: str) -> float:
    return seconds(_prepared(*task)[1])


def race(suite: str, name: str, sides: list[str], limit: float) -> dict[str, Entry]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    entries, pools = {}, {}
    with contextlib.ExitStack() as stack:
        for side in sides:
            pool, task = stack.enter_context(context.Pool(1)), (suite, name, side)
            if pool.apply(_can_run, task):
                try:
                    entries[side] = pool.apply_async(_first_call, task).get(limit)
                    pools[side] = pool
                except multiprocessing.TimeoutError:
                    entries[side] = Entry()
                    pool.terminate()
        for _ in range(_ROUNDS):
            for side, pool in pools.items():
                if sum(entries[side].times) < _WARM_SECONDS:
                    entries[side].times.append(pool.apply(_warm_call, (suite, name, side)))
    return entries


def report(suite: str, only: str, sides: list[str], limit: float) -> None:
    """Print every figure, then the ratios, and draw the warm times."""
    results = {}

    def details():
        for name in (name for name in SUITES[suite] if only in name):
            results[name] = race(suite, name, sides, limit)
            for side, x in results[name].items():
                figures = milliseconds(x.warm), milliseconds(x.first), f"{x.megabytes:.0f}"
                unfinished = "", f"over {milliseconds(limit)}", "", ""
                yield name, side, *((*figures, f"{x.loss:.5g}") if x.times else unfinished)

    def ratios():
        for name, entries in results.items():
            peers = {side: entry for side, entry in entries.items() if side in PEERS}
            ours, fastest = entries["gdjax"], min(peers, key=lambda side: peers[side].warm)
            by_hand = min(entry.first for side, entry in peers.items() if side.startswith("scan"))
            yield (
                name,
                milliseconds(ours.warm),
                f"{milliseconds(peers[fastest].warm)} ({fastest})",
                milliseconds(entries["bare loop"].warm) if "bare loop" in entries else "",
                f"{peers[fastest].warm / ours.warm:.2f}",
                SUITES[suite][name][0],
                f"{by_hand / ours.first:.2f}",
            )

    def estimators():
        for name, entries in results.items():
            if {"estimator", "scikit-learn"} <= entries.keys():
                ours, theirs = entries["estimator"].warm, entries["scikit-learn"].warm
                yield name, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}"

    print_table(["workload", "side", "warm ms", "first call ms", "peak MiB", "loss"], details())
    header = "gdjax ms", "fastest peer ms", "bare loop ms", "ratio", "target", "first call ratio"
    print_table(["workload", *header], ratios())
    print_table(["workload", "estimator ms", "scikit-learn ms", "ratio"], estimators())
    _draw(results, f"benchmarks_{suite}.png")


def _draw(results: dict[str, dict[str, Entry]], path: str) -> None:
    heights = [len(entries) + 1 for entries in results.values()]
    figure, axes = pyplot.subplots(
        len(results),
        sharex=True,
        squeeze=False,
        figsize=(8, 1 + 0.2 * sum(heights)),
        height_ratios=heights,
        layout="constrained",
    )
    for ax, (name, entries) in zip(axes[:, 0], results.items(), strict=True):
        times = {side: entry.warm for side, entry in entries.items() if entry.times}
        sides = sorted(times, key=times.get, reverse=True)
        colours = ["0.7" if side in PEERS else "0.9" if "bare" in side else "C0" for side in sides]
        bars = ax.barh(sides, [1000 * times[side] for side in sides], color=colours, log=True)
        ax.bar_label(bars, [milliseconds(times[side]) for side in sides], padding=3, fontsize=8)
        ax.set_title(name, loc="left", fontsize=10)
        ax.margins(x=0.1)
        ax.tick_params(labelsize=8)
    ax.set_xlabel("warm time in ms (less is better)")
    figure.savefig(path)
    print(f"\nThe chart is in {path}.")
