"""Runs a function with its hazards watched, to learn whether one occurs and whether it matters.

Each hazard has a dial. Turning it changes what a bad index reads, or what a wrapped integer is. If
the function's value does not respond, the function masks it out. Turning it backwards clears the
NaN that some lookups fill in.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from gdjax._problem.guards.ranges import SUMS, Hazard, indexed_sizes
from gdjax._tracing.flow import CALLS, Place, inner_programs, scan_parts
from gdjax._tracing.traced import Traced
from gdjax._types import Leaves, PyTree

# UNKNOWN: the value is not finite for some other reason.
HARMLESS, UNKNOWN, MATTERS = range(3)


class Incident(NamedTuple):
    occurs: Any
    value: Any  # the bad index, or the integer that went into an overflow
    size: Any  # of the table


def rehearse(
    function: Traced,
    hazards: Sequence[Hazard],
    arguments: Sequence[PyTree],
    chosen: jax.Array,
    *,
    slopes: bool,
) -> tuple[list[Incident], jax.Array]:
    """What occurs at each hazard, and whether those that are `chosen` matter.

    With `slopes`, derivatives also find a response that is too small for the value's precision.
    """

    def run(dials: jax.Array) -> tuple[jax.Array, dict[int, Incident]]:
        inputs = jax.tree.leaves(arguments)
        results, incidents = _Run(hazards, dials).program(function.jaxpr, function.captured, inputs)
        return results[0], incidents

    off = jnp.zeros(len(hazards))
    _, seen = run(off)
    incidents = [seen.get(number, Incident(False, 0, 0)) for number in range(len(hazards))]
    occurs = chosen & jnp.array([incident.occurs for incident in incidents])

    def judge() -> jax.Array:
        def value(dials: jax.Array) -> jax.Array:
            return run(dials)[0]

        # One loop computes both, so that equal values are equal to the last bit.
        usual, changed = jax.lax.map(value, jnp.stack([off, off + occurs]))
        responds = usual != changed
        if slopes:
            responds |= (jnp.abs(jax.grad(value)(off)) > 0).any(where=occurs)
        return jax.lax.cond(
            jnp.isfinite(usual),
            lambda: jnp.where(responds, MATTERS, HARMLESS),
            lambda: jnp.where(jnp.isfinite(value(off - occurs)), MATTERS, UNKNOWN),
        )

    return incidents, jax.lax.cond(occurs.any(), judge, lambda: jnp.asarray(HARMLESS))


class _Run:
    def __init__(self, hazards: Sequence[Hazard], dials: jax.Array) -> None:
        self.hazards, self.dials = hazards, dials
        self.numbers = {hazard.place: number for number, hazard in enumerate(hazards)}
        self.from_end = {place for hazard in hazards for place in hazard.from_end}
        places = *self.numbers, *self.from_end
        self.on_the_way = {place[:length] for place in places for length in range(len(place) + 1)}

    def program(
        self, jaxpr: core.Jaxpr, captured: Sequence[Any], inputs: Sequence[Any], place: Place = ()
    ) -> tuple[Leaves, dict[int, Incident]]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*captured, *inputs], strict=True))
        incidents: dict[int, Incident] = {}

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for number, eqn in enumerate(jaxpr.eqns):
            if eqn.outvars:  # The others only print.
                results, seen = self._equation(eqn, list(map(read, eqn.invars)), (*place, number))
                values.update(zip(eqn.outvars, results, strict=True))
                incidents |= seen
        return list(map(read, jaxpr.outvars)), incidents

    def _equation(self, eqn: Any, operands: Leaves, place: Place) -> tuple[Leaves, dict[int, Any]]:
        name = eqn.primitive.name
        if place in self.numbers:
            number = self.numbers[place]
            hazard = self.hazards[number]
            usual, changed, incident = _WATCHES[hazard.kind](
                hazard, eqn, *map(jnp.asarray, operands)
            )
            return [_turn(self.dials[number], usual, changed)], {number: incident}
        if place in self.from_end:
            return [operands[1]], {}  # The hazard that follows has to see the negative index.
        if place not in self.on_the_way or name not in (*CALLS, "scan", "cond"):
            return _bind(eqn, *operands), {}
        if name == "scan":
            return self._scan(eqn, operands, place)
        if name == "cond":
            return self._cond(eqn, operands, place)
        return self.program(*inner_programs(eqn)[0], operands, place)

    def _scan(self, eqn: Any, operands: Leaves, place: Place) -> tuple[Leaves, dict[int, Any]]:
        constants, start, scanned = (operands[part] for part in scan_parts(eqn))

        def step(carry: Leaves, slices: Leaves) -> Any:
            inputs = [*constants, *carry, *slices]
            results, incidents = self.program(*inner_programs(eqn)[0], inputs, place)
            return results[: len(carry)], (results[len(carry) :], incidents)

        length, reverse = eqn.params["length"], eqn.params["reverse"]
        carry, (stacked, incidents) = jax.lax.scan(step, start, scanned, length, reverse)
        return [*carry, *stacked], {number: _first(*x) for number, x in incidents.items()}

    def _cond(self, eqn: Any, operands: Leaves, place: Place) -> tuple[Leaves, dict[int, Any]]:
        branches = [
            functools.partial(self.program, *program, operands[1:], (*place, number))
            for number, program in enumerate(inner_programs(eqn))
        ]
        incidents = {
            number: incident._replace(occurs=incident.occurs & (operands[0] == chosen))
            for chosen, branch in enumerate(branches)
            for number, incident in branch()[1].items()
        }
        return jax.lax.switch(operands[0], [lambda f=f: f()[0] for f in branches]), incidents


def _bind(eqn: Any, *operands: Any, **changes: Any) -> Leaves:
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    results = eqn.primitive.bind(*operands, **params)
    return results if eqn.primitive.multiple_results else [results]


def _turn(dial: jax.Array, usual: jax.Array, changed: jax.Array) -> jax.Array:
    if not jnp.issubdtype(usual.dtype, jnp.inexact):
        return jnp.where(dial > 0, changed, usual)
    turned = usual + jnp.where(dial < 0, 0, dial).astype(usual.dtype) * jnp.nan_to_num(
        changed - usual
    )
    return jnp.where((dial < 0) & jnp.isnan(usual), 1, turned)


def _first(is_bad: Any, values: Any, sizes: Any) -> Incident:
    is_bad, values, sizes = (x.ravel() for x in jnp.broadcast_arrays(is_bad, values, sizes))
    position = is_bad.argmax()
    return Incident(is_bad.any(), values[position], sizes[position])


def _inspect(hazard: Hazard, eqn: Any, vectors: jax.Array) -> tuple[Any, Any, Any, Incident]:
    """For vectors of indices: what JAX makes of them, which count from the end, which miss."""
    sizes = np.array(indexed_sizes(eqn), np.int32)
    wrapped = jnp.where((vectors < 0) & bool(hazard.from_end), vectors + sizes, vectors)
    is_wrapped = (vectors < 0) & (wrapped >= 0)
    misses = ((wrapped < 0) & (hazard.kind == "lookup")) | (wrapped >= sizes)
    misses &= hazard.checks_high
    incident = _first(is_wrapped | misses, vectors, sizes)
    return wrapped, is_wrapped.any(-1, keepdims=True), misses.any(-1, keepdims=True), incident


def _watch_lookup(hazard: Hazard, eqn: Any, table: jax.Array, *indices: jax.Array) -> Any:
    is_gather = eqn.primitive.name == "gather"
    vectors = indices[0] if is_gather else jnp.stack(indices)
    wrapped, is_wrapped, misses, incident = _inspect(hazard, eqn, vectors)
    (read,) = _bind(eqn, table, *([wrapped] if is_gather else wrapped))

    def spread(flags: jax.Array) -> jax.Array:
        """From a flag for each vector of indices to one for each entry read."""
        if not is_gather:
            return flags[0]
        outside = jnp.where(flags, -1, jnp.zeros(wrapped.shape, jnp.int32))
        mode = jax.lax.GatherScatterMode.FILL_OR_DROP
        return _bind(eqn, jnp.zeros(table.shape, bool), outside, mode=mode, fill_value=True)[0]

    # A last row of zeros is there for -1 to read.
    is_bad = spread(misses) | (spread(is_wrapped) & (read != 0))
    other = jnp.where(read == 0, 1, read / 2 if jnp.issubdtype(read.dtype, jnp.inexact) else 0)
    return read, jnp.where(is_bad, other.astype(read.dtype), read), incident


def _watch_scatter(hazard: Hazard, eqn: Any, table: Any, vectors: Any, updates: Any) -> Any:
    wrapped, is_wrapped, misses, incident = _inspect(hazard, eqn, vectors)
    inside = jnp.minimum(wrapped, np.array(indexed_sizes(eqn), np.int32) - 1)
    choices = jnp.where(is_wrapped, vectors, wrapped), jnp.where(misses, inside, wrapped)
    mode = jax.lax.GatherScatterMode.FILL_OR_DROP
    return *(_bind(eqn, table, x, updates, mode=mode)[0] for x in choices), incident


def _watch_one_hot(hazard: Hazard, eqn: Any, labels: jax.Array) -> Any:
    (classes,) = indexed_sizes(eqn)
    is_bad = labels.astype(float) >= classes
    (usual,), (changed,) = _bind(eqn, labels), _bind(eqn, jnp.where(is_bad, 0, labels))
    return usual, changed, _first(is_bad, labels, classes)


def _watch_overflow(hazard: Hazard, eqn: Any, *operands: jax.Array) -> Any:
    (result,) = _bind(eqn, *operands)
    floats = [x.astype(float) for x in operands]
    dtypes = {name: floats[0].dtype for name, x in eqn.params.items() if isinstance(x, np.dtype)}
    is_shift = eqn.primitive.name == "shift_left"
    exact = floats[0] * 2 ** floats[1] if is_shift else _bind(eqn, *floats, **dtypes)[0]
    fits = jnp.iinfo(result.dtype)
    if jnp.issubdtype(operands[0].dtype, jnp.inexact):
        is_bad = ~((exact > fits.min - 1.0) & (exact < fits.max + 1.0))
    else:  # Floats round, but wrapping moves a number much further.
        is_bad = jnp.abs(exact - result) >= 2.0 ** (8 * result.itemsize - 1)
    given = exact if eqn.primitive.name in SUMS else max(operands, key=jnp.size)
    changed = jnp.where(is_bad, result ^ np.array(fits.max // 3, result.dtype), result)
    return result, changed, _first(is_bad, given, 0)


_WATCHES: dict[str, Any] = {
    "lookup": _watch_lookup,
    "scatter": _watch_scatter,
    "one_hot": _watch_one_hot,
    "overflow": _watch_overflow,
}
