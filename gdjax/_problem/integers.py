"""Finds integer data that fit JAX's types, but that the loss would round or overflow."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from gdjax._problem import columns
from gdjax._problem.source import Source, stacked
from gdjax._problem.traced import Traced

_KEEP_ALL_ENTRIES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
_PICK_ENTRIES = frozenset({"dynamic_slice", "gather", "slice"})


class _Use(NamedTuple):
    """What a value in the loss is, in terms of an integer array."""

    power: int = 1
    whole: bool = True  # whether it covers every entry
    as_float: bool = False


def refuse_ruined_integers(sources: Sequence[Source], loss: Traced, first_position: int) -> None:
    for leaf, array in enumerate(sources[0].arrays):
        if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.size:
            start = {loss.jaxpr.invars[first_position + leaf]: _Use()}
            _check(sources, leaf, list(_uses(loss.jaxpr, start)))


def _check(sources: Sequence[Source], leaf: int, uses: list[_Use]) -> None:
    arrays = [source.arrays[leaf] for source in sources]
    # Timestamps fit in int32, but not in the float32 that a loss may turn them into.
    if arrays[0].itemsize > 2 and any(use.as_float for use in uses):
        columns.refuse_too_fine(*stacked(sources, leaf))
    if (power := max((use.power for use in uses if use.whole), default=1)) > 1:
        limits = np.iinfo(columns.device_dtype(arrays[0]))
        for source, array in zip(sources, arrays, strict=True):
            largest = max(int(array.min()), int(array.max()), key=abs)
            if not limits.min <= largest**power <= limits.max:
                raise ValueError(
                    f"{source.label(leaf).name} holds the integer {largest}, and the loss raises "
                    f"it to the power {power}, which does not fit in {limits.dtype}. Convert it "
                    "with .astype(float)."
                )


def _uses(jaxpr: core.Jaxpr, known: dict[Any, _Use]) -> Iterator[_Use]:
    """Follows the array only while its size is certain, so that no right loss is refused."""
    for eqn in jaxpr.eqns:
        read = [known.get(atom) if isinstance(atom, core.Var) else None for atom in eqn.invars]
        if not any(read):
            continue
        if eqn.primitive.name == "jit":
            inner = eqn.params["jaxpr"].jaxpr
            pairs = zip(inner.invars, read, strict=True)
            yield from _uses(inner, {var: use for var, use in pairs if use})
        elif use := _after(eqn, read):
            yield use
            if not use.as_float:
                known[eqn.outvars[0]] = use


def _after(eqn: Any, read: list[_Use | None]) -> _Use | None:
    name, first = eqn.primitive.name, read[0]
    if name in ("convert_element_type", "dot_general"):
        is_float = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
        return _Use(as_float=True) if is_float else None
    if first is None:
        return None
    if name in _KEEP_ALL_ENTRIES or name in _PICK_ENTRIES:
        return first._replace(whole=first.whole and name in _KEEP_ALL_ENTRIES)
    if name in ("integer_pow", "square"):
        return first._replace(power=first.power * eqn.params.get("y", 2))
    if name == "mul" and (second := read[1]):
        return _Use(first.power + second.power, first.whole and second.whole)
    return None
