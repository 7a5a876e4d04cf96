"""Splits a start into the arrays that are trained and everything else."""

import dataclasses
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.state import Ending
from gdjax._data.columns import native, to_array
from gdjax._types import Array, Leaves, PyTree


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the trained arrays sit in the user's pytree."""

    structure: Any
    fixed: tuple[Any, ...]  # one entry a leaf: None where it is trained
    dtypes: tuple[np.dtype, ...] = ()  # of the trained arrays as given, if any was widened

    def as_given(self, trained: Leaves) -> Leaves:
        """In the types that the loss sees and the result has."""
        if not self.dtypes:
            return trained
        with np.errstate(over="ignore"):
            return [leaf.astype(dtype) for leaf, dtype in zip(trained, self.dtypes, strict=True)]

    def ending_as_given(self, ending: Ending) -> Ending:
        trajectory = ending.records.trajectory
        records = ending.records._replace(trajectory=trajectory and self.as_given(trajectory))
        return ending._replace(params=self.as_given(ending.params), records=records)

    def rebuild(self, trained: Leaves) -> PyTree:
        arrays = iter(trained)
        return self.structure.unflatten(next(arrays) if x is None else x for x in self.fixed)

    def trained_only(self, trained: Leaves) -> PyTree:
        """With None for the other leaves, which is how optax wants them."""
        arrays = iter(trained)
        return self.structure.unflatten(next(arrays) if x is None else None for x in self.fixed)

    def select(self, tree: PyTree) -> Leaves:
        """The entries of a pytree of this structure that match the trained arrays."""
        leaves = self.structure.flatten_up_to(tree)
        return [leaf for leaf, x in zip(leaves, self.fixed, strict=True) if x is None]

    @property
    def names(self) -> list[str]:
        """How a user would reach each trained array, such as `params['w']`."""
        tree = self.trained_only([0] * len(self.fixed))
        return [f"params{jax.tree_util.keystr(p)}" for p, _ in jax.tree.leaves_with_path(tree)]

    @property
    def key(self) -> Hashable:
        return self.structure, tuple(map(identity, self.fixed)), self.dtypes


def identity(value: Any) -> Hashable:
    """Plain values are the same when equal; anything else only when it is the same object."""
    is_plain = isinstance(value, float | int | str | numbers.Number | None)
    return (type(value).__name__, value) if is_plain else id(value)


def split(params: PyTree) -> tuple[Layout, Leaves]:
    """The layout, and the trained leaves as arrays of a dtype that JAX computes in."""
    leaves, structure = jax.tree.flatten(_numbers_to_arrays(params))
    leaves = list(map(in_native_order, leaves))
    trained = [_is_array(leaf, jnp.inexact) for leaf in leaves]
    if not any(trained):
        trained = [_is_array(leaf, jnp.integer) for leaf in leaves]
    trained = [flag or isinstance(x, _Typed) for flag, x in zip(trained, leaves, strict=True)]
    arrays = [as_floats(leaf) for leaf, flag in zip(leaves, trained, strict=True) if flag]
    if not arrays:
        raise TypeError(
            f"params holds nothing to train: got {params!r:.80}. Give a number, an array, or a "
            "pytree of float arrays."
        )
    fixed = tuple(None if flag else leaf for leaf, flag in zip(leaves, trained, strict=True))
    return Layout(structure, fixed), arrays


def in_native_order(leaf: Any) -> Any:
    return leaf.astype(native(leaf.dtype), copy=False) if type(leaf) is np.ndarray else leaf


def as_array(values: Any, dtype: Any = None) -> Array:
    """A NumPy array, unless it is, or is a list that begins with, a traced value."""
    first = values[0] if isinstance(values, list) and values else values
    return (jnp if isinstance(first, jax.core.Tracer) else np).asarray(values, dtype)


def as_floats(leaf: Any) -> Array:
    array = in_native_order(as_array(leaf.value if isinstance(leaf, _Typed) else leaf))
    dtype = array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else float
    with np.errstate(over="ignore"):  # An overflow is reported as a start that is not finite.
        return array.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)


def _widened(layout: Layout, leaves: Leaves) -> tuple[Layout, Leaves]:
    """Small updates round to nothing in 16 bits, so they add up in float32."""
    if all(leaf.dtype.itemsize >= 4 for leaf in leaves):
        return layout, leaves
    layout = dataclasses.replace(layout, dtypes=tuple(leaf.dtype for leaf in leaves))
    return layout, [leaf.astype(np.float32) if leaf.dtype.itemsize < 4 else leaf for leaf in leaves]


@dataclasses.dataclass(frozen=True)
class _Typed:
    """Numbers that the user typed out, which are trained whatever their type."""

    value: Any


def _numbers_to_arrays(node: PyTree) -> PyTree:
    if is_number(node) and not isinstance(node, np.inexact):
        return _Typed(node)
    if (
        isinstance(node, jax.core.Tracer) and jax.typeof(node).weak_type
    ):  # `jit` was given a number.
        return _Typed(node)
    if isinstance(node, list) and _shape_of_numbers(node):
        return _Typed(node)
    if hasattr(node, "to_numpy"):
        return to_array(node, "params")
    if isinstance(node, dict | list | tuple) and not jax.tree_util.all_leaves([node]):
        return jax.tree.map(_numbers_to_arrays, node, is_leaf=lambda child: child is not node)
    return node


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Complex) and not isinstance(value, bool)


def _shape_of_numbers(node: Any) -> tuple[int, ...] | None:
    """The shape of nested lists of numbers, or None if they are ragged or hold anything else."""
    if is_number(node):
        return ()
    shapes = set(map(_shape_of_numbers, node)) if isinstance(node, list) else set()
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(node), *inner)


def _is_array(leaf: Any, kind: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | jax.Array) and jnp.issubdtype(
        leaf.dtype, kind
    )


class Starts:
    """The starts of a call: a sequence of pytrees, or an array with one start in each row."""

    def __init__(self, values: Any) -> None:
        self._rows = values if isinstance(values, np.ndarray) and values.dtype != object else None
        self._split = [split(start) for start in (values if self._rows is None else values[:1])]

    @property
    def kinds(self) -> list[Hashable]:
        """Equal for starts that can be stacked."""
        if self._rows is not None:
            return [None] * len(self._rows)
        return [
            (layout.key, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
            for layout, leaves in self._split
        ]

    def stack(self, index: np.ndarray) -> tuple[Layout, Leaves]:
        if self._rows is not None:
            return _widened(self._split[0][0], [as_floats(self._rows[index])])
        layout, first = _widened(*self._split[index[0]])
        if len(index) == 1:
            return layout, [leaf[None] for leaf in first]
        if (index == index[0]).all():
            return layout, [np.broadcast_to(leaf, (len(index), *leaf.shape)) for leaf in first]
        chosen = (self._split[position][1] for position in index)
        return _widened(layout, [np.array(leaves) for leaves in zip(*chosen, strict=True)])
