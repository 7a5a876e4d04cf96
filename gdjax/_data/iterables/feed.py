"""Feeds an iterable's batches to the runs, a window at a time, while a thread reads ahead."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gdjax._core.loop import Place, Window
from gdjax._core.state import NEVER
from gdjax._data.iterables import stacks
from gdjax._data.iterables.reader import BatchReader, is_one_shot
from gdjax._data.iterables.stacks import Stacker, Stretch
from gdjax._data.source import Source
from gdjax._devices import Placement
from gdjax._tracing.traced import shape_of
from gdjax._types import Leaves, PyTree

_WINDOWS_AHEAD = 2
_WINDOWS_KEPT = 2  # `rewind` may go back into the one before the present


@dataclasses.dataclass
class Bookmark:
    """Keeps the batches that were read ahead from a one-shot iterator, but not used.

    A result holds it, so that resuming on the very same iterator loses none. Each call that reads
    the iterator takes those first, and puts back what it leaves.
    """

    iterator: Callable[[], Any] = lambda: None  # gives it, or None once it is gone
    step: int = 0  # of the first unused batch
    unused: collections.deque[PyTree] = dataclasses.field(default_factory=collections.deque)

    def take_unused(self) -> Iterator[PyTree]:
        while self.unused:
            yield self.unused.popleft()

    def __reduce__(self) -> tuple[Any, ...]:
        return Bookmark, ()


class Feed:
    """It is also the core's `Calendar`, as far as it has read: no pass says its length ahead."""

    def __init__(
        self,
        iterable: Iterable[Any],
        *,
        spreads_lists: bool,
        steps: int | None,
        epochs: int | None,
        record_every: int | None,
        placement: Placement,
        earlier: Bookmark | None,
    ) -> None:
        self.bookmark = Bookmark(_weakly(iterable)) if is_one_shot(iterable) else Bookmark()
        if earlier and earlier.iterator() is iterable:
            self.bookmark, iterable = earlier, itertools.chain(earlier.take_unused(), iterable)
        first_step = self.bookmark.step
        self._reader = BatchReader(
            iterable,
            "data",
            spreads_lists=spreads_lists,
            steps=steps,
            passes=epochs,
            first_step=first_step,
        )
        self._stacker, self.first_step = Stacker(self._reader), first_step
        self.budget = steps if steps is not None else int(NEVER) - 1 if epochs else 0
        self.is_dry = False  # whether it has ended before the budget
        self.epoch_ends = np.zeros(0, np.int32)
        self._epochs, self._record_every, self._placement = epochs, record_every, placement
        self._known_until = 0  # the step up to which `epoch_ends` is complete
        self._kept = collections.deque[tuple[Stretch, Window]](maxlen=_WINDOWS_KEPT)
        self._ahead = collections.deque[Future[Stretch | None]]()
        self._pool: ThreadPoolExecutor | None = ThreadPoolExecutor(1)
        self._x64 = jax.config.jax_enable_x64  # may be set for this thread alone

    def begin(self) -> None:
        """Read the first batch, from which the problem takes its shapes."""
        self._read_ahead(1)
        if not (stretch := self._ahead[0].result()):
            raise ValueError(
                "data is empty: it gave no batches. A generator is used up after one pass, so "
                "make a new one for each call."
            )
        self.first_batch = self.source(
            [x.copy() for x in stretch.batch(stretch.first)], stretch.first
        )
        self.first_window = jax.tree.map(shape_of, self._window(stretch))

    def read_to(self, step: int) -> Stretch | None:
        """Move on to the stretch that holds the batch of `step`. None if there is no such batch."""
        while step < self.budget and not (self._kept and step < self._kept[-1][0].end):
            self._read_ahead(1 + _WINDOWS_AHEAD)
            if not (stretch := self._ahead[0].result()):
                self.is_dry = self._reader.is_dry
                self.budget = self.budget if self.is_dry else self._known_until
                return None
            ends = [end for end in stretch.epoch_ends if end > self._known_until]
            self.epoch_ends = np.append(self.epoch_ends, np.array(ends, np.int32))
            self._known_until = max(self._known_until, stretch.end)
            self._kept.append((stretch, jax.tree.map(self._placement.put, self._window(stretch))))
            self._ahead.popleft()
        return self.kept(step)[0] if step < self.budget else None

    def kept(self, step: int) -> tuple[Stretch, Window]:
        return next(pair for pair in self._kept if step < pair[0].end)

    def kept_batch(self, step: int) -> Source | None:
        holders = (stretch for stretch, _ in self._kept if stretch.first <= step < stretch.end)
        return next((self.source(stretch.batch(step), step) for stretch in holders), None)

    def source(self, batch: Leaves, step: int) -> Source:
        return self._reader.source(batch, step)

    def restore(self, epoch_ends: np.ndarray, step: int) -> None:
        """Take the calendar of saved work that has come to `step`."""
        if step >= self._known_until:
            self.epoch_ends, self._known_until = epoch_ends, step
        if self._epochs and len(epoch_ends) >= self._epochs:
            self.budget = int(epoch_ends[self._epochs - 1])

    def close(self, used: int = 0) -> None:
        """End the thread. `used` are the steps that were taken."""
        if not (pool := self._pool):
            return
        self._reader.last_step = 0  # The thread stops before its next batch.
        self._pool, held = None, pool.submit(self._reader.close)
        pool.shutdown()
        read = [stretch for stretch, _ in self._kept]
        read += filter(None, (x.result() for x in self._ahead if not x.exception()))
        if self._reader.is_one_shot and read:
            self.bookmark.step = max(used, read[0].first)
            batches = (x.batch(step) for x in read for step in range(max(used, x.first), x.end))
            structure = self.source([], 0).structure
            self.bookmark.unused.extendleft(
                [*map(structure.unflatten, batches), *held.result()][::-1]
            )

    def epochs_in(self, steps: Any) -> Any:
        return (np.searchsorted(self.epoch_ends, steps) + 1) * (steps > 0)

    def entries_done(self, steps: Any) -> Any:
        if self._record_every:
            return steps // self._record_every
        return np.searchsorted(self.epoch_ends, steps, side="right")

    def step_of(self, entry: Any) -> Any:
        if self._record_every:
            return np.minimum(np.int64(self._record_every) * entry, NEVER).astype(np.int32)
        steps = np.concatenate([[0], self.epoch_ends, [NEVER]], dtype=np.int32)
        return steps.take(entry, mode="clip")

    def _read_ahead(self, windows: int) -> None:
        def read() -> Stretch | None:
            with jax.enable_x64(self._x64):
                return self._stacker.read()

        while self._pool and len(self._ahead) < windows:
            self._ahead.append(self._pool.submit(read))

    def _window(self, stretch: Stretch) -> Window:
        steps = stretch.first + np.arange(stacks.WINDOW_BATCHES)
        stack_numbers, slots = np.zeros((2, len(steps)), np.int32)
        for number, stack in enumerate(stretch.stacks):
            places = np.array(stack.steps, int) - stretch.first
            stack_numbers[places], slots[places] = number, np.arange(len(places))
        changes = np.append(steps[1:][np.diff(stack_numbers) != 0], NEVER)
        entries = self.entries_done(steps) + 1
        places = Place(
            stack=stack_numbers,
            slot=slots,
            stack_end=changes[np.searchsorted(changes, steps, side="right")].astype(np.int32),
            entry=entries.astype(np.int32),
            entry_end=self.step_of(entries),
        )
        return Window([stack.arrays for stack in stretch.stacks], np.int32(stretch.first), places)


def _weakly(iterator: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(iterator)
    except TypeError:  # Such as a `zip`.
        return lambda: iterator
