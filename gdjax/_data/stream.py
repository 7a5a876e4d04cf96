"""Reads blocks of rows from data that stays on the host, one block ahead of compiled code."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gdjax._data import columns
from gdjax._data.source import Source
from gdjax._devices import cores
from gdjax._types import Leaves

BLOCK_ELEMENTS = 2**20
_SAMPLE_ROWS = 256
_SKIPPED_ELEMENTS = 2**13  # HDF5 reads about so many in the time that it selects one row

# Compiled code outlives a call, so it names a reader by a number.
_readers: weakref.WeakValueDictionary[int, Reader] = weakref.WeakValueDictionary()
_handles = itertools.count()


def fetch(handle: jax.Array, rows: jax.Array, upcoming: jax.Array, shapes: Leaves) -> Leaves:
    """Inside compiled code: a block of rows from the reader with this handle."""
    # XLA's threads do not see `with jax.enable_x64(True)`, so wide numbers cross as 32-bit words.
    crossing = [
        jax.ShapeDtypeStruct((*x.shape, x.dtype.itemsize // 4), np.uint32) if _is_wide(x) else x
        for x in shapes
    ]
    blocks = jax.pure_callback(_serve, crossing, handle, rows, upcoming, vmap_method="sequential")
    pairs = zip(blocks, shapes, strict=True)
    return [block.view(x.dtype)[..., 0] if _is_wide(x) else block for block, x in pairs]


def _serve(handle: Any, rows: Any, upcoming: Any) -> Leaves:
    blocks = _readers[int(np.asarray(handle))].serve(np.asarray(rows), np.asarray(upcoming))
    return [x[..., None].view(np.uint32) if _is_wide(x) else x for x in blocks]


def _is_wide(array: Any) -> bool:
    return array.dtype.itemsize > 4


class Reader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._dtypes = list(map(columns.device_dtype, source.arrays))
        self._pool = ThreadPoolExecutor(1)
        self._recent: dict[bytes, Future[Leaves]] = {}
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self.handle = next(_handles)
        _readers[self.handle] = self
        sample = np.unique(np.linspace(0, source.rows - 1, _SAMPLE_ROWS).astype(int))
        for leaf, array in enumerate(source.arrays):
            if array.dtype.kind == "f":
                columns.refuse_too_fine(_rows(array, sample)[None], self._label(leaf))

    def serve(self, rows: np.ndarray, upcoming: np.ndarray) -> Leaves:
        with self._lock:
            block = self._request(rows)
            # Past the last row there is nothing to read, and the hint repeats one row.
            if upcoming[0] != upcoming[-1] or len(upcoming) == 1:
                self._request(upcoming)
        try:
            return block.result()
        except Exception as error:  # XLA would bury it; `raise_error` gives it to the user.
            self._error = error
            pairs = zip(self._source.arrays, self._dtypes, strict=True)
            return [np.zeros((len(rows), *x.shape[1:]), dtype) for x, dtype in pairs]

    def raise_error(self) -> None:
        if error := self._error:
            self._error, self._recent = None, {}
            raise error

    def rest(self) -> None:
        """End the thread that reads ahead, until it is needed again."""
        self._pool.shutdown(cancel_futures=True)
        self._pool, self._recent = ThreadPoolExecutor(1), {}

    def _request(self, rows: np.ndarray) -> Future[Leaves]:
        """Recent blocks are kept, since a chunk can end inside one and the next go on from it."""
        key = rows.tobytes()
        block = self._recent.pop(key, None)
        self._recent[key] = block or self._pool.submit(self._read, rows.copy())
        if len(self._recent) > 2 * cores() + 2:
            del self._recent[next(iter(self._recent))]
        return self._recent[key]

    def _read(self, rows: np.ndarray) -> Leaves:
        return [self._read_leaf(leaf, rows) for leaf in range(len(self._dtypes))]

    def _read_leaf(self, leaf: int, rows: np.ndarray) -> np.ndarray:
        block, dtype = _rows(self._source.arrays[leaf], rows), self._dtypes[leaf]
        if block.dtype == dtype:
            return block
        return columns.cast(block[None], self._label(leaf), dtype)[0]

    def _label(self, leaf: int) -> Callable[[int], columns.Label]:
        return lambda dataset: self._source.label(leaf)


def _rows(array: Any, rows: np.ndarray) -> np.ndarray:
    if rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        return np.asarray(array[rows[0] : rows[-1] + 1])
    if not columns.is_on_disk(array) or isinstance(array, np.ndarray):
        array = np.asarray(array)
        # `take` is faster, but would first copy all of a strided array.
        return array.take(rows, axis=0) if array.flags.c_contiguous else array[rows]
    distinct, inverse = np.unique(rows, return_inverse=True)  # h5py wants them rising
    if not hasattr(array, "chunks"):
        return np.asarray(array[distinct])[inverse]
    # HDF5 takes far longer to select many rows than to read all those between them.
    row_elements = max(1, math.prod(array.shape[1:]))
    windows = distinct // max(1, BLOCK_ELEMENTS // row_elements)
    parts = [
        np.asarray(array[part[0] : part[-1] + 1])[part - part[0]]
        if int(part[-1] - part[0]) * row_elements < _SKIPPED_ELEMENTS * len(part)
        else np.asarray(array[part])
        for part in np.split(distinct, np.flatnonzero(np.diff(windows)) + 1)
    ]
    return np.concatenate(parts)[inverse]
