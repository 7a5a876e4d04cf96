"""Identifies a traced program by what it computes, so that compiled code can be found again.

Equal fingerprints mean equal values and equal derivatives. Anything unknown is a miss.
"""

import enum
import functools
import hashlib
import inspect
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core
from jax.scipy.special import xlogy

from gdjax._tracing import keys


class Opaque(Exception):
    """The program holds something that cannot be compared with another program's."""


class Key(tuple[Hashable, ...]):
    """A fingerprint that is hashed only once, as several caches are asked for it."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()


# An inner `jit` hands back the same jaxpr on every trace, so each is read once.
_inner_programs: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()

# The fields that hold a custom derivative rule, which JAX has not traced yet.
_RULE_FIELDS = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})

# The formulas in these functions' modules have fixed rules, which would be slow to trace.
_FORMULAS: list[Any] = [jax.nn.relu, jax.nn.logsumexp, xlogy, optax.losses.hinge_loss]
_FIXED_RULES = frozenset(
    (inspect.getfile(inspect.unwrap(function.fun)), function.fun.__name__)
    for module in map(inspect.getmodule, map(inspect.unwrap, _FORMULAS))
    for function in vars(module).values()
    if isinstance(function, jax.custom_jvp)
)


def fingerprint(jaxpr: core.Jaxpr, *, rules: bool = True) -> tuple[Hashable, ...]:
    """The structure of `jaxpr`, with the shapes but not the values of the arrays it captured."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {var: number for number, var in enumerate(inputs)}

    def read(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, _contents(atom.val)
        return numbers[atom]

    steps = []
    for eqn in jaxpr.eqns:
        fields = {name: value for name, value in eqn.params.items() if name not in _RULE_FIELDS}
        has_rule = rules and len(fields) < len(eqn.params) and not _has_fixed_rule(eqn)
        rule = _derivative(jaxpr, eqn) if has_rule else None
        if eqn.primitive.name == "jit":
            del fields["name"]
        operands = tuple(map(read, eqn.invars))
        steps.append((eqn.primitive, eqn.ctx, operands, _freeze(fields, rules), rule))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return tuple(var.aval for var in inputs), tuple(steps), tuple(map(read, jaxpr.outvars))


def _fingerprint_with_arrays(closed: core.ClosedJaxpr, *, rules: bool = True) -> Hashable:
    """For a program whose captured arrays are compiled in, so that their values count too."""
    return fingerprint(closed.jaxpr, rules=rules), tuple(map(_contents, closed.consts))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation, those of inner programs included."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations(inner)


def _freeze(value: Any, rules: bool) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        if not rules:
            return _fingerprint_with_arrays(value, rules=False)
        if value not in _inner_programs:
            _inner_programs[value] = _fingerprint_with_arrays(value)
        return _inner_programs[value]
    if isinstance(value, core.Jaxpr):
        return fingerprint(value, rules=rules)
    if isinstance(value, dict):
        return tuple((name, _freeze(item, rules)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(_freeze(item, rules) for item in value)
    if isinstance(value, np.ndarray | jax.Array):
        return _contents(value)
    try:
        hash(value)
    except TypeError as error:
        raise Opaque from error
    return type(value).__name__, value


def _contents(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        raise Opaque
    if np.ndim(array) or isinstance(array, jax.Array):
        return array.dtype, array.shape, digest([array])
    array = np.asarray(array)
    return array.dtype, array.shape, array.tobytes()


def digest(arrays: Iterable[Any]) -> str:
    state = hashlib.sha256()
    for array in arrays:
        array = keys.unwrapped(array) if isinstance(array, jax.Array) else array
        state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


def _has_fixed_rule(eqn: core.JaxprEqn) -> bool:
    primal = eqn.params["call_jaxpr"].jaxpr
    origin = primal.debug_info.func_filename, primal.debug_info.func_name
    # A user's rule wrapped around such a function takes its name, but nests its call.
    return origin in _FIXED_RULES and all(
        _RULE_FIELDS.isdisjoint(inner.params) for inner in equations(primal)
    )


def _derivative(jaxpr: core.Jaxpr, eqn: core.JaxprEqn) -> Hashable:
    """Trace the backward pass of one call, which runs its custom rule."""
    inputs: list[Any] = [core.Var(atom.aval) for atom in eqn.invars]
    outputs = [core.Var(var.aval) for var in eqn.outvars]
    call = jaxpr.replace(
        constvars=[],
        invars=inputs,
        outvars=outputs,
        eqns=[eqn.replace(invars=inputs, outvars=outputs)],
        debug_info=eqn.params["call_jaxpr"].jaxpr.debug_info,
    )
    closed_over = eqn.params["num_consts"]

    def backward(arguments: list[Any], cotangents: list[Any]) -> Any:
        def forward(*free: Any) -> list[Any]:
            return _inexact(jax.core.eval_jaxpr(call, [], *arguments[:closed_over], *free))

        values, pull_back = jax.vjp(forward, *arguments[closed_over:])
        return values, _inexact(pull_back(_inexact(cotangents)))

    try:
        traced = jax.make_jaxpr(backward)([v.aval for v in inputs], [v.aval for v in outputs])
    except Exception as error:
        raise Opaque from error
    return _fingerprint_with_arrays(traced, rules=False)


def _inexact(arrays: Any) -> list[Any]:
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]


def portable(key: Any) -> Any:
    """A fingerprint as JSON values that are the same in every process and on every device."""
    if isinstance(key, tuple):
        is_precision = len(key) == 2 and isinstance(key[0], str) and key[0] == "precision"
        return None if is_precision else list(map(portable, key))
    if isinstance(key, core.Primitive | np.dtype | enum.Enum):
        return key.name
    if isinstance(key, jax.core.ShapedArray):
        return [key.dtype.name, key.shape]
    if isinstance(key, bytes):
        return key.hex()
    if isinstance(key, np.generic):
        return portable(key.tobytes())
    if isinstance(key, int | float | str | None):
        return key
    # Of a function or any other object, only the name outlasts a process.
    return getattr(key, "__qualname__", type(key).__qualname__)
