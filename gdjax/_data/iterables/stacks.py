"""Stacks the batches of an iterable, so that one compiled call takes many."""

import time
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from gdjax._data import columns
from gdjax._data.iterables.reader import BatchReader
from gdjax._devices import aligned_empty
from gdjax._types import Leaves

STACK_ELEMENTS = 2**21
WINDOW_BATCHES = 1024
# The first shapes that occur share their windows, as a loader's full and last batches should.
# A window ends at any other, since each further shape in it would take compiling all again.
_SHARED_SHAPES = 2
# A window takes this share of the time so far to fill, so that a short run soon starts.
_TIME_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 0.25, 0.002, 0.05
_ROWS_TO_JUDGE = 16  # whether a column varies too little for float32


class Stack(NamedTuple):
    """Batches of one shape."""

    arrays: Leaves  # each (capacity, rows, ...), so that one program serves however full it is
    steps: list[int]  # of the batches that it holds

    @classmethod
    def empty(cls, shapes: Any) -> Stack:
        elements = max(1, sum(np.prod(shape, dtype=int) for shape, _ in shapes))
        capacity = max(1, min(WINDOW_BATCHES, STACK_ELEMENTS // elements))
        return cls([aligned_empty((capacity, *shape), dtype) for shape, dtype in shapes], [])

    def batch(self, slot: int) -> Leaves:
        return [array[slot] for array in self.arrays]


class Stretch(NamedTuple):
    """Consecutive batches: a window, while it is on the host."""

    first: int  # the step of the first
    end: int
    stacks: list[Stack]
    epoch_ends: list[int]  # the steps at which a pass ended

    def batch(self, step: int) -> Leaves:
        return next(x.batch(x.steps.index(step)) for x in self.stacks if step in x.steps)


class Stacker:
    def __init__(self, reader: BatchReader) -> None:
        self._reader = reader
        self._shared: list[Hashable] = []
        self._error: BaseException | None = None
        self._began, self._is_judged = time.monotonic(), False

    def read(self) -> Stretch | None:
        """None at the end. The loader's error comes after all the batches before it."""
        reader, stacks = self._reader, dict[Hashable, Stack]()
        first, known_passes = reader.step, len(reader.pass_starts)
        try:
            if not self._error:
                self._fill(stacks)
        except BaseException as error:
            self._error = error
        if reader.step > first:
            converted = list(map(self._for_jax, stacks.values()))
            return Stretch(first, reader.step, converted, reader.pass_starts[known_passes:])
        if self._error:
            raise self._error
        return None

    def _fill(self, stacks: dict[Hashable, Stack]) -> None:
        """Until a stack is full, time is up, or a batch's shape belongs in another window."""
        reader, shared, now = self._reader, self._shared, time.monotonic()
        seconds = min(max(_TIME_SHARE * (now - self._began), _LEAST_SECONDS), _MOST_SECONDS)
        # The first batch is wanted at once.
        deadline, last = now + seconds if shared else now, reader.step + WINDOW_BATCHES
        while reader.step < last and (batch := reader.peek()) is not None:
            shapes = tuple([(array.shape, array.dtype) for array in batch])
            if shapes not in stacks:
                reader.check(batch)
                if shapes not in shared and len(shared) < _SHARED_SHAPES:
                    shared.append(shapes)
                wanted = shared if shapes in shared else [shapes]
                if any(other not in wanted for other in stacks):
                    return
                stacks |= {other: Stack.empty(other) for other in wanted if other not in stacks}
            arrays, steps = stacks[shapes]
            # Copied before the next is asked for, since a loader may reuse its arrays.
            for array, values in zip(arrays, batch, strict=True):
                array[len(steps)] = values
            steps.append(reader.step)
            reader.move_on()
            if len(steps) == len(arrays[0]) or time.monotonic() >= deadline:
                return

    def _for_jax(self, stack: Stack) -> Stack:
        """In the types that JAX computes in."""
        length, converted = len(stack.steps), []
        judges = not self._is_judged and length * stack.arrays[0].shape[1] >= _ROWS_TO_JUDGE
        self._is_judged |= judges
        for leaf, array in enumerate(stack.arrays):

            def label(slot: int, leaf: int = leaf) -> columns.Label:
                return self._reader.source([], stack.steps[slot]).label(leaf)

            batches = array[:length]
            if judges and array.dtype.kind == "f":
                columns.refuse_too_fine(np.concatenate(batches)[None], label)
            if (dtype := columns.device_dtype(array)) != array.dtype:
                array = aligned_empty(array.shape, dtype)
                array[:length] = columns.cast(batches, label)
            converted.append(array)
        return Stack(converted, stack.steps)
