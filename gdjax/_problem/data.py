"""Checks a data set's arrays against one another and puts them on the device."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._problem import columns, memory
from gdjax._problem.columns import Label
from gdjax._problem.traced import shape_of
from gdjax._types import Leaves, PyTree


@dataclasses.dataclass(frozen=True)
class Source:
    """One data set on the host."""

    name: str
    structure: Any
    arrays: Leaves
    columns: tuple[tuple[Any, ...] | None, ...]

    @property
    def key(self) -> Hashable:
        """Equal for data sets that can be stacked."""
        return self.structure, self.columns, tuple((x.shape, x.dtype) for x in self.arrays)

    def label(self, leaf: int) -> Label:
        return Label(self.name + _paths(self.structure)[leaf], self.columns[leaf])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Data:
    """Data sets of one shape on the device. Several are stacked along a first axis."""

    arrays: Leaves
    structure: Any = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    stacked: bool = dataclasses.field(metadata={"static": True})

    def batch_shapes(self, rows: int) -> Leaves:
        return [shape_of(x, (rows, *x.shape[1 + self.stacked :])) for x in self.arrays]

    def arguments(self, batch: Leaves) -> tuple[Any, ...]:
        """What a user's function takes after the parameters."""
        tree = self.structure.unflatten(batch)
        return tree if isinstance(tree, tuple) else (tree,)

    def whole(self, dataset: Any) -> Leaves:
        return [x[dataset] for x in self.arrays] if self.stacked else self.arrays

    def slice(self, dataset: Any, start: Any, rows: int) -> Leaves:
        if self.stacked:
            return self.take(dataset, start + jnp.arange(rows))
        return [slice_rows(x, start, rows) for x in self.arrays]

    def take(self, dataset: Any, rows: jax.Array) -> Leaves:
        index = (dataset, rows) if self.stacked else rows
        return [
            x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for x in self.arrays
        ]


def slice_rows(array: jax.Array, start: Any, rows: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start, rows, allow_negative_indices=False)


def read(data: PyTree, name: str) -> Source:
    leaves, structure = jax.tree.flatten(data, is_leaf=_is_nested_list)
    if not leaves:
        raise ValueError(f"{name} holds no arrays: got {data!r:.80}.")
    names = [name + path for path in _paths(structure)]
    arrays = list(map(columns.to_array, leaves, names))
    for array, leaf, title in zip(arrays, leaves, names, strict=True):
        if array.ndim == 0:
            raise ValueError(
                f"{title} must be an array with rows along its first axis, but got {leaf!r:.60}. "
                "Pass constants to the loss with functools.partial."
            )
        if len(array) != len(arrays[0]):
            raise ValueError(
                f"The arrays of {name} must have the same number of rows, but {names[0]} has "
                f"{len(arrays[0])} and {title} has {len(array)}."
            )
    if len(arrays[0]) == 0:
        raise ValueError(f"{name} is empty: it has no rows.")
    return Source(name, structure, arrays, tuple(map(columns.column_names, leaves)))


def conform(validation: Source, training: Source) -> Source:
    """Check that `validation` is shaped like `training`, and match its columns by name."""
    if validation.structure != training.structure:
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
        if arrays[leaf].shape[1:] != training.arrays[leaf].shape[1:]:
            raise ValueError(
                f"The rows of {validation.label(leaf).name} must be shaped like those of "
                f"{training.label(leaf).name}, but the arrays have shapes {arrays[leaf].shape} "
                f"and {training.arrays[leaf].shape}."
            )
    names = tuple(given and (wanted or given) for given, wanted in zip(validation.columns, training.columns, strict=True))
    return dataclasses.replace(validation, arrays=arrays, columns=names)


def refuse_non_finite(source: Source, spoiled: str) -> None:
    for leaf, array in enumerate(map(np.asarray, source.arrays)):
        if (bad := ~np.isfinite(array)).any():
            row, *column = np.unravel_index(bad.argmax(), bad.shape)
            raise ValueError(
                f"{source.label(leaf).column(tuple(column))} holds {array[row, *column]} in row "
                f"{row} (missing or infinite values in the array: {bad.sum()}), so the {spoiled} is "
                "not finite. Drop those rows or fill them in, as DataFrame.dropna and fillna do. To "
                "mask them in the loss, replace them before any arithmetic, as jnp.nan_to_num does."
            )


def place(sources: Sequence[Source]) -> Data:
    first = sources[0]
    arrays = [_cast(sources, leaf) for leaf in range(len(first.arrays))]
    placed = jax.device_put(arrays, memory.default_device())
    return Data(placed, first.structure, len(first.arrays[0]), stacked=len(sources) > 1)


def _cast(sources: Sequence[Source], leaf: int) -> Any:
    several = len(sources) > 1
    array = np.array([s.arrays[leaf] for s in sources]) if several else sources[0].arrays[leaf]
    if isinstance(array, jax.Array):
        return array
    stack = array if several else array[None]
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))

    def label(dataset: int) -> Label:
        return sources[dataset].label(leaf)

    if dtype.itemsize < array.dtype.itemsize:
        columns.refuse_lossy_cast(stack, dtype, label)
    try:
        return memory.aligned(array, dtype)
    except FloatingPointError:
        raise columns.overflow_error(stack, dtype, label) from None


def _is_nested_list(node: Any) -> bool:
    """Whether `node` spells out one array, rather than holding several."""
    first = node
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return isinstance(node, list) and (first is None or np.isscalar(first) or first is node)


@functools.lru_cache(maxsize=64)
def _paths(structure: Any) -> list[str]:
    tree = structure.unflatten(range(structure.num_leaves))
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _outline(source: Source) -> str:
    return str(source.structure.unflatten([f"array{x.shape}" for x in source.arrays]))
