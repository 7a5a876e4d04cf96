"""Finds a column of shape (n, 1) meeting a vector of shape (n,), which silently gives (n, n)."""

import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util

from gdjax._problem.traced import Traced

_JAX = os.path.dirname(jax.__file__) + os.sep

# These keep their operand's values apart from the type or the shape.
_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "convert_element_type"})


class _Operand(NamedTuple):
    shape: tuple[int, ...]  # as the user's code passed it
    source: Hashable  # the array that it is a reshaped view of
    expanded: bool  # whether the user's code added an axis to it


def refuse_accidental_broadcast(
    name: str, traced: Traced, rows: int | None, retrace: Callable[[int], Traced]
) -> None:
    """`rows` is the batch's row count, or None for a function that captured its data."""
    if rows is None:
        sizes = {array.shape[0] for array in traced.captured if array.ndim and len(array) > 1}
        found = {n: _find(traced.jaxpr, n, trust_expanded=True) for n in sizes}
    else:
        found = {rows: _find(traced.jaxpr, rows)}
    for n, places in found.items():
        if places and rows is not None:
            places = _that_follow_the_rows(places, rows, retrace)
        if places:
            raise ValueError(
                f"{name} combines an array of shape ({n}, 1) with one of shape ({n},), which "
                f"broadcasts to ({n}, {n}) and pairs every row with every other, at {min(places)}. "
                "Give predictions and targets the same shape: y.ravel(), or df['target'] for "
                "df[['target']]. If all pairs are meant, write a[:, None] - b[None, :]."
            )


def _that_follow_the_rows(
    places: set[str], rows: int, retrace: Callable[[int], Traced]
) -> set[str]:
    """A layer that happens to be as wide as the batch stops matching at another row count."""
    try:
        other = retrace(rows + 1)
    except (TypeError, ValueError):  # The function is tied to this row count.
        return places if rows > 1 else set()
    return places & _find(other.jaxpr, rows + 1)


def _find(jaxpr: core.Jaxpr, n: int, *, trust_expanded: bool = False) -> set[str]:
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    places = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general" or not _makes_square(eqn, n):
            continue
        operands = [
            _as_passed(atom, eqn, makers)
            for atom in eqn.invars
            if isinstance(atom, core.Var) and not any(core.jaxprs_in_params(eqn.params))
        ]
        columns = [o for o in operands if o.shape == (n, 1) and not (trust_expanded and o.expanded)]
        vectors = [o for o in operands if o.shape == (n,)]
        # An array against itself, as in p[:, None] - p, is meant.
        if any(column.source != vector.source for column in columns for vector in vectors):
            places.add(source_info_util.summarize(eqn.source_info))
    for inner in core.subjaxprs(jaxpr):
        places |= _find(inner, n, trust_expanded=trust_expanded)
    return places


def _makes_square(eqn: core.JaxprEqn, n: int) -> bool:
    return any(getattr(var.aval, "shape", None) == (n, n) for var in eqn.outvars)


def _as_passed(var: Any, user: core.JaxprEqn, makers: dict[Any, core.JaxprEqn]) -> _Operand:
    """Undo the reshapes that jax.numpy made itself, in the same call as the operation."""
    shape, expanded, implicit = var.aval.shape, False, True
    while var in makers and makers[var].primitive.name in _RESHAPES:
        maker = makers[var]
        var = maker.invars[0]
        implicit = implicit and _call_site(maker) == _call_site(user)
        if implicit and maker.primitive.name == "reshape" and var.aval.ndim > 1:
            implicit = False  # A function such as jnp.outer flattened it on purpose.
        if implicit:
            shape = var.aval.shape
        expanded = expanded or len(var.aval.shape) < len(shape)
        if isinstance(var, core.Literal):
            break
    return _Operand(shape, id(var), expanded)


def _call_site(eqn: core.JaxprEqn) -> Hashable:
    """The instruction outside JAX that led to `eqn`; a line and column cannot tell them apart."""
    traceback = eqn.source_info.traceback
    frames: Any = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return next((frame for frame in frames if not frame[0].co_filename.startswith(_JAX)), None)
