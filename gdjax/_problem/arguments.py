"""The arguments that `minimize` and `sweep` share, and their checks."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._data.iterables.feed import Feed
from gdjax._devices import Placement
from gdjax._tracing.traced import has_tracer
from gdjax._types import Function, LearningRate, OptimizerLike, PyTree

MAX_STEPS = 2**31 - 2


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The arguments of a call. `minimize` documents each."""

    loss: Function
    params: PyTree
    data: PyTree
    state: PyTree
    optimizer: OptimizerLike
    optimizer_state: PyTree
    learning_rate: LearningRate | None
    steps: int | None
    epochs: int | None
    batch_size: int | None
    shuffle: bool
    seed: int
    gtol: float | None
    validation_data: PyTree
    validation_loss: Function | None
    metrics: Mapping[str, Function]
    record_every: int | None
    patience: int | None
    min_delta: float
    trajectory: bool
    project: Function | None
    progress: bool | None
    checkpoint: Path | None
    devices: Placement
    feed: Feed | None = None  # for an iterable of batches, whose first is then `data`


def check_arguments(arguments: Mapping[str, Any]) -> Arguments:
    """Check what a grid cannot vary; `grid.py` checks the rest, wherever it was given."""
    given: dict[str, Any] = {
        field.name: arguments.get(field.name) for field in dataclasses.fields(Arguments)
    }
    if (given["steps"] is None) == (given["epochs"] is None):
        raise ValueError(
            "Give exactly one of steps and epochs, such as epochs=100, but got "
            f"steps={given['steps']} and epochs={given['epochs']}."
        )
    for name, least in (("steps", 0), ("epochs", 0), ("patience", 1), ("record_every", 1)):
        if given[name] is not None:
            given[name] = whole_number(name, given[name], least)
    if given["gtol"] is not None:
        given["gtol"] = non_negative("gtol", given["gtol"])
    given["min_delta"] = non_negative("min_delta", given["min_delta"])
    if given["patience"] is None and (has_tracer(given["min_delta"]) or given["min_delta"]):
        raise ValueError("min_delta is the gain that resets patience, so it needs patience too.")
    if given["record_every"]:
        given["record_every"] = min(given["record_every"], MAX_STEPS)
    for name in ("shuffle", "trajectory"):
        given[name] = flag(name, given[name])
    if given["progress"] is not None:
        given["progress"] = flag("progress", given["progress"])
    function("loss", given["loss"])
    for name in ("validation_loss", "project"):
        if given[name] is not None:
            function(name, given[name])
    given["metrics"] = _metrics(given["metrics"])
    given["devices"] = Placement.on(given["devices"])
    if (folder := given["checkpoint"]) is not None:
        if not isinstance(folder, str | os.PathLike) or folder == "":
            raise TypeError(f"checkpoint must be a folder's path, but got {folder!r:.60}.")
        if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(folder)):  # Path turns "gs://" into "gs:/".
            raise ValueError(
                f"checkpoint must be a local or mounted folder, but got the URL {folder!s:.80}. "
                "Mount the bucket, or save locally and copy the folder there."
            )
        given["checkpoint"] = Path(folder).expanduser().resolve()
    return Arguments(**given)


def scalar(value: Any) -> Any:
    """The Python number in a NumPy or JAX scalar; anything else as it is."""
    is_scalar = isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0
    return value.item() if is_scalar and not has_tracer(value) else value


def is_traced_scalar(value: Any, *kinds: Any) -> bool:
    is_scalar = isinstance(value, jax.core.Tracer) and value.ndim == 0
    return is_scalar and any(jnp.issubdtype(value.dtype, kind) for kind in kinds)


def is_real(value: Any) -> bool:
    return isinstance(value, float | numbers.Real) and not isinstance(value, bool)


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    _refuse_traced(name, value)
    value = scalar(value)
    if not (is_real(value) and least <= value <= most and value % 1 == 0):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        kind = ValueError if is_real(value) else TypeError
        raise kind(f"{name} must be a whole number {bounds}, but got {value!r:.60}.")
    return int(value)


def non_negative(name: str, value: Any, alternatives: str = "") -> Any:
    """A float, which may be traced."""
    if is_traced_scalar(value, jnp.floating, jnp.integer):
        return value
    value = scalar(value)
    if not (is_real(value) and 0 <= value < math.inf):
        kind = ValueError if is_real(value) or isinstance(value, str) else TypeError
        raise kind(f"{name} must be a finite number >= 0{alternatives}, but got {value!r:.60}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    _refuse_traced(name, value)
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but got {value!r:.60}.")
    return bool(value)


def _refuse_traced(name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} cannot be a traced value, as it shapes the compiled code. Give a plain Python "
            "value, or name it in jax.jit's static_argnames."
        )


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, but got {value!r:.60}. Pass it uncalled.")


def _metrics(metrics: Any) -> dict[str, Function]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must be a dict such as {{'mae': f}}, but got {metrics!r:.60}.")
    for name, metric in (metrics or {}).items():
        function(f"metrics[{name!r}]", metric)
        if not isinstance(name, str) or name in ("loss", "validation_loss"):
            raise ValueError(
                f"A metric's name must be text other than 'loss' and 'validation_loss', which "
                f"the history uses, but got {name!r}."
            )
    return dict(metrics or {})
