"""Describes values made only of optax's code and plain constants, which need tracing only once.

Tracing an optimizer costs several times more than tracing a loss. optax's functions read no
mutable state, so their code and what they closed over decide what they compute.
"""

import functools
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from gdjax._problem.fingerprint import Opaque

_DEPTH = 32  # A closure may refer to itself.
_EMPTY = types.CellType()


def recipe(value: Any, depth: int = 0) -> Hashable:
    """Raises Opaque on meeting a user's code or an array."""
    kind: Any
    parts: Any
    if isinstance(value, int | float | str | np.dtype | np.number | None):
        return type(value).__name__, value
    if isinstance(value, types.FunctionType) and _is_optax(value):
        cells = [None if cell == _EMPTY else cell.cell_contents for cell in value.__closure__ or ()]
        kind, parts = value.__code__, [*cells, value.__defaults__, value.__kwdefaults__]
    elif type(value) is functools.partial:
        kind, parts = type(value), [value.func, value.args, value.keywords]
    elif isinstance(value, dict | tuple | list):
        kind, parts = type(value), value.items() if isinstance(value, dict) else value
    else:
        raise Opaque
    if depth > _DEPTH:
        raise Opaque
    return kind, *(recipe(part, depth + 1) for part in parts)


def _is_optax(function: types.FunctionType) -> bool:
    # Not `__module__`, which functools.wraps copies onto a user's wrapper.
    return function.__globals__.get("__name__", "").startswith("optax.")
