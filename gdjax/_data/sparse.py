"""Sparse matrices, which are never made dense.

Among the arrays of a data set, one stands as its *spans*: where each row's entries begin, and how
many it has. Spans are shuffled and batched like any array, and unpacked only for the loss.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core import lockstep
from gdjax._data import columns
from gdjax._devices import Placement
from gdjax._tracing.traced import has_tracer, shape_of
from gdjax._types import Array, Leaves

_SAMPLED_BATCHES = 64
_SLACK = 1.25  # over the entries of a typical batch
_GROWTH = 4  # from one capacity to the next


def to_csr(matrix: Any, name: str) -> Any:
    """SciPy's compressed rows, with each entry once."""
    import scipy.sparse

    if matrix.ndim != 2:
        raise ValueError(f"{name} is sparse, so it must be a matrix, but has shape {matrix.shape}.")
    if has_tracer(matrix):
        raise TypeError(
            f"{name} is a traced sparse matrix, but the host must see its rows to batch them. "
            "Close over it, rather than pass it through jax.jit, jax.vmap or jax.grad."
        )
    if hasattr(matrix, "nse"):
        with jax.core.eval_context():
            matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
            matrix = matrix.update_layout(n_batch=0, n_dense=0)
        values, indices = np.asarray(matrix.data), np.asarray(matrix.indices)
        is_real = (indices < matrix.shape).all(axis=1)  # JAX pads with indices past the end.
        matrix = scipy.sparse.coo_array((values[is_real], indices[is_real].T), matrix.shape)
    matrix = scipy.sparse.csr_array(matrix)
    if max(matrix.nnz, *matrix.shape) >= 2**31:
        raise ValueError(f"{name} must have under 2**31 entries and columns, but is {matrix!r}.")
    if not matrix.has_canonical_format:
        matrix = matrix.copy()  # It may share its arrays with the user's.
        matrix.sum_duplicates()
    return matrix


def spans(matrix: Any) -> np.ndarray:
    return np.column_stack([matrix.indptr[:-1], np.diff(matrix.indptr)]).astype(np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Entries:
    """Those of one matrix for each data set, row after row."""

    values: Array  # (data sets, entries)
    indices: Array  # (data sets, entries, 2)
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    # For each row count of a batch, the numbers of entries that it may be padded to. Most batches
    # fit the first, so one very full row slows only its own batch.
    capacities: tuple[tuple[int, tuple[int, ...]], ...] = dataclasses.field(
        metadata={"static": True}
    )

    @classmethod
    def of(
        cls,
        matrices: Sequence[Any],
        label: Callable[[int], columns.Label],
        sizes: Collection[int],
        placement: Placement,
    ) -> Entries:
        (rows, width), most = matrices[0].shape, max(1, *(matrix.nnz for matrix in matrices))
        values = np.zeros((len(matrices), most), matrices[0].dtype)
        indices = np.full((len(matrices), most, 2), (rows, width), np.int32)
        lengths = np.array([np.diff(matrix.indptr) for matrix in matrices])
        for number, matrix in enumerate(matrices):
            values[number, : matrix.nnz] = matrix.data
            indices[number, : matrix.nnz, 0] = np.repeat(np.arange(rows), lengths[number])
            indices[number, : matrix.nnz, 1] = matrix.indices
        capacities = {size: _capacities(lengths, size) for size in sizes if size < rows}
        return cls(
            placement.put(columns.cast(values, label)),
            placement.put(indices),
            (rows, width),
            tuple((capacities | {rows: (most,)}).items()),
        )

    def ladder(self, rows: int) -> tuple[int, ...]:
        return dict(self.capacities)[rows]

    def capacity(self, rows: int, rung: int) -> int:
        return self.ladder(rows)[: rung + 1][-1]

    def batch_shape(self, rows: int, rung: int) -> Any:
        capacity = self.capacity(rows, rung)
        values, indices = shape_of(self.values, (capacity,)), shape_of(self.indices, (capacity, 2))
        return _matrix(values, indices, (rows, self.shape[1]))

    def unpack(self, dataset: Array, spans: Array, rung: int) -> Any:
        """These rows as a `BCOO`."""
        rows, (starts, lengths) = len(spans), spans.T
        dataset = dataset if len(self.values) > 1 else 0
        if rows == self.shape[0]:
            return _matrix(self.values[dataset], self.indices[dataset], self.shape)
        slots = jnp.arange(self.capacity(rows, rung), dtype=jnp.int32)
        ends = jnp.cumsum(lengths, dtype=jnp.int32)
        # Past the last entry this counts to `rows`, which marks a slot as padding.
        row = jnp.cumsum(jnp.zeros_like(slots).at[ends].add(1, mode="drop"), dtype=jnp.int32)
        is_real = row < rows
        place = jnp.where(is_real, slots + (starts + lengths - ends).take(row, mode="clip"), 0)
        values = jnp.where(is_real, self.values[dataset, place], jnp.zeros((), self.values.dtype))
        column = jnp.where(is_real, self.indices[dataset, place, 1], self.shape[1])
        return _matrix(values, jnp.stack([row, column], axis=-1), (rows, self.shape[1]))


def rungs(matrices: Mapping[int, Entries], rows: int) -> range:
    return range(max((len(entries.ladder(rows)) for entries in matrices.values()), default=1))


def rung_for(matrices: Mapping[int, Entries], batch: Leaves) -> Array:
    """The lowest that holds this batch. Under `vmap`, one for all, so that a switch stays one."""
    needs = [
        jnp.sum(batch[leaf][:, 1].sum() > np.array(entries.ladder(len(batch[leaf]))))
        for leaf, entries in matrices.items()
    ]
    return lockstep.highest(jnp.stack(needs).max())


def resized(batch: Leaves, rows: int) -> Leaves:
    """The shapes of a batch like this, with another row count."""
    return [
        _matrix(x.data, x.indices, (rows, x.shape[1]))
        if columns.is_sparse(x)
        else shape_of(x, (rows, *x.shape[1:]))
        for x in batch
    ]


def _capacities(lengths: np.ndarray, size: int) -> tuple[int, ...]:
    """`lengths` is (data sets, rows)."""
    most = max(1, int(np.partition(lengths, -size, axis=1)[:, -size:].sum(axis=1).max()))
    sample = np.random.default_rng(0).choice(lengths.ravel(), (_SAMPLED_BATCHES, size))
    usual = max(size, math.ceil(_SLACK * np.median(sample.sum(axis=1))))
    # Each costs compiling, so it must save at least half of the work.
    return *(x for x in (usual, _GROWTH * usual) if 2 * x <= most), most


def _matrix(values: Any, indices: Any, shape: tuple[int, int]) -> Any:
    from jax.experimental.sparse import BCOO

    # The constructor would refuse shapes in place of arrays.
    layout = {"shape": shape, "indices_sorted": True, "unique_indices": True}
    return BCOO.tree_unflatten(layout, (values, indices))
