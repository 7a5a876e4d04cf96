"""Reads an iterable of batches, and stacks those of one shape for compiled code."""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax._data import columns
from gdjax._data.source import Source, conform, flatten, read
from gdjax._devices import aligned_empty
from gdjax._types import Leaves, PyTree

STACK_ELEMENTS = 2**21
STACK_BATCHES = 1024
# A stack takes this share of the time so far to fill, so that a short run soon starts.
_TIME_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 0.25, 0.002, 0.05
_ROWS_TO_JUDGE = 16  # whether a column varies too little for float32

_END_OF_PASS, _END, _NOTHING = object(), object(), object()


def is_iterable_of_batches(node: Any) -> bool:
    is_array = any(hasattr(node, name) for name in ("shape", "__array__", "to_numpy"))
    is_container = isinstance(node, Mapping | Sequence | Set) or not jax.tree_util.all_leaves(
        [node]
    )
    return isinstance(node, Iterable) and not is_array and not is_container


class Stack(NamedTuple):
    """Consecutive batches of one shape."""

    first: int  # the step of the first
    length: int
    arrays: Leaves  # each (capacity, rows, ...), of which only the first `length` are set
    epoch_ends: list[int]  # the steps at which a pass ended

    @property
    def end(self) -> int:
        return self.first + self.length

    def batch(self, step: int) -> Leaves:
        return [array[step - self.first] for array in self.arrays]


class BatchReader:
    """Only one thread may call `read`, as some loaders are tied to the thread that began them."""

    def __init__(
        self,
        iterable: Iterable[Any],
        name: str,
        *,
        spreads_lists: bool,
        steps: int | None,
        passes: int | None,
        first_step: int = 0,
    ) -> None:
        """It reads no batch past `steps`, and begins no pass after `passes`."""
        self.is_one_shot = isinstance(iterable, Iterator)
        self.is_dry = False  # whether it ended before either limit
        self.cancelled = threading.Event()
        self._name, self._spreads_lists = name, spreads_lists
        self._step, self._last_step = first_step, math.inf if steps is None else steps
        self._pass_starts = [0]
        self._items = self._all_items(iterable, passes)
        self._held: Any = _NOTHING  # read, but not yet in a stack
        self._error: BaseException | None = None
        self._like: Any = None  # the first batch, as a `Source`
        self._began, self._is_judged = time.monotonic(), False

    def read(self) -> Stack | None:
        """None at the end. The loader's error comes after all the batches before it."""
        now, first, length, arrays = time.monotonic(), self._step, 0, []
        seconds = min(max(_TIME_SHARE * (now - self._began), _LEAST_SECONDS), _MOST_SECONDS)
        deadline = now + seconds if self._like else now  # The first batch is wanted at once.
        known_passes = len(self._pass_starts)
        try:
            while not self._error and (batch := self._next_batch()) is not None:
                if not length:
                    arrays = _empty_stack(self.source(batch, self._step, checked=True).arrays)
                    shapes = [(array.shape, array.dtype) for array in batch]
                elif [(array.shape, array.dtype) for array in batch] != shapes:
                    break
                # Copied before the next is asked for, since a loader may reuse its arrays.
                for stack, array in zip(arrays, batch, strict=True):
                    stack[length] = array
                length, self._step, self._held = length + 1, self._step + 1, _NOTHING
                if not self.is_one_shot:
                    self._look_ahead()
                if length == len(arrays[0]) or time.monotonic() >= deadline:
                    break
        except BaseException as error:
            self._error = error
        if not length:
            if self._error:
                raise self._error
            return None
        arrays = self._for_jax(arrays, first, length)
        return Stack(first, length, arrays, self._pass_starts[known_passes:])

    def close(self) -> list[PyTree]:
        """Gives the batch that was read but is in no stack, if there is one."""
        self._items.close()
        return [] if any(self._held is x for x in (_NOTHING, _END)) else [self._held]

    def source(self, batch: Leaves, step: int, *, checked: bool = False) -> Source:
        """The batch of this step, under a name for messages."""
        if checked:
            read(self._like.structure.unflatten(batch), self._name_of(step))
        return self._like._replace(name=self._name_of(step), arrays=batch)

    def _name_of(self, step: int) -> str:
        epoch = int(np.searchsorted(self._pass_starts, step, side="right")) - 1
        number = step - self._pass_starts[epoch]
        return f"batch {number}{f' in epoch {epoch}' if epoch else ''} of {self._name}"

    def _all_items(self, iterable: Iterable[Any], passes: int | None) -> Any:
        while True:
            iterator = iter(iterable)
            try:
                for item in iterator:  # noqa: UP028, as `yield from` would close the user's own.
                    yield item
            finally:
                if not self.is_one_shot and hasattr(iterator, "close"):
                    iterator.close()  # It may have workers.
            is_empty = self._step == self._pass_starts[-1]
            is_last = len(self._pass_starts) == passes and not is_empty
            if not (self.is_one_shot or is_empty):
                yield _END_OF_PASS
            if self.is_one_shot or is_empty or is_last:
                self.is_dry = not is_last
                return

    def _look_ahead(self) -> None:
        """The end of a pass must be known with its last batch, as the history gets an entry."""
        self._held = next(self._items, _END)
        if self._held is _END_OF_PASS:
            self._pass_starts.append(self._step)
            self._held = _NOTHING

    def _next_batch(self) -> Leaves | None:
        # The first batch is needed for its shapes, even if no step is.
        if self._like and (self._step >= self._last_step or self.cancelled.is_set()):
            return None
        if self._held is _NOTHING:
            self._held = next(self._items, _END)
        return None if self._held is _END else self._arrays(self._held)

    def _arrays(self, batch: Any) -> Leaves:
        if self._spreads_lists and type(batch) is list:  # as PyTorch's loaders give
            batch = tuple(batch)
        if like := self._like:
            leaves, structure = jax.tree.flatten(batch)
            if structure == like.structure and not any(like.columns):
                return [x if type(x) is np.ndarray else self._converted(x) for x in leaves]
        name = self._name_of(self._step)
        if flatten(batch)[1].num_leaves and np.isscalar(flatten(batch)[0][0]):
            raise ValueError(
                f"{name} is {batch!r:.60}, but a batch holds arrays with rows along their first "
                "axis. Have the loader group its rows into batches, or gather them into one array."
            )
        source = read(batch, name)
        if source.matrices:
            raise TypeError(
                f"{name} is sparse, but an iterable must give dense batches. Pass the whole sparse "
                "matrix as data, with a batch_size."
            )
        self._like = like or source
        arrays = conform(source, self._like, row_shapes=False).arrays
        return [np.asarray(array[:]) for array in arrays]

    def _converted(self, leaf: Any) -> np.ndarray:
        return np.asarray(columns.to_array(leaf, self._name))

    def _for_jax(self, arrays: Leaves, first: int, length: int) -> Leaves:
        """In the types that JAX computes in."""
        is_judged = self._is_judged or length * arrays[0].shape[1] < _ROWS_TO_JUDGE
        self._is_judged |= not is_judged
        converted = []
        for leaf, array in enumerate(arrays):

            def label(number: int, leaf: int = leaf) -> columns.Label:
                return self.source([], first + number).label(leaf)

            if not is_judged and array.dtype.kind == "f":
                columns.refuse_too_fine(np.concatenate(array[:length])[None], label)
            if (dtype := columns.device_dtype(array)) != array.dtype:
                batches, array = (
                    columns.cast(array[:length], label),
                    aligned_empty(array.shape, dtype),
                )
                array[:length] = batches
            converted.append(array)
        return converted


def _empty_stack(batch: Leaves) -> Leaves:
    """Its shape depends on the batch's alone, so that one program serves however full it is."""
    elements = max(1, sum(array.size for array in batch))
    capacity = max(1, min(STACK_BATCHES, STACK_ELEMENTS // elements))
    return [aligned_empty((capacity, *array.shape), array.dtype) for array in batch]
