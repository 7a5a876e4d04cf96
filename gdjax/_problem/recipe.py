"""Traces a function only once if it can be shown to read nothing that has changed.

Tracing takes longer than many small fits. A recipe lists a function's code and the present value
of everything that the code can reach, so equal recipes trace alike. Arrays, objects and unknown
calls have no recipe, and a function that reaches one is traced at every call.
"""

import builtins
import dis
import functools
import math
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from gdjax._cache import Cache
from gdjax._problem.fingerprint import Opaque

Value = TypeVar("Value")

_DEPTH = 32  # A function may refer to itself.
_MOST_PARTS = 256  # Listing a long table would take longer than tracing.
_EMPTY = types.CellType()
_CONSTANTS = {bool, int, float, complex, str, type(None)}

# These depend on their arguments and JAX's settings alone. So do optax's functions.
_MODULES = math, jnp, jnp.linalg, jax.lax, jax.nn, jax.random, jax.scipy.special, jax.tree
_FUNCTIONS = [
    *(abs, all, any, dict, enumerate, float, int, len, list, map, max, min, range, reversed, sum),
    *(tuple, zip, TypeError, ValueError, functools.partial, jax.grad, jax.vmap),
    *(x for m in _MODULES for name, x in vars(m).items() if callable(x) and name[0] != "_"),
]
_PURE = {id(function) for function in _FUNCTIONS} - {id(jnp.load), id(jnp.fromfile)}

_traces: Cache[Any] = Cache(256)


def traced_once(
    trace: Callable[[], Value], inputs: Any, shapes: Hashable, *, optax_only: bool = False
) -> Value:
    """`trace()` must depend on nothing but `inputs`, `shapes` and JAX's settings."""
    try:
        made_of = _recipe(inputs, optax_only, _DEPTH)
    except Opaque:
        return trace()
    settings = tuple(jax.config.values.values()), jax.sharding.get_abstract_mesh()
    return _traces.get((made_of, shapes, settings), trace)


def _recipe(value: Any, optax_only: bool, depth: int) -> Hashable:
    kind: Any = type(value)
    parts: Any
    if kind in _CONSTANTS or isinstance(value, np.dtype | np.number):
        return kind, repr(value)  # Unlike ==, it tells 0.0 from -0.0.
    if id(value) in _PURE:
        return id(value)
    if kind is types.FunctionType:
        cells = [None if cell == _EMPTY else cell.cell_contents for cell in value.__closure__ or ()]
        kind, parts = value.__code__, [*cells, value.__defaults__, value.__kwdefaults__]
        # Not `__module__`, which functools.wraps copies onto a user's wrapper.
        if not _is_optax(value.__globals__.get("__name__", "")):
            if optax_only:
                raise Opaque
            parts += [vars(value), *(_look_up(value, path) for path in _global_paths(kind))]
    elif kind is functools.partial:
        parts = [value.func, value.args, value.keywords, vars(value)]
    elif kind is dict:
        parts = value.items()
    elif kind in (tuple, list) or (isinstance(value, tuple) and _is_optax(kind.__module__)):
        parts = value
    else:
        raise Opaque
    if not depth or len(parts) > _MOST_PARTS:
        raise Opaque
    return kind, *[_recipe(part, optax_only, depth - 1) for part in parts]


def _is_optax(module: str) -> bool:
    return module.startswith("optax.")


@functools.lru_cache(maxsize=256)
def _global_paths(code: types.CodeType) -> list[list[str]]:
    """Each global that the code loads, with the attributes read from it: ["jax", "nn", "relu"]."""
    paths: list[list[str]] = []
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append(path := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
        elif instruction.opcode in dis.hasname:  # It imports, or assigns to a global or attribute.
            raise Opaque
        else:
            path = []
    nested = (inner for inner in code.co_consts if isinstance(inner, types.CodeType))
    return paths + [path for inner in nested for path in _global_paths(inner)]


def _look_up(function: types.FunctionType, path: list[str]) -> Any:
    """Follow `path` through modules. What is missing comes back as an object with no recipe."""
    value = function.__globals__.get(path[0], vars(builtins).get(path[0], _EMPTY))
    for name in path[1:]:
        if type(value) is not types.ModuleType:
            break
        value = vars(value).get(name, _EMPTY)
    return value
