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
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from gdjax._cache import Cache
from gdjax._tracing import jax_settings

Value = TypeVar("Value")

_MOST_ENTRIES = 1000  # A longer recipe would be slower than tracing, or never end.
_EMPTY = types.CellType()
_CONSTANTS = {bool, int, float, complex, str, type(None)}

# These depend on their arguments and JAX's settings alone. So do optax's functions.
_MODULES = math, jnp, jnp.linalg, jax.nn, jax.random, jax.scipy.special, jax.tree
_FUNCTIONS = [
    *(abs, all, any, dict, enumerate, float, int, len, list, map, max, min, range, reversed, sum),
    *(tuple, zip, TypeError, ValueError, functools.partial),
    *(jax.grad, jax.lax.stop_gradient, jax.vmap),
    *(x for m in _MODULES for name, x in vars(m).items() if callable(x) and name[0] != "_"),
]
# These read files or, like jax.lax.scan, keep a trace of their argument that may be out of date.
_EXCEPTIONS = jnp.load, jnp.fromfile, jnp.frompyfunc, jnp.piecewise
_PURE = set(map(id, _FUNCTIONS)) - set(map(id, _EXCEPTIONS))

_traces: Cache[Any] = Cache(256)


class _NoRecipe(Exception):
    """The value can reach something that may have changed unseen."""


def traced_once(
    trace: Callable[[], Value], inputs: Any, shapes: Hashable, *, optax_only: bool = False
) -> Value:
    """`trace()` must depend on nothing but `inputs`, `shapes` and JAX's settings."""
    try:
        recipe = _recipe(inputs, optax_only)
    except _NoRecipe:
        recipe = None  # Tracing here would chain this exception to the user's own errors.
    if recipe is None:
        return trace()
    return _traces.get((recipe, shapes, jax_settings.present()), trace)


def _recipe(inputs: Any, optax_only: bool) -> Hashable:
    entries: list[Hashable] = []
    pending = [inputs]
    while pending:
        label, parts = _take_apart(pending.pop(), optax_only)
        if len(entries) + len(pending) + len(parts) > _MOST_ENTRIES:
            raise _NoRecipe
        entries.append((label, len(parts)))
        pending.extend(parts)
    return tuple(entries)


def _take_apart(value: Any, optax_only: bool) -> tuple[Hashable, Collection[Any]]:
    """What `value` is, and the values that it holds or reads."""
    kind: Any = type(value)
    if kind in _CONSTANTS or isinstance(value, np.dtype | np.number):
        return (kind, repr(value)), ()  # Unlike ==, it tells 0.0 from -0.0.
    if id(value) in _PURE:
        return id(value), ()
    if kind is dict:
        return kind, value.items()
    if kind in (tuple, list) or (isinstance(value, tuple) and kind.__module__.startswith("optax.")):
        return kind, value
    if kind is functools.partial:
        return kind, [value.func, value.args, value.keywords, vars(value)]
    if kind is types.FunctionType:
        cells = [None if cell == _EMPTY else cell.cell_contents for cell in value.__closure__ or ()]
        held = [*cells, value.__defaults__, value.__kwdefaults__]
        if is_optax(value):
            return value.__code__, held
        if not optax_only:
            read = [_look_up(value, path) for path in _global_paths(value.__code__)]
            return value.__code__, [*held, vars(value), *read]
    raise _NoRecipe


def is_optax(function: types.FunctionType) -> bool:
    # Not `__module__`, which functools.wraps copies onto a user's wrapper.
    return function.__globals__.get("__name__", "").startswith("optax.")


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
            raise _NoRecipe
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
