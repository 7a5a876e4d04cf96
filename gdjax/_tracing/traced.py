"""A user's function, traced for one set of shapes."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from gdjax._tracing.fingerprint import Key, Opaque, equations, fingerprint
from gdjax._types import Function, Leaves, PyTree

_JAX_SPELLINGS = {
    jax.errors.TracerArrayConversionError: (
        "hands a traced value to NumPy. Use jax.numpy instead: jnp.mean for np.mean, and "
        "jnp.asarray(table)[rows] to index a NumPy array"
    ),
    jax.errors.TracerBoolConversionError: (
        "uses a Python `if`, `while`, `max` or `min` on a traced value. Use "
        "jnp.where(condition, a, b), jnp.maximum or jax.lax.cond"
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "selects rows with a boolean mask, whose size is not known in advance. Use "
        "jnp.where(mask, values, 0)"
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses a traced value as a Python integer. Index JAX arrays, and loop with jax.lax.fori_loop"
    ),
    jax.errors.ConcretizationTypeError: (
        "turns a traced value into a Python number, as float(), .item() and the math module do. "
        "Use jax.numpy instead: jnp.exp for math.exp"
    ),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A pytree of the arrays that the function captured, which reach compiled code as arguments."""

    captured: Leaves
    jaxpr: core.Jaxpr = dataclasses.field(metadata={"static": True})
    key: Hashable = dataclasses.field(metadata={"static": True})
    arguments: tuple[PyTree, ...] = dataclasses.field(metadata={"static": True})  # their shapes
    results: Any = dataclasses.field(metadata={"static": True})  # their structure
    # Only an opaque function is kept: it is called anew, and compiled anew on each call.
    opaque: Function | None = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: PyTree) -> Leaves:
        if self.opaque:
            return jax.tree.leaves(self.opaque(*arguments))
        results = jax.core.eval_jaxpr(self.jaxpr, self.captured, *jax.tree.leaves(arguments))
        return list(map(jnp.asarray, results))  # A constant comes back as a Python number.

    def inputs_of(self, results: slice = slice(None)) -> tuple[PyTree, ...]:
        """Shaped like `arguments`: for each array, whether these results may depend on it."""
        needed = set(map(id, self.jaxpr.outvars[results]))
        for eqn in reversed(self.jaxpr.eqns):
            if not needed.isdisjoint(map(id, eqn.outvars)):
                needed.update(map(id, eqn.invars))
        flags = (id(var) in needed for var in self.jaxpr.invars)
        return jax.tree.unflatten(jax.tree.structure(self.arguments), flags)

    @functools.cached_property
    def elements(self) -> int:
        """How many numbers one call computes: a rough measure of its time and memory."""
        return sum(map(_computed, equations(self.jaxpr)))

    @functools.cached_property
    def largest(self) -> int:
        """How many numbers its largest array holds."""
        operands = (var for eqn in equations(self.jaxpr) for var in eqn.invars)
        return max(map(_size, itertools.chain(self.jaxpr.invars, operands)))

    @functools.cached_property
    def calls_python(self) -> bool:
        """Whether it holds a host callback, which `vmap` may refuse."""
        return any("callback" in eqn.primitive.name for eqn in equations(self.jaxpr))

    @functools.cached_property
    def uses_integers(self) -> bool:
        atoms = (x for eqn in equations(self.jaxpr) for x in (*eqn.invars, *eqn.outvars))
        dtypes = {getattr(atom.aval, "dtype", bool) for atom in atoms}
        return any(jnp.issubdtype(dtype, jnp.integer) for dtype in dtypes)

    @functools.cached_property
    def draws_from_rbg(self) -> bool:
        """Under `vmap`, the `rbg` generators draw for every run from the first run's key."""
        draws = (eqn for eqn in equations(self.jaxpr) if eqn.primitive.name.startswith("random_"))
        return any("rbg" in str(var.aval) for eqn in draws for var in eqn.invars)


def traced_in(tree: PyTree) -> list[Traced]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    return [node for node in nodes if isinstance(node, Traced)]


def _computed(eqn: Any) -> int:
    if eqn.primitive.name == "bcoo_dot_general":  # It makes a row of products for each entry.
        return _size(eqn.invars[0]) * math.prod(eqn.outvars[0].aval.shape[1:])
    return sum(map(_size, eqn.outvars))


def _size(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def trace(name: str, function: Function, *arguments: PyTree) -> Traced:
    """Trace `function` afresh, so that it reads today's globals. Errors call it `name`."""
    with advising_on_jax(name):
        closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
    results = jax.tree.structure(shapes)
    # JAX reuses its float32 copy of a NumPy array for as long as anything holds it, even after the
    # array has changed. So nothing here may hold it: a kept exception would keep it alive.
    captured = [np.asarray(x) if isinstance(x, np.ndarray) else x for x in closed.consts]
    # A jaxpr may hold its arrays too, and caches keep it. So it gets only their types.
    jaxpr = core.ClosedJaxpr(closed.jaxpr, list(map(jax.typeof, closed.consts))).jaxpr
    try:
        return Traced(captured, jaxpr, Key(fingerprint(jaxpr)), arguments, results, None)
    except Opaque:
        # Called anew, it would read an outer transformation's values behind that one's back.
        opaque = None if has_tracer(captured) else function
        return Traced(captured, jaxpr, object(), arguments, results, opaque)


def has_tracer(tree: PyTree) -> bool:
    """Whether it holds a value that a JAX transformation around the call has yet to compute."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def advising_on_jax(name: str) -> Iterator[None]:
    try:
        yield
    except tuple(_JAX_SPELLINGS) as error:
        advice = next(text for kind, text in _JAX_SPELLINGS.items() if isinstance(error, kind))
        raise TypeError(f"{name} {advice}.") from error


def shape_of(array: Any, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape if shape is None else shape, array.dtype)


def rows_in(batch: Leaves) -> int:
    return batch[0].shape[0] if batch else 0


def batch_key(batch: Leaves) -> Hashable:
    """Equal for batches that one trace can serve. Keys sort, as a pytree's must."""
    return rows_in(batch), tuple((x.shape, x.dtype.name) for x in jax.tree.leaves(batch))


def bytes_of(shapes: Iterable[jax.ShapeDtypeStruct]) -> int:
    return sum(x.size * x.dtype.itemsize for x in shapes)


def float_shape() -> jax.ShapeDtypeStruct:
    """A Python float's shape: weakly typed, so that it never widens float32 parameters."""
    return jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(float), weak_type=True)
