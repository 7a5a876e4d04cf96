"""A user's function, traced for one set of shapes."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax.extend import core

from gdjax._problem.fingerprint import Opaque, equations, fingerprint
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
    # Only an opaque function is kept: it is called anew, and compiled anew on each call.
    opaque: Function | None = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: PyTree) -> Leaves:
        if self.opaque:
            return jax.tree.leaves(self.opaque(*arguments))
        return jax.core.eval_jaxpr(self.jaxpr, self.captured, *jax.tree.leaves(arguments))

    @functools.cached_property
    def elements(self) -> int:
        """How many numbers one call computes: a rough measure of its time and memory."""
        return sum(_size(var) for eqn in equations(self.jaxpr) for var in eqn.outvars)

    @functools.cached_property
    def largest(self) -> int:
        """How many numbers its largest array holds."""
        operands = (var for eqn in equations(self.jaxpr) for var in eqn.invars)
        return max(map(_size, itertools.chain(self.jaxpr.invars, operands)))

    @functools.cached_property
    def calls_python(self) -> bool:
        """Whether it holds a host callback, which `vmap` may refuse."""
        return any("callback" in eqn.primitive.name for eqn in equations(self.jaxpr))


def _size(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def trace(name: str, function: Function, *arguments: PyTree) -> Traced:
    """Trace `function` afresh, so that it reads today's globals. Errors call it `name`."""
    with advising_on_jax(name):
        closed = jax.make_jaxpr(lambda *fresh: function(*fresh))(*arguments)
    try:
        return Traced(list(closed.consts), closed.jaxpr, fingerprint(closed.jaxpr), None)
    except Opaque:
        return Traced([], closed.jaxpr, object(), function)


@contextlib.contextmanager
def advising_on_jax(name: str) -> Iterator[None]:
    try:
        yield
    except tuple(_JAX_SPELLINGS) as error:
        advice = next(text for kind, text in _JAX_SPELLINGS.items() if isinstance(error, kind))
        raise TypeError(f"{name} {advice}.") from error


def shape_of(array: Any, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape if shape is None else shape, array.dtype)


def float_shape() -> jax.ShapeDtypeStruct:
    """A Python float's shape: weakly typed, so that it never widens float32 parameters."""
    return jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(float), weak_type=True)


def refuse_transformations(verb: str) -> None:
    with jax.core.eval_context():
        untransformed = core.get_opaque_trace_state()
    if core.get_opaque_trace_state() != untransformed:
        raise TypeError(
            f"gd.{verb} cannot be called inside jax.jit, jax.vmap or jax.grad: it compiles its own "
            "code. To run many rates, starts or data sets at once, use gd.sweep."
        )
