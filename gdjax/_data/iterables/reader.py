"""Reads an iterable of batches, pass after pass."""

import bisect
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np

from gdjax._data.source import Source, conform, flatten, read
from gdjax._types import Leaves, PyTree

_END_OF_PASS, _END, _NOTHING = object(), object(), object()


def is_iterable_of_batches(node: Any) -> bool:
    is_array = any(hasattr(node, name) for name in ("shape", "__array__", "to_numpy"))
    is_pytree = not jax.tree_util.all_leaves([node])
    is_container = is_pytree or isinstance(node, Mapping | Sequence | Set)
    return isinstance(node, Iterable) and not is_array and not is_container


def is_one_shot(iterable: Any) -> bool:
    """Some loaders are their own iterator, and reset themselves in an `__iter__` that does work."""
    code = getattr(getattr(type(iterable), "__iter__", None), "__code__", None)
    return isinstance(iterable, Iterator) and not (code and code.co_names)


class BatchReader:
    """Only one thread may move it on, as some loaders are tied to the thread that began them."""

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
        """It gives no batch past `steps`, and begins no pass after `passes`."""
        self.step, self.last_step = first_step, math.inf if steps is None else steps
        self.pass_starts = [0]
        self.is_one_shot = is_one_shot(iterable)
        self.is_dry = False  # whether it ended before either limit
        self._name, self._spreads_lists = name, spreads_lists
        self._items = self._all_items(iterable, passes)
        self._held: Any = _NOTHING  # taken from the iterable, for the present step
        self._like: Any = None  # the first batch, as a `Source`

    def peek(self) -> Leaves | None:
        """The arrays of the present step's batch, valid until `move_on`. None at the end."""
        # The first batch is needed for its shapes, even if no step is.
        if self._like and self.step >= self.last_step:
            return None
        if self._held is _NOTHING:
            self._held = next(self._items, _END)
        return None if self._held is _END else self._arrays(self._held)

    def move_on(self) -> None:
        self.step, self._held = self.step + 1, _NOTHING
        # The end of a pass must be known with its last batch, as the history gets an entry there.
        if not self.is_one_shot:
            self._held = next(self._items, _END)
        if self._held is _END_OF_PASS:
            self.pass_starts.append(self.step)
            self._held = _NOTHING

    def check(self, batch: Leaves) -> None:
        """What `peek` leaves out for speed. It holds for all batches of the same shapes."""
        read(self._like.structure.unflatten(batch), self._name_of(self.step))

    def close(self) -> list[PyTree]:
        """Gives the batch that was taken but not moved past, if there is one."""
        self._items.close()
        return [] if self._held is _NOTHING or self._held is _END else [self._held]

    def source(self, batch: Leaves, step: int) -> Source:
        """The batch of this step, under a name for messages."""
        return self._like._replace(name=self._name_of(step), arrays=batch)

    def _name_of(self, step: int) -> str:
        epoch = bisect.bisect(self.pass_starts, step) - 1
        number = step - self.pass_starts[epoch]
        return f"batch {number}{f' in epoch {epoch}' if epoch else ''} of {self._name}"

    def _all_items(self, iterable: Iterable[Any], passes: int | None) -> Generator[Any]:
        while True:
            iterator = iter(iterable)
            try:
                for item in iterator:  # noqa: UP028, as `yield from` would close the user's own.
                    yield item
            finally:
                if not self.is_one_shot and hasattr(iterator, "close"):
                    iterator.close()  # It may have workers.
            is_empty = self.step == self.pass_starts[-1]
            is_last = len(self.pass_starts) == passes and not is_empty
            if not (self.is_one_shot or is_empty):
                yield _END_OF_PASS
            if self.is_one_shot or is_empty or is_last:
                self.is_dry = not is_last
                return

    def _arrays(self, batch: Any) -> Leaves:
        if self._spreads_lists and type(batch) is list:  # as PyTorch's loaders give
            batch = tuple(batch)
        if (like := self._like) and not any(like.columns):
            leaves, structure = jax.tree.flatten(batch)
            if structure == like.structure:
                arrays: Leaves = [x if type(x) is np.ndarray else _plain(x) for x in leaves]
                if all(x is not None and not x.dtype.hasobject for x in arrays):
                    return arrays
        name, (leaves, _) = self._name_of(self.step), flatten(batch)
        if leaves and np.isscalar(leaves[0]):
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


def _plain(leaf: Any) -> np.ndarray | None:
    """A tensor of JAX or PyTorch as a NumPy array. None for what has to be read with more care."""
    has_gaps = isinstance(leaf, np.ma.MaskedArray) or hasattr(leaf, "to_numpy")
    return np.asarray(leaf) if hasattr(leaf, "__array__") and not has_gaps else None
