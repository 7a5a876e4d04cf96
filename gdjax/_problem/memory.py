"""Moves host arrays to the device with at most one copy."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

# XLA on the CPU uses a buffer aligned like this in place, and copies any other slowly.
_ALIGNMENT = 64
_PARALLEL_COPY_BYTES = 2**22


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % _ALIGNMENT
    return raw[offset : offset + size].view(dtype).reshape(shape)


def aligned(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array` as `dtype`, ready for XLA. Raises FloatingPointError if the cast overflows."""
    if array.dtype == dtype and array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    copy = aligned_empty(array.shape, dtype)

    def fill(target: np.ndarray, source: np.ndarray) -> None:
        with np.errstate(over="raise", under="ignore"):
            target[...] = source

    if copy.nbytes < _PARALLEL_COPY_BYTES:
        fill(copy, array)
    else:
        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(fill, np.array_split(copy, cores()), np.array_split(array, cores())))
    return copy
