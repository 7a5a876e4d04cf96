"""A user's function, traced for one set of shapes."""

import dataclasses
import itertools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from gdjax._problem.fingerprint import Opaque, equations, fingerprint
from gdjax._types import Function, Leaves, PyTree

# These pick or rearrange an array's entries, and change none.
_SELECTIONS = frozenset(
    {"broadcast_in_dim", "dynamic_slice", "gather", "reshape", "slice", "squeeze", "transpose"}
)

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

    @property
    def elements(self) -> int:
        """How many numbers one call computes: a rough measure of its time and memory."""
        return sum(_size(var) for eqn in equations(self.jaxpr) for var in eqn.outvars)

    @property
    def largest(self) -> int:
        """How many numbers its largest array holds."""
        operands = (var for eqn in equations(self.jaxpr) for var in eqn.invars)
        return max(map(_size, itertools.chain(self.jaxpr.invars, operands)))

    @property
    def calls_python(self) -> bool:
        """Whether it holds a host callback, which `vmap` may refuse."""
        return any("callback" in eqn.primitive.name for eqn in equations(self.jaxpr))

    def reads_as_float(self, position: int) -> bool:
        """Whether the integer array at this flat position becomes floats before any arithmetic."""
        return _becomes_float(self.jaxpr, {self.jaxpr.invars[position]})


def _size(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def _becomes_float(jaxpr: core.Jaxpr, integers: set[Any]) -> bool:
    for eqn in jaxpr.eqns:
        reads = [isinstance(atom, core.Var) and atom in integers for atom in eqn.invars]
        name = eqn.primitive.name
        if name == "jit" and any(reads):
            inner = eqn.params["jaxpr"].jaxpr
            if _becomes_float(inner, set(itertools.compress(inner.invars, reads))):
                return True
        elif name in _SELECTIONS and reads[0]:
            integers.update(eqn.outvars)
        elif name in ("convert_element_type", "dot_general") and any(reads):
            result: Any = eqn.outvars[0].aval
            if jnp.issubdtype(result.dtype, jnp.floating):
                return True
    return False


def trace(name: str, function: Function, *arguments: PyTree) -> Traced:
    """Trace `function` afresh, so that it reads today's globals. Errors call it `name`."""
    try:
        closed = jax.make_jaxpr(lambda *fresh: function(*fresh))(*arguments)
    except tuple(_JAX_SPELLINGS) as error:
        advice = next(text for kind, text in _JAX_SPELLINGS.items() if isinstance(error, kind))
        raise TypeError(f"{name} {advice}.") from error
    try:
        return Traced(list(closed.consts), closed.jaxpr, fingerprint(closed.jaxpr), None)
    except Opaque:
        return Traced([], closed.jaxpr, object(), function)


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
