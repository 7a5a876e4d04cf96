"""Splits a start into the arrays that are trained, those that are carried, and everything else."""

import dataclasses
import numbers
from collections.abc import Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.state import Start
from gdjax._data.columns import native, to_array
from gdjax._problem import nnx
from gdjax._problem.layout import Layout, Role
from gdjax._tracing import keys
from gdjax._types import Array, Leaves, PyTree


def split(params: PyTree, changed: Collection[int] = ()) -> tuple[Layout, Leaves]:
    """The layout, and the trained leaves as arrays of a dtype that JAX computes in.

    `changed` are the leaves that the loss changes in place.
    """
    leaves, structure = jax.tree.flatten(tree := _numbers_to_arrays(params))
    leaves = list(map(in_native_order, leaves))
    kinds, ties = nnx.read(tree) or ([nnx.Kind.OUTSIDE] * len(leaves), None)
    trainable = jnp.inexact if any(_is_array(x, jnp.inexact) for x in leaves) else jnp.integer

    def role(position: int, leaf: Any, kind: nnx.Kind) -> Role:
        if kind is nnx.Kind.REPEAT:
            return Role.FIXED
        if (position in changed or kind is nnx.Kind.VARIABLE) and _is_numeric(leaf):
            return Role.CARRIED
        is_trained = isinstance(leaf, _Typed) or _is_array(leaf, trainable)
        return Role.TRAINED if is_trained and kind is not nnx.Kind.ATTRIBUTE else Role.FIXED

    roles = list(map(role, range(len(leaves)), leaves, kinds, strict=True))
    arrays = [as_floats(x) for x, own in zip(leaves, roles, strict=True) if own is Role.TRAINED]
    if not arrays:
        raise TypeError(
            f"params holds nothing to train: got {params!r:.80}. Give a number, an array, or a "
            "pytree of float arrays."
        )
    leaves = [None if kind is nnx.Kind.REPEAT else x for x, kind in zip(leaves, kinds, strict=True)]
    bare = nnx.Kind.OUTSIDE, nnx.Kind.ATTRIBUTE
    declared = frozenset(position for position, kind in enumerate(kinds) if kind not in bare)
    layout = _layout(structure, leaves, roles)
    param_state = None
    if declared:
        numbers = np.cumsum([own is Role.TRAINED for own in roles]) - 1
        numbered = jax.tree.unflatten(structure, numbers.tolist())
        param_state = nnx.ParamState.of(ties.tie(numbered) if ties else numbered)
    return dataclasses.replace(
        layout, declared=declared, ties=ties, param_state=param_state
    ), arrays


def state_layout(state: PyTree) -> Layout | None:
    leaves, structure = jax.tree.flatten(state)
    roles = [Role.CARRIED if _is_numeric(leaf) else Role.FIXED for leaf in leaves]
    return None if state is None else _layout(structure, leaves, roles)


def first_state(layout: Layout) -> Leaves:
    """The state that a run starts with."""
    own = [keys.unwrapped(layout.given[position]) for position in layout.positions(Role.CARRIED)]
    return list(map(as_array, own)) + (first_state(layout.state) if layout.state else [])


def _layout(structure: Any, leaves: Leaves, roles: list[Role]) -> Layout:
    given = [
        None if role is Role.TRAINED else for_jax(leaf) if role is Role.CARRIED else leaf
        for leaf, role in zip(leaves, roles, strict=True)
    ]
    carried = (leaf for leaf, role in zip(given, roles, strict=True) if role is Role.CARRIED)
    return Layout(structure, tuple(roles), tuple(given), tuple(map(keys.key_type, carried)))


def for_jax(leaf: Any) -> Array:
    """An array of the same kind, in a dtype that JAX computes in."""
    if isinstance(leaf, jax.Array):
        return leaf
    array = in_native_order(as_array(leaf.value if isinstance(leaf, _Typed) else leaf))
    converted = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and (converted != array).any():
        raise ValueError(
            f"State must fit in {converted.dtype}, the type JAX computes in, but it holds "
            f"{array[converted != array][0]}. Use floats, or turn on jax_enable_x64."
        )
    return converted


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, _Typed | numbers.Complex | np.ndarray | np.generic | jax.Array)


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

    def __init__(self, values: Any, state: PyTree) -> None:
        self._rows = values if isinstance(values, np.ndarray) and values.dtype != object else None
        self._values, self._state = values, state_layout(state)
        self._split = [split(start) for start in (values if self._rows is None else values[:1])]

    @property
    def kinds(self) -> list[Hashable]:
        """Equal for starts that can be stacked."""
        if self._rows is not None:
            return [None] * len(self._rows)
        return [
            (layout.key, tuple((x.shape, x.dtype) for x in leaves + first_state(layout)))
            for layout, leaves in self._split
        ]

    def stack(self, index: np.ndarray, changed: Collection[int] = ()) -> tuple[Layout, Start]:
        """`changed` is as for `split`."""
        is_shared = self._rows is not None or (index == index[0]).all()
        layouts, starts = [], []
        for position in [0] if self._rows is not None else index[:1] if is_shared else index:
            layout, leaves = (
                split(self._values[position], changed) if changed else self._split[position]
            )
            layout, leaves = _widened(dataclasses.replace(layout, state=self._state), leaves)
            layouts.append(layout)
            starts.append((leaves, first_state(layout)))
        if is_shared:
            trained, state = jax.tree.map(lambda leaf: for_each(len(index), leaf), starts[0])
        else:
            trained, state = jax.tree.map(lambda *leaves: np.array(leaves), *starts)
        if self._rows is not None:
            trained = [as_floats(self._rows[index]).astype(trained[0].dtype, copy=False)]
        return layouts[0], Start(trained, state, None)


def for_each(runs: int, leaf: Array) -> Array:
    """With a first axis of runs, and not copied."""
    return leaf[None] if runs == 1 else np.broadcast_to(leaf, (runs, *leaf.shape))
