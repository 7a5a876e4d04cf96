"""Data as compiled code reads it: from the device, or streamed from the host."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.task import slice_rows
from gdjax._data import columns, sparse, stream
from gdjax._data.source import Source, stacked
from gdjax._devices import Placement
from gdjax._tracing.traced import rows_in, shape_of
from gdjax._types import Leaves

# The most that is loaded from a file for a job that cannot stream it.
MAX_LOADED_BYTES = 8 * 2**30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Data:
    """The core's `Batches`, for arrays. Several data sets are stacked along a first axis."""

    arrays: Leaves  # with a reader, only its handle
    matrices: dict[int, sparse.Entries]  # for the leaves that are sparse
    structure: Any = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    row_shapes: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(metadata={"static": True})
    datasets: int = dataclasses.field(metadata={"static": True})
    reader: stream.Reader | None = dataclasses.field(metadata={"static": True})

    @property
    def key(self) -> Hashable:
        matrices = tuple(
            (i, x.shape, x.capacities, x.values.dtype) for i, x in self.matrices.items()
        )
        return self.rows, self.row_shapes, self.datasets, self.reader is None, matrices

    @property
    def row_elements(self) -> int:
        return max(1, sum(math.prod(row.shape) for row in self.row_shapes))

    @property
    def stream_elements(self) -> int | None:
        return stream.BLOCK_ELEMENTS if self.reader else None

    @property
    def is_padded(self) -> bool:
        """Then a mask follows the arrays of each batch."""
        return len(self.row_shapes) > self.structure.num_leaves

    def batch_shapes(self, rows: int) -> Leaves:
        return [shape_of(row, (rows, *row.shape)) for row in self.row_shapes]

    def shapes_for_loss(self, rows: int) -> list[Leaves]:
        """Those that `unpacking` can give to a batch of so many rows."""
        return [
            [
                self.matrices[leaf].batch_shape(rows, rung) if leaf in self.matrices else shape
                for leaf, shape in enumerate(self.batch_shapes(rows))
            ]
            for rung in sparse.rungs(self.matrices, rows)
        ]

    def unpacking[Tree](
        self, dataset: Any, batch: Leaves, function: Callable[[Leaves], Tree]
    ) -> Tree:
        def on_rung(rung: int) -> Tree:
            return function(self.unpacked(dataset, batch, rung))

        if len(rungs := sparse.rungs(self.matrices, rows_in(batch))) == 1:
            return on_rung(0)
        branches = [functools.partial(on_rung, rung) for rung in rungs]
        return jax.lax.switch(sparse.rung_for(self.matrices, batch), branches)

    def unpacked(self, dataset: Any, batch: Leaves, rung: int) -> Leaves:
        return [
            self.matrices[leaf].unpack(dataset, x, rung) if leaf in self.matrices else x
            for leaf, x in enumerate(batch)
        ]

    def mask(self, batch: Leaves) -> jax.Array:
        """True for each row that is no padding."""
        return batch[-1] if self.is_padded else jnp.ones(rows_in(batch), bool)

    def arguments(self, batch: Sequence[Any]) -> tuple[Any, ...]:
        """What a user's function takes after the parameters."""
        tree = self.structure.unflatten(batch[: self.structure.num_leaves])
        return tree if isinstance(tree, tuple) else (tree,)

    def whole(self, dataset: Any) -> Leaves:
        if self.reader:
            return self.slice(dataset, 0, self.rows)
        return [x[dataset] for x in self.arrays] if self.datasets > 1 else self.arrays

    def slice(self, dataset: Any, start: Any, count: int) -> Leaves:
        if self.reader or self.datasets > 1:
            rows = start + jnp.arange(count, dtype=jnp.int32)
            return self.take(dataset, rows, jnp.minimum(rows + count, self.rows - 1))
        return slice_rows(self.arrays, start, count)

    def take(self, dataset: Any, rows: jax.Array, upcoming: jax.Array | None = None) -> Leaves:
        if self.reader:
            upcoming = rows if upcoming is None else upcoming
            return stream.fetch(self.arrays[0], rows, upcoming, self.batch_shapes(len(rows)))
        index = (dataset, rows) if self.datasets > 1 else rows
        return [
            x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for x in self.arrays
        ]


def place(
    sources: Sequence[Source],
    placement: Placement,
    sizes: Collection[int] = (),
    *,
    in_batches: bool = False,
) -> Data:
    """`sizes` are the row counts of its batches.

    `in_batches` says that nothing needs all the rows at once, so that they can be streamed.
    """
    first = sources[0]
    row_shapes = tuple(
        jax.ShapeDtypeStruct(x.shape[1:], columns.device_dtype(x)) for x in first.arrays
    )
    size = len(sources) * first.rows * sum(x.size * x.dtype.itemsize for x in row_shapes)
    on_disk = any(map(columns.is_on_disk, first.arrays))
    reader = None
    can_stream = in_batches and len(sources) == 1 and len(placement.devices) == 1
    if can_stream and (on_disk or size > placement.memory / 2):
        reader = stream.Reader(first)
        arrays = [np.int32(reader.handle)]
    elif on_disk and size > MAX_LOADED_BYTES:
        raise ValueError(
            f"{first.name} would be loaded whole, which needs {size / 2**30:,.1f} GiB, and the "
            f"limit is {MAX_LOADED_BYTES // 2**30} GiB. To stream it, give a batch_size and one "
            "device, and score no metrics or validation_loss on it."
        )
    else:
        arrays = [_load(sources, leaf) for leaf in range(len(row_shapes))]
    placed = list(map(placement.put, arrays))

    def entries(leaf: int) -> sparse.Entries:
        matrices = [source.matrices[leaf] for source in sources]
        return sparse.Entries.of(matrices, lambda i: sources[i].label(leaf), sizes, placement)

    matrices = {leaf: entries(leaf) for leaf in first.matrices}
    return Data(placed, matrices, first.structure, first.rows, row_shapes, len(sources), reader)


def _load(sources: Sequence[Source], leaf: int) -> Any:
    if len(sources) == 1 and isinstance(array := sources[0].arrays[leaf], jax.Array):
        return array
    stack, label = stacked(sources, leaf)
    if stack.dtype.kind == "f":  # Integers are checked once it is known how the loss reads them.
        columns.refuse_too_fine(stack, label)
    cast = columns.cast(stack, label)
    return cast if len(sources) > 1 else cast[0]
