"""Finds a column of shape (n, 1) meeting a vector or a row, which silently gives (n, n)."""

import itertools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from gdjax._tracing.fingerprint import equations
from gdjax._tracing.flow import Flow, Place, inner_programs
from gdjax._tracing.traced import Traced

_JAX = os.path.dirname(jax.__file__) + os.sep

# These keep their operand's values apart from the type or the shape.
_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "convert_element_type", "transpose"})
_ENTRYWISE = frozenset({"add", "sub", "mul", "div", "max", "min", "select_n"})

# Where in the user's code all pairs were made, and how many axes the column's partner had.
_Pairing = tuple[str, int]


class _Value(NamedTuple):
    shape: tuple[int, ...]
    from_params: bool
    from_data: bool
    is_matrix: bool = False  # of shape (n, n) in its own right, and not by broadcasting
    is_captured: bool = False
    is_turned: bool = False  # computed entry by entry from a vector that was given an axis
    pairings: frozenset[_Pairing] = frozenset()  # that it was computed from, entry by entry
    reshaped: tuple[Any, _Value] | None = None  # the equation and its operand


class _Operand(NamedTuple):
    shape: tuple[int, ...]  # as the user's code passed it
    source: _Value  # the array that it is a reshaped view of
    expanded: bool  # whether the user's code added an axis to it
    transposed: bool


def refuse_accidental_broadcast(
    name: str, traced: Traced, rows: int, retrace: Callable[[int], Traced]
) -> None:
    """`rows` is the batch's row count, or 0 for a function that takes no data."""
    for n in _square_sizes(traced, rows):
        pairings: set[_Pairing] = set()
        if n != rows and n in _captured_rows(traced):
            pairings = _find(traced, n, is_batch=False)
        elif rows and n <= rows and (found := _find(traced, n, is_batch=n == rows)):
            pairings = _that_follow_the_rows(found, n, rows, retrace)
        if pairings:
            place, axes = min(pairings)
            raise ValueError(
                f"{name} combines an array of shape ({n}, 1) with one of shape "
                f"{(1, n)[-axes:]}, which broadcasts to ({n}, {n}) and pairs every row with "
                f"every other, at {place}. Give predictions and targets the same shape: y.ravel(), "
                "or df['target'] for df[['target']]. If all pairs are meant, write "
                "a[:, None] - b[None, :]."
            )


def _square_sizes(traced: Traced, rows: int) -> set[int]:
    shapes = {_shape(v) for eqn in equations(traced.jaxpr) for v in eqn.outvars}
    return {
        shape[-1]
        for shape in shapes
        if shape[-2:] == (rows, rows) or (len(shape) == 2 and shape[0] == shape[1])
    }


def _captured_rows(traced: Traced) -> Iterator[int]:
    calls = (eqn for eqn in equations(traced.jaxpr) if eqn.primitive.name == "jit")
    inner = (array for eqn in calls for array in inner_programs(eqn)[0][1])
    return (len(x) for x in (*traced.captured, *inner) if np.ndim(x) and len(x) > 1)


def _that_follow_the_rows(
    pairings: set[_Pairing], n: int, rows: int, retrace: Callable[[int], Traced]
) -> set[_Pairing]:
    """A layer that happens to be as wide as the batch stops matching at another row count."""
    try:
        other = retrace(rows + 1)
    except TypeError, ValueError:  # The function is tied to this row count.
        return pairings if n == rows > 1 else set()
    return pairings & _find(other, n + 1, is_batch=n == rows)


def _find(traced: Traced, n: int, *, is_batch: bool) -> set[_Pairing]:
    search = _Search(n, is_batch)
    params = len(traced.arguments[0])
    inputs = [
        search.given(shape, is_param=position < params)
        for position, shape in enumerate(x.shape for x in jax.tree.leaves(traced.arguments))
    ]
    search.follow(traced.jaxpr, traced.captured, inputs)
    return search.found - search.meant


class _Search(Flow[_Value]):
    def __init__(self, n: int, is_batch: bool) -> None:
        super().__init__()
        self.n, self.is_batch = n, is_batch
        self.found: set[_Pairing] = set()
        self.meant: set[_Pairing] = set()

    def given(self, shape: tuple[int, ...], *, is_param: bool = False) -> _Value:
        return _Value(shape, is_param, not is_param and bool(shape), self._is_square(shape))

    def constant(self, value: Any, *, captured: bool) -> _Value:
        return self.given(np.shape(value))._replace(is_captured=captured)

    def apply(self, eqn: Any, operands: list[_Value | None], place: Place) -> _Value | None:
        if not eqn.outvars:
            return None
        name, shape = eqn.primitive.name, _shape(eqn.outvars[0])
        values = list(map(self._operand, operands, map(_shape, eqn.invars), strict=True))
        from_data = name == "iota" or any(x.from_data for x in values)
        result = _Value(shape, any(x.from_params for x in values), from_data)
        if name in _RESHAPES:
            result = result._replace(reshaped=(eqn, values[0]))
        elif self._each(shape) in ((self.n, 1), (1, self.n)):
            alike = [_as_passed(x, eqn) for x in values if x.shape == shape]
            result = result._replace(
                is_turned=any(x.expanded or x.transposed for x in alike),
                is_captured=any(x.source.is_captured for x in alike) and not result.from_params,
            )
        # All pairs are meant where they meet a true matrix, as in squared distances.
        pairings = frozenset().union(*(x.pairings for x in values))
        meets_matrix = self.n > 1 and any(x.is_matrix for x in values)
        if meets_matrix and name in _ENTRYWISE:
            self.meant |= pairings
        if not self._is_square(shape):
            return result
        spreads = name == "broadcast_in_dim" or (values and all(map(self._fits_square, values)))
        is_matrix = name == "dot_general" or not spreads or meets_matrix
        if not is_matrix and name not in _RESHAPES:
            passed = (_for_one_model(_as_passed(x, eqn), x.shape) for x in values)
            crossing = [
                (column, other)
                for column, other in itertools.permutations(passed, 2)
                if column.shape == (self.n, 1) and other.shape in ((self.n,), (1, self.n))
            ]
            accidents = (
                other for column, other in crossing if self._is_accident(name, column, other)
            )
            pairings |= {(self.line, len(other.shape)) for other in accidents}
            self.found |= pairings
            is_matrix = bool(crossing) or not any(self._is_square(x.shape) for x in values)
        return result._replace(is_matrix=is_matrix and pairings <= self.meant, pairings=pairings)

    def _operand(self, value: _Value | None, shape: tuple[int, ...]) -> _Value:
        if value is None:
            return self.given(shape)
        # A scan's slices are known by the fact about the whole array.
        return value if value.shape == shape else value._replace(shape=shape, reshaped=None)

    def _is_accident(self, operation: str, column: _Operand, other: _Operand) -> bool:
        if column.source is other.source:  # An array against itself, as in p[:, None] - p.
            return False
        predicts, is_predicted = _predicts(column, other), _predicts(other, column)
        if len(other.shape) == 1:
            # Outside a whole batch, an axis that the code added is more likely to be meant.
            return (
                self.is_batch
                or not column.expanded
                or is_predicted
                or (predicts and operation == "sub")
            )
        # A row is meant where the code turned a vector to make it. NumPy does that unseen.
        is_turned = other.expanded or other.transposed
        if predicts:
            return not (is_turned or other.source.is_captured)
        return is_predicted and not (is_turned and (column.expanded or column.source.is_captured))

    def _is_square(self, shape: tuple[int, ...]) -> bool:
        return self._each(shape) == (self.n, self.n)

    def _each(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A batch may go through several models at once, whose axes come first."""
        return shape[-2:] if self.is_batch else shape

    def _fits_square(self, value: _Value) -> bool:
        shape = self._each(value.shape)
        return len(shape) in (0, 2) and set(shape) <= {1, self.n}


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _predicts(prediction: _Operand, target: _Operand) -> bool:
    source = prediction.source
    return source.from_params and source.from_data and not target.source.from_params


def _as_passed(value: _Value, user: core.JaxprEqn) -> _Operand:
    """Undo the reshapes that jax.numpy made itself, in the same call as the operation."""
    shape, expanded, transposed, implicit = value.shape, False, False, True
    while value.reshaped:
        maker, value = value.reshaped
        implicit = implicit and _call_site(maker) == _call_site(user)
        if implicit and maker.primitive.name == "reshape" and len(value.shape) > 1:
            implicit = False  # A function such as jnp.outer flattened it on purpose.
        if implicit:
            shape = value.shape
        expanded = expanded or len(value.shape) < len(shape)
        transposed = transposed or maker.primitive.name == "transpose"
    return _Operand(
        shape, value, expanded or (value.is_turned and value.shape == shape), transposed
    )


def _for_one_model(operand: _Operand, aligned: tuple[int, ...]) -> _Operand:
    """Drop the axes of a stack of models, which are first once the operands are `aligned`."""
    if len(aligned) <= 2:
        return operand
    return operand._replace(shape=aligned[-2:] if 1 in operand.shape else (max(aligned[-2:]),))


def _call_site(eqn: core.JaxprEqn) -> Hashable:
    """The instruction outside JAX that led to `eqn`; a line and column cannot tell them apart."""
    traceback = eqn.source_info.traceback
    frames: Any = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return next((frame for frame in frames if not frame[0].co_filename.startswith(_JAX)), None)
