"""Timing that is fair on a noisy machine, and the tables that report it."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax


def seconds(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def warm(functions: Mapping[Any, Callable[[], Any]], rounds: int = 7) -> dict[Any, float]:
    """Median seconds after one call to compile. They take turns, so that drift hits all alike."""
    times = [[seconds(function) for function in functions.values()] for _ in range(rounds + 1)]
    return dict(zip(functions, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 1}f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """In Markdown, each row as soon as it is known."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
