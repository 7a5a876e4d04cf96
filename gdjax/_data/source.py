"""Reads a data set on the host, and checks its arrays against one another."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax._data import columns, sparse
from gdjax._data.columns import Label
from gdjax._types import Leaves, PyTree

_PIECE_ELEMENTS = 2**22


class Source(NamedTuple):
    """One data set on the host."""

    name: str
    structure: Any
    arrays: Leaves  # one for each leaf; if it is padded, then a mask of the real rows
    columns: tuple[tuple[Any, ...] | None, ...]
    matrices: Mapping[int, Any]  # the sparse leaves, whose arrays hold only their spans

    @property
    def row_key(self) -> Hashable:
        """Equal for data sets that differ only in their length."""
        matrices = tuple((leaf, x.shape[1], x.dtype) for leaf, x in self.matrices.items())
        rows = tuple((x.shape[1:], x.dtype) for x in self.arrays)
        return self.structure, self.columns, rows, matrices

    @property
    def key(self) -> Hashable:
        """Equal for data sets that can be stacked."""
        return self.rows, self.row_key

    @property
    def rows(self) -> int:
        return self.arrays[0].shape[0]

    @property
    def is_padded(self) -> bool:
        return len(self.arrays) > self.structure.num_leaves

    @property
    def real_rows(self) -> int:
        return int(self.arrays[-1].sum()) if self.is_padded else self.rows

    def shape(self, leaf: int) -> tuple[int, ...]:
        return self.matrices.get(leaf, self.arrays[leaf]).shape

    def label(self, leaf: int) -> Label:
        if leaf == self.structure.num_leaves:
            return Label("mask")
        return Label(self.name + _paths(self.structure)[leaf], self.columns[leaf])


def read(data: PyTree, name: str, before: Source | None = None) -> Source:
    """`before` was read already. A grid may hold thousands like it, which need no checks."""
    if before and _is_plainly_like(data, before):
        return Source(name, before.structure, list(data), before.columns, {})
    leaves, structure = flatten(data)
    if not leaves:
        raise ValueError(f"{name} holds no arrays: got {data!r:.80}.")
    names = [name + path for path in _paths(structure)]
    matrices = {i: sparse.to_csr(x, names[i]) for i, x in enumerate(leaves) if columns.is_sparse(x)}
    arrays = [
        sparse.spans(matrices[i]) if i in matrices else columns.to_array(leaf, names[i])
        for i, leaf in enumerate(leaves)
    ]
    for array, leaf, title in zip(arrays, leaves, names, strict=True):
        if not array.shape:
            raise ValueError(
                f"{title} must be an array with rows along its first axis, but got {leaf!r:.60}. "
                "Pass constants to the loss with functools.partial."
            )
        if array.shape[0] != arrays[0].shape[0]:
            raise ValueError(
                f"The arrays of {name} must have the same number of rows, but {names[0]} has "
                f"{arrays[0].shape[0]} and {title} has {array.shape[0]}."
            )
    if arrays[0].shape[0] == 0:
        raise ValueError(f"{name} is empty: it has no rows.")
    _refuse_reordered_rows(leaves, names)
    return Source(name, structure, arrays, tuple(map(columns.column_names, leaves)), matrices)


def flatten(data: PyTree) -> tuple[list[Any], Any]:
    def is_leaf(node: Any) -> bool:
        return _is_nested_list(node) or columns.is_sparse(node) or isinstance(node, Iterator)

    return jax.tree.flatten(data, is_leaf)


def _is_plainly_like(data: PyTree, other: Source) -> bool:
    if type(data) is not tuple or any(other.columns) or other.structure != _flat(len(data)):
        return False
    if other.matrices or not all(type(new) is np.ndarray and new.ndim for new in data):
        return False
    return all(
        new.shape == (len(data[0]) or None, *old.shape[1:]) and new.dtype == old.dtype
        for new, old in zip(data, other.arrays, strict=True)
    )


@functools.cache
def _flat(length: int) -> Any:
    return jax.tree.structure((0,) * length)


def _refuse_reordered_rows(leaves: list[Any], names: list[str]) -> None:
    """pandas would pair such rows by label, and arrays pair them by position."""
    distinct: list[tuple[Any, str]] = []  # The many columns of dict(df) share one index.
    for leaf, name in zip(leaves, names, strict=True):
        if hasattr(leaf, "iloc") and not any(leaf.index.equals(seen) for seen, _ in distinct):
            distinct.append((leaf.index, name))
    for (first, name), (index, other) in itertools.combinations(distinct, 2):
        if index.isin(first).all() and first.isin(index).all():
            raise ValueError(
                f"{name} and {other} have the same index in different orders, but rows are paired "
                "by position. Pair them by label with y.loc[X.index], or pass y.to_numpy() if "
                "the positions are right."
            )


def conform(validation: Source, training: Source, *, row_shapes: bool = True) -> Source:
    """Check that `validation` is shaped like `training`, and match its columns by name."""
    is_sparse_alike = validation.matrices.keys() == training.matrices.keys()
    if validation.structure != training.structure or not is_sparse_alike:
        raise ValueError(
            f"{validation.name} must be shaped like {training.name}, "
            f"{_outline(training)}, but it is {_outline(validation)}."
        )
    arrays = list(validation.arrays)
    for leaf, (given, wanted) in enumerate(zip(validation.columns, training.columns, strict=True)):
        if given and wanted and given != wanted:
            if set(given) != set(wanted) or len(set(given)) < max(len(given), len(wanted)):
                raise ValueError(
                    f"{validation.label(leaf).name} must have the columns of "
                    f"{training.label(leaf).name}, each once, but it lacks "
                    f"{[c for c in wanted if c not in given]} and adds "
                    f"{[c for c in given if c not in wanted]}."
                )
            arrays[leaf] = arrays[leaf][:, [given.index(column) for column in wanted]]
        if row_shapes and validation.shape(leaf)[1:] != training.shape(leaf)[1:]:
            raise ValueError(
                f"The rows of {validation.label(leaf).name} must be shaped like those of "
                f"{training.label(leaf).name}, but the arrays have shapes "
                f"{validation.shape(leaf)} and {training.shape(leaf)}."
            )
    names = tuple(
        given and (wanted or given)
        for given, wanted in zip(validation.columns, training.columns, strict=True)
    )
    return validation._replace(arrays=arrays, columns=names)


def stacked(sources: Sequence[Source], leaf: int) -> tuple[np.ndarray, Callable[[int], Label]]:
    """One array of each data set, as (data sets, rows, ...), and each data set's label for it."""
    arrays = [source.arrays[leaf] for source in sources]
    stack = np.array([x[:] for x in arrays]) if len(arrays) > 1 else np.asarray(arrays[0][:])[None]
    return stack, lambda dataset: sources[dataset].label(leaf)


def pieces(array: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Consecutive parts of an array that may not fit in memory, each with its first row."""
    rows = max(1, _PIECE_ELEMENTS // max(1, math.prod(array.shape[1:])))
    for first in range(0, array.shape[0], rows):
        yield first, np.asarray(array[first : first + rows])


def refuse_non_finite(source: Source, spoiled: str) -> None:
    for leaf, row, column, value in _non_finite(source):
        raise ValueError(
            f"{source.label(leaf).column(column)} holds {value} in row {row} (counting from 0), "
            f"so the {spoiled} is not finite. Drop such rows or fill them in, as DataFrame.dropna "
            "and fillna do. To mask them in the loss, apply jnp.nan_to_num before any arithmetic."
        )


def _non_finite(source: Source) -> Iterator[tuple[int, int, tuple[Any, ...], Any]]:
    for leaf, matrix in source.matrices.items():
        for entry in np.flatnonzero(~np.isfinite(matrix.data)):
            row = int(np.searchsorted(matrix.indptr, entry, side="right")) - 1
            yield leaf, row, (matrix.indices[entry],), matrix.data[entry]
    for leaf, array in enumerate(source.arrays):
        for first, piece in pieces(array):
            if (bad := ~np.isfinite(piece)).any():
                place, *column = np.unravel_index(bad.argmax(), bad.shape)
                yield leaf, first + int(place), tuple(column), piece[place, *column]


def _is_nested_list(node: Any) -> bool:
    """Whether `node` spells out one array, rather than holding several."""
    if not isinstance(node, list):
        return False
    first: Any = node
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return first is None or np.isscalar(first) or first is node


@functools.lru_cache(maxsize=64)
def _paths(structure: Any) -> list[str]:
    tree = structure.unflatten(range(structure.num_leaves))
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _outline(source: Source) -> str:
    leaves = range(source.structure.num_leaves)
    kinds = (f"{'sparse' if i in source.matrices else 'array'}{source.shape(i)}" for i in leaves)
    return str(source.structure.unflatten(kinds))
