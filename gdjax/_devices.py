"""Where arrays live, and how host arrays get there with at most one copy."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from gdjax._types import Leaves

DEVICES_AXIS = "gdjax_devices"

# XLA on the CPU uses a buffer aligned like this in place, and copies any other slowly.
_ALIGNMENT = 64
_PARALLEL_COPY_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices of a call. Each holds a whole copy of what the runs share."""

    devices: tuple[Any, ...]

    @classmethod
    def on(cls, devices: Any) -> Placement:
        if devices is None:
            chosen = jax.config.jax_default_device
            is_platform = isinstance(chosen, str | None)
            return cls((jax.local_devices(backend=chosen)[0] if is_platform else chosen,))
        listed = tuple(devices) if isinstance(devices, Sequence | np.ndarray) else (devices,)
        if not listed or not all(isinstance(device, jax.Device) for device in listed):
            raise TypeError(f"devices must be like jax.devices(), but got {devices!r:.60}.")
        if len(set(listed)) < len(listed):
            raise ValueError(f"devices must name each device once, but got {devices!r:.80}.")
        return cls(listed)

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def is_one_cpu(self) -> bool:
        return self.on_cpu and len(self.devices) == 1

    @property
    def spans_hosts(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @property
    def threads(self) -> int:
        """XLA runs a small loop on one core, so one CPU device takes a tile for each core."""
        return cores() if self.is_one_cpu else 1

    @property
    def memory(self) -> float:
        """An accelerator's, in bytes. Half may hold data, and a quarter the work of a tile."""
        statistics = None if self.on_cpu or self.spans_hosts else self.devices[0].memory_stats()
        return (statistics or {}).get("bytes_limit", math.inf)

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (DEVICES_AXIS,))

    @functools.cached_property
    def everywhere(self) -> jax.sharding.Sharding:
        if len(self.devices) == 1:
            return make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, PartitionSpec())

    def precision(self) -> AbstractContextManager[Any]:
        """A GPU would round matrix products to TF32, and do so for a sweep but not a lone run."""
        chosen = jax.config.jax_default_matmul_precision
        return jax.default_matmul_precision(chosen or (None if self.on_cpu else "highest"))

    def put(self, array: Any) -> jax.Array:
        if isinstance(array, jax.Array) and array.sharding == self.everywhere:
            return array
        # Unlike jax.device_put, this reaches other hosts' devices. It is also quicker to call.
        return jax.make_array_from_callback(array.shape, self.everywhere, lambda _: array)

    def split_rows(self, batch: Leaves) -> Leaves:
        """Inside compiled code: give each device some of the rows."""
        by_rows = NamedSharding(self.mesh, PartitionSpec(DEVICES_AXIS))
        return jax.lax.with_sharding_constraint(batch, by_rows)

    def agree(self, value: float) -> float:
        """The first host's `value`: hosts must decide alike, though their clocks differ."""
        if not self.spans_hosts:
            return value
        from jax.experimental import multihost_utils

        return float(multihost_utils.broadcast_one_to_all(np.float32(value)))


class InheritedPlacement(Placement):
    """Inside a JAX transformation, which places the arrays itself."""

    @property
    def memory(self) -> float:
        return math.inf

    def put(self, array: Any) -> Any:
        return array


def cores() -> int:
    return os.process_cpu_count() or 1


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % _ALIGNMENT
    return raw[offset : offset + size].view(dtype).reshape(shape)


def aligned(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Stacked data sets as `dtype`, ready for XLA. Raises FloatingPointError on overflow."""
    if array.dtype == dtype and array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    copy = aligned_empty(array.shape, dtype)

    def fill(target: np.ndarray, source: np.ndarray) -> None:
        with np.errstate(over="raise", under="ignore"):
            target[...] = source

    if copy.nbytes < _PARALLEL_COPY_BYTES:
        fill(copy, array)
    else:
        axis = int(len(array) == 1)
        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(fill, *(np.array_split(x, cores(), axis) for x in (copy, array))))
    return copy
