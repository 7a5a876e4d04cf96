"""A loss as a float64 function of one real vector, for looking at it rather than descending it."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.state import Start
from gdjax._core.task import Context
from gdjax._data.data import place
from gdjax._data.source import read, refuse_non_finite
from gdjax._devices import Placement
from gdjax._problem.arguments import function
from gdjax._problem.objective import Objective
from gdjax._problem.params import split
from gdjax._tracing.fingerprint import equations
from gdjax._tracing.traced import shape_of
from gdjax._types import Function, Leaves, PyTree


class Landscape:
    """Make and use it under `jax.enable_x64(True)`. A complex number takes two entries."""

    def __init__(self, loss: Function, params: PyTree, data: PyTree) -> None:
        function("loss", loss)
        self.layout, leaves = split(params)
        self._leaves = [_widen(leaf) for leaf in leaves]
        self.point = self.flatten(self._leaves)
        self._source = None if data is None else read(data, "data")
        self._data, self._batch = None, []
        if self._source:
            self._data = place([self._source], Placement.on(None))
            self._batch = jax.tree.map(_widen, self._data.unpacked(0, self._data.whole(0), 0))
        shapes = Start(list(map(shape_of, self._leaves)), [], None)
        self._objective = Objective("loss", loss, self.layout, shapes, self._data)
        self._traced = self._objective.trace(jax.tree.map(shape_of, self._batch))
        self._value = jax.jit(self._loss)
        self._gradient = jax.jit(jax.grad(self._loss))
        self._values = jax.jit(functools.partial(_map_values, self._loss))
        self._curvature = jax.jit(functools.partial(_hessian_times, self._loss))

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What the loss takes at `point`."""
        params = self.layout.rebuild(jax.device_put(self._leaves))
        return params, *(self._data.arguments(self._batch) if self._data else ())

    @property
    def precision(self) -> float:
        """The rounding unit of the loss, which is float64's unless the loss itself narrows it."""
        narrowing = (e for e in equations(self._traced.jaxpr) if "new_dtype" in e.params)
        dtypes = {eqn.params["new_dtype"] for eqn in narrowing} | {np.dtype(float)}
        return max(float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, jnp.inexact))

    @property
    def leaf_ranges(self) -> list[range]:
        ends = np.cumsum([0, *(leaf.nbytes // 8 for leaf in self._leaves)])
        return [range(*pair) for pair in itertools.pairwise(ends)]

    def name(self, entry: int) -> str:
        """How a user would reach an entry of the vector, such as `params['w'][2, 0]`."""
        number = next(i for i, entries in enumerate(self.leaf_ranges) if entry in entries)
        leaf, offset = self._leaves[number], entry - self.leaf_ranges[number].start
        index = np.unravel_index(offset * 8 // leaf.itemsize, leaf.shape)
        return self.layout.names[number] + (f"[{', '.join(map(str, index))}]" if index else "")

    def flatten(self, leaves: Leaves) -> np.ndarray:
        pairs = zip(leaves, self._leaves, strict=True)
        return np.concatenate([np.array(x, like.dtype).ravel().view(float) for x, like in pairs])

    def value(self, point: np.ndarray) -> float:
        return float(self._value(point, self._batch))

    def values(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self._values(points, self._batch))

    def gradient(self, point: np.ndarray) -> np.ndarray:
        return np.asarray(self._gradient(point, self._batch))

    def hessian_times(self, vector: np.ndarray) -> np.ndarray:
        return np.array(self._curvature(self.point, vector, self._batch))

    def refuse_bad_data(self, spoiled: str) -> None:
        if self._source:
            refuse_non_finite(self._source, spoiled)

    def _loss(self, point: jax.Array, batch: Leaves) -> jax.Array:
        leaves = []
        for like, entries in zip(self._leaves, self.leaf_ranges, strict=True):
            part = point[entries.start : entries.stop]
            part = jax.lax.complex(part[::2], part[1::2]) if np.iscomplexobj(like) else part
            leaves.append(part.reshape(like.shape))
        return self._objective(leaves, batch, Context({}, [], jnp.int32(0))).loss


def _map_values(loss: Function, points: jax.Array, batch: Leaves) -> jax.Array:
    return jax.lax.map(lambda point: loss(point, batch), points)


def _hessian_times(loss: Function, point: jax.Array, vector: jax.Array, batch: Leaves) -> jax.Array:
    return jax.jvp(lambda x: jax.grad(loss)(x, batch), (point,), (vector,))[1]


def _widen(array: Any) -> Any:
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return array.astype(complex if jnp.iscomplexobj(array) else float)
    return array
