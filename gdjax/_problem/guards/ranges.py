"""Finds the hazards in a traced function: where an index may miss its table, or an integer wrap.

It follows the lowest and highest value of each integer from the data on, and compiles nothing. A
hazard may prove harmless, which `rehearsal.py` finds out.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._data.columns import is_sparse
from gdjax._data.source import pieces
from gdjax._tracing.flow import Flow, Place
from gdjax._tracing.traced import Traced, has_tracer

Limits = tuple[Any, Any]
_UNLIMITED = -math.inf, math.inf

# Their results are entries of their first operand.
_COPIES = frozenset(
    {"broadcast_in_dim", "copy", "reshape", "squeeze", "stop_gradient", "transpose"}
)
_PICKS = frozenset(
    {"dynamic_slice", "gather", "reduce_max", "reduce_min", "rev", "slice", "split", "unstack"}
)
_JOINS = frozenset({"concatenate", "pad", "select_n", "stack"})
# Their extremes lie at the operands' extremes, or at zero.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": lambda a, b: a + b,
    "clamp": lambda low, x, high: min(max(low, x), high),
    "max": max,
    "min": min,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "shift_left": lambda a, b: a << min(max(b, 0), 64),
    "square": lambda a: a * a,
    "sub": lambda a, b: a - b,
}
SUMS = frozenset({"cumprod", "cumsum", "dot_general", "reduce_prod", "reduce_sum"})
# Hashes and random keys wrap on purpose.
_HASHES = frozenset(
    {"and", "bitcast_convert_type", "or", "random_fold_in", "random_seed", "rem", "xor"}
    | {"shift_right_arithmetic", "shift_right_logical"}
)


class Origin(NamedTuple):
    """An array that the function reads."""

    leaf: int | None  # its position in the data, or None if it was captured
    array: Any  # the rows of all data sets, if there are several


class Hazard(NamedTuple):
    kind: str  # "lookup", "scatter", "one_hot" or "overflow"
    place: Place
    from_end: frozenset[Place]  # where negative indices are counted from the end, on their way
    checks_high: bool  # whether an index past the end is a mistake
    eqn: Any
    origins: frozenset[int]
    line: str


@dataclasses.dataclass(frozen=True, eq=False)
class _Range:
    find_limits: Callable[[], Limits]  # Reading the data is put off until it is needed.
    origins: frozenset[int] = frozenset()  # positions in `Hazards.origins`
    view: Any = None  # the part of its origin that holds the same numbers
    maker: tuple[str, Sequence[_Range | None]] = "", ()
    columns: Sequence[_Range | None] = ()  # if it was joined along its last axis
    wraps: frozenset[Place] = frozenset()  # hazards that count once this value is used
    from_end: frozenset[Place] = frozenset()

    @functools.cached_property
    def limits(self) -> Limits:
        return self.find_limits()


def _between(low: Any, high: Any, **fields: Any) -> _Range:
    return _Range(lambda: (low, high), **fields)


def _extremes(array: Any) -> Limits:
    if has_tracer(array):  # It may hold any number of its type.
        is_integer = jnp.issubdtype(array.dtype, jnp.integer)
        return (
            (jnp.iinfo(array.dtype).min, jnp.iinfo(array.dtype).max) if is_integer else _UNLIMITED
        )
    with jax.core.eval_context():  # A transformation would trace the slicing of a JAX array.
        parts = (part for _, part in pieces(array) if part.size)
        found = [x.item() for part in parts for x in (part.min(), part.max())]
    return _UNLIMITED if np.isnan(found).any() else (min(found, default=0), max(found, default=0))


def _is_integer(atom: Any) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.integer)


def _is_key(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jax.dtypes.extended)


def indexed_sizes(eqn: Any) -> list[int]:
    """For each index of a lookup or a scatter, how many values it can take."""
    shape, name = eqn.invars[0].aval.shape, eqn.primitive.name
    if name == "jit":
        return [eqn.outvars[0].aval.size // max(1, eqn.invars[0].aval.size)]
    numbers = eqn.params.get("dimension_numbers")
    if name.startswith("scatter"):
        return [shape[axis] for axis in numbers.scatter_dims_to_operand_dims]
    axes = numbers.start_index_map if name == "gather" else range(len(shape))
    # A longer window is moved back inside on purpose.
    windows = eqn.params["slice_sizes"]
    return [shape[axis] if windows[axis] == 1 else np.iinfo(np.int32).max for axis in axes]


class Hazards(Flow[_Range]):
    def __init__(self, function: Traced, data: Sequence[Any]) -> None:
        """`data` has an array for each of a batch's, with rows along its first axis."""
        super().__init__()
        self.found: dict[Place, Hazard] = {}
        self.origins: list[Origin] = []
        self.as_floats: set[int] = set()  # the data's integer arrays that are turned into floats
        self._overflows: dict[Place, Hazard] = {}
        params: list[_Range | None] = [None] * len(function.arguments[0])
        batch: list[_Range | None] = []
        for leaf, (array, shape) in enumerate(zip(data, function.arguments[1], strict=True)):
            batch += [None, None] if is_sparse(shape) else [self._read(Origin(leaf, array))]
        self.follow(function.jaxpr, function.captured, [*params, *batch])

    def constant(self, value: Any, *, captured: bool) -> _Range | None:
        if jnp.issubdtype(jnp.result_type(value), jax.dtypes.extended) or jnp.iscomplexobj(value):
            return None
        if has_tracer(value) or (captured and np.ndim(value)):
            return self._read(Origin(None, value))
        return _Range(lambda: (np.asarray(value).item(),) * 2)

    def enters(self, eqn: Any) -> bool:
        return eqn.params.get("name") not in ("_one_hot", "searchsorted")

    def apply(self, eqn: Any, operands: list[_Range | None], place: Place) -> _Range | None:
        name = eqn.primitive.name
        if name == "select_n" and (index := self._counted_from_end(operands, place)):
            return index
        is_indexing = name in ("gather", "dynamic_slice") or name.startswith("scatter")
        if (is_indexing and not _is_key(eqn.invars[0])) or eqn.params.get("name") == "_one_hot":
            self._check_indices(eqn, operands, place)
        known = [x for x in operands if x]
        origins = frozenset().union(*(x.origins for x in known))
        wraps = frozenset().union(*(x.wraps for x in known))
        result = self._result(eqn, operands, origins) if eqn.outvars else None
        if not (result and _is_integer(eqn.outvars[0])) or name in ("gather", "dynamic_slice"):
            if name not in _HASHES:
                self.found |= {place: self._overflows[place] for place in wraps}
            wraps = frozenset()
        if result is None:
            return None
        result = dataclasses.replace(result, maker=(name, operands))
        if not _is_integer(eqn.outvars[0]) or name in _HASHES:
            return result
        fits = jnp.iinfo(eqn.outvars[0].aval.dtype)
        is_computed = name not in _COPIES | _PICKS | _JOINS and not _widens(eqn)
        if is_computed and not fits.min <= result.limits[0] <= result.limits[1] <= fits.max:
            self._overflows[place] = Hazard(
                "overflow", place, frozenset(), True, eqn, origins, self.line
            )
            return _between(
                fits.min, fits.max, origins=origins, maker=result.maker, wraps=wraps | {place}
            )
        return dataclasses.replace(result, wraps=wraps)

    def _read(self, origin: Origin) -> _Range:
        self.origins.append(origin)
        return self._view(origin.array, frozenset({len(self.origins) - 1}))

    def _view(self, array: Any, origins: frozenset[int]) -> _Range:
        return _Range(lambda: _extremes(array), origins, array)

    def _result(self, eqn: Any, operands: list[Any], origins: frozenset[int]) -> _Range | None:
        name, result, first = eqn.primitive.name, eqn.outvars[0], operands[0] if operands else None
        dtype = getattr(result.aval, "dtype", bool)
        if name in ("convert_element_type", "dot_general") and jnp.issubdtype(dtype, jnp.floating):
            for operand, atom in zip(operands, eqn.invars, strict=True):
                if operand and operand.view is not None and _is_integer(atom):
                    self.as_floats |= operand.origins
        if dtype == np.bool_:
            return _between(0, 1, origins=origins)
        if eqn.params.get("name") == "searchsorted":
            return _between(0, eqn.invars[0].aval.shape[-1], origins=origins)
        if name in ("iota", "argmax", "argmin"):
            axis = eqn.params["dimension"] if name == "iota" else eqn.params["axes"][0]
            return _between(0, (eqn.invars or eqn.outvars)[0].aval.shape[axis] - 1)
        if name in _COPIES or name == "convert_element_type":
            return first
        if name in _PICKS:
            return first and self._pick(eqn, first)
        cases = operands[1:] if name == "select_n" else operands
        if not (cases and all(cases)):
            return None
        if name in _JOINS:
            return _joined(eqn, cases)
        if _is_integer(result):
            limits = _computed(eqn, cases)
            return limits and _between(*limits, origins=origins)
        return _between(*_UNLIMITED, origins=origins) if origins else None

    def _pick(self, eqn: Any, whole: _Range) -> _Range:
        """Some columns of a table, such as its ids, have narrower limits than the table."""
        shape, view = eqn.invars[0].aval.shape, whole.view
        is_table = whole.maker[0] in ("", "convert_element_type") and isinstance(view, np.ndarray)
        if eqn.primitive.name == "slice" and is_table and view.shape[1:] == shape[1:]:
            starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
            return self._view(
                view[:, *map(slice, starts[1:], stops[1:], strict=True)], whole.origins
            )
        return _Range(lambda: whole.limits, whole.origins, view)

    def _counted_from_end(self, operands: list[Any], place: Place) -> _Range | None:
        """Recognises where(index < 0, index + size, index), which indexing begins with."""
        condition, index, shifted = operands if len(operands) == 3 else (None,) * 3
        if not (condition and index and shifted) or shifted.maker[0] != "add":
            return None
        (start, size), (test, tested) = shifted.maker[1], condition.maker
        is_sign_test = test == "lt" and tested[0] is index and tested[1] and not tested[1].origins
        if start is not index or size.origins or not (is_sign_test or condition.view is not None):
            return None
        (low, high), (length, _) = index.limits, size.limits
        fields = {"origins": index.origins, "wraps": index.wraps}
        if low >= 0:
            return _between(low, high, **fields)
        # Code writes a few negative positions on purpose. A long list of them is data.
        arrays = (self.origins[origin] for origin in index.origins)
        is_data = any(leaf is not None or np.shape(array)[:1] > (length,) for leaf, array in arrays)
        from_end = frozenset({place} if is_data else ())
        return _between(min(low + length, 0), max(high, length - 1), from_end=from_end, **fields)

    def _check_indices(self, eqn: Any, operands: list[_Range | None], place: Place) -> None:
        name, sizes = eqn.primitive.name, indexed_sizes(eqn)
        kind = "one_hot" if name == "jit" else "scatter" if name.startswith("scatter") else "lookup"
        indices = operands[:1] if kind == "one_hot" else operands[1:]
        if name == "gather" or kind == "scatter":
            vectors = operands[1]
            is_split = vectors and len(vectors.columns) == len(sizes)
            indices = list(vectors.columns) if vectors and is_split else [vectors] * len(sizes)
        pairs = [(index, size) for index, size in zip(indices, sizes, strict=False) if index]
        from_end = frozenset().union(*(index.from_end for index, _ in pairs))
        beyond = [index for index, size in pairs if index.limits[1] >= size]
        if kind == "lookup":
            beyond += [index for index, _ in pairs if index.limits[0] < 0]
            checks_high = not _handles_misses(eqn)
        else:
            # A scatter drops ids past the end by design, unless they plainly count from 1.
            checks_high = kind == "one_hot" or any(index.limits[0] == 1 for index in beyond)
        if from_end or (beyond and checks_high):
            blamed = [index for index, _ in pairs if index.from_end or index in beyond]
            origins = frozenset().union(*(index.origins for index in blamed))
            self.found[place] = Hazard(kind, place, from_end, checks_high, eqn, origins, self.line)


def _handles_misses(eqn: Any) -> bool:
    """Whether the user asked a lookup to clip, or to fill in a number of their own."""
    mode, fill = eqn.params.get("mode"), eqn.params.get("fill_value")
    if mode == jax.lax.GatherScatterMode.CLIP:  # `vmap` of table[i] clips too, but keeps the axis.
        return bool(eqn.params["dimension_numbers"].collapsed_slice_dims)
    is_default = fill is None or not abs(fill) < 2**31 - 1
    return mode == jax.lax.GatherScatterMode.FILL_OR_DROP and not is_default


def _widens(eqn: Any) -> bool:
    is_conversion = eqn.primitive.name == "convert_element_type"
    return is_conversion and np.can_cast(eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype)


def _joined(eqn: Any, parts: list[_Range]) -> _Range:
    is_last_axis = eqn.params.get("dimension") == eqn.outvars[0].aval.ndim - 1
    return _Range(
        lambda: (min(x.limits[0] for x in parts), max(x.limits[1] for x in parts)),
        frozenset().union(*(x.origins for x in parts)),
        columns=parts if is_last_axis else (),
        from_end=frozenset().union(*(x.from_end for x in parts)),
    )


def _computed(eqn: Any, operands: list[_Range]) -> Limits | None:
    """The limits of integer arithmetic, were it exact."""
    name = eqn.primitive.name
    if name not in (*_ARITHMETIC, *SUMS, "integer_pow", "div", "rem", "sign"):
        return None
    limits = [x.limits for x in operands]
    corners = [{low, high, min(max(low, 0), high)} for low, high in limits]
    if name in _ARITHMETIC:
        values = list(itertools.starmap(_ARITHMETIC[name], itertools.product(*corners)))
    elif name == "integer_pow":
        values = [x ** eqn.params["y"] for x in corners[0]]
    elif name in SUMS:
        terms, products = _terms(eqn), list(map(math.prod, itertools.product(*corners)))
        if name.endswith("prod"):
            largest = max(map(abs, products)) ** min(terms, 65)  # 2 ** 65 overflows any type.
            return -largest, largest
        values = [*products, *(terms * x for x in products)]
    else:
        # A quotient, a remainder or a sign is no larger than its first operand.
        most = 1 if name == "sign" else max(map(abs, limits[1])) - 1 if name == "rem" else math.inf
        signs = (1, -1) if name == "div" and limits[1][0] < 0 else (1,)
        values = [0, *(sign * min(max(x, -most), most) for x in limits[0] for sign in signs)]
    return min(values), max(values)


def _terms(eqn: Any) -> int:
    """How many numbers each entry of a sum or a product combines, at most."""
    axes = eqn.params.get("axes", [eqn.params.get("axis")])
    if eqn.primitive.name == "dot_general":
        axes = eqn.params["dimension_numbers"][0][0]
    return math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)
