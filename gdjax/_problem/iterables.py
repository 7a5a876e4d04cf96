"""Opens the iterables of batches among a call's arguments, and refuses what cannot go with them."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from gdjax._data.iterables.feed import Bookmark, Feed
from gdjax._data.iterables.reader import BatchReader, is_iterable_of_batches, is_one_shot
from gdjax._data.source import conform
from gdjax._problem.arguments import Arguments
from gdjax._problem.signature import takes_several_arrays
from gdjax._types import Function, Leaves, PyTree

MAX_VALIDATION_BYTES = 2**31
MAX_VALIDATION_BATCHES = 50_000


def holds_batches(data: PyTree, reader: Function) -> bool:
    """A list is a pytree of data, unless it holds tuples and `reader` cannot take it whole."""
    if isinstance(data, collections.deque) and data and isinstance(data[0], dict):
        return True
    if (
        type(data) in (list, collections.deque)
        and data
        and all(type(batch) in (tuple, list) for batch in data)
    ):
        return all(batch and np.ndim(batch[0]) for batch in data) and takes_several_arrays(reader)
    return is_iterable_of_batches(data)


@contextlib.contextmanager
def opened(arguments: Arguments, earlier: Bookmark | None = None) -> Iterator[Arguments]:
    """With a `Feed` for an iterable of data, and with arrays for one of validation data."""
    scorer = arguments.validation_loss or arguments.loss
    if holds_batches(arguments.validation_data, scorer):
        if arguments.validation_data is arguments.data and is_one_shot(arguments.data):
            raise ValueError(
                "data and validation_data are one iterator, which gives one pass only."
            )
        arrays = _gathered(arguments.validation_data, takes_several_arrays(scorer))
        arguments = dataclasses.replace(arguments, validation_data=arrays)
    if not holds_batches(arguments.data, arguments.loss):
        yield arguments
        return
    _refuse_what_needs_arrays(arguments)
    feed = Feed(
        arguments.data,
        spreads_lists=takes_several_arrays(arguments.loss),
        steps=arguments.steps,
        epochs=arguments.epochs,
        record_every=arguments.record_every,
        placement=arguments.devices,
        earlier=earlier,
    )
    with contextlib.closing(feed):
        feed.begin()
        data = feed.first_batch.structure.unflatten(feed.first_batch.arrays)
        yield dataclasses.replace(arguments, data=data, feed=feed)


def refuse(name: str, reason: str) -> None:
    raise ValueError(f"{name} cannot be used with an iterable of batches as data: {reason}.")


def refuse_without_steps(name: str) -> None:
    refuse(f"{name} with epochs", "it must know the number of steps ahead. Give steps instead")


def _refuse_what_needs_arrays(arguments: Arguments) -> None:
    if is_one_shot(arguments.data) and (arguments.epochs or 0) > 1:
        raise ValueError(
            f"epochs={arguments.epochs} needs several passes, but data is a one-shot iterator, "
            "such as a generator. Give an object whose __iter__ starts afresh, as a loader's "
            "does, or give steps or epochs=1."
        )
    if is_one_shot(arguments.data) and arguments.patience and not arguments.record_every:
        refuse("patience without record_every", "its one pass would give a single score")
    if arguments.gtol is not None:
        refuse("gtol", "it needs the gradient on all the data. Use patience, or give arrays")
    if arguments.metrics and arguments.validation_data is None:
        refuse(
            "metrics without validation_data",
            "they would take another pass. Have the loss return them as logs",
        )
    if arguments.trajectory and arguments.steps is None:
        refuse_without_steps("trajectory=True")
    if arguments.devices.spans_hosts:
        refuse("devices on several hosts", "each host would read batches of its own")


def _gathered(iterable: Any, spreads_lists: bool) -> PyTree:
    """It is scored many times, and so read once."""
    name, batches, size = "validation_data", list[Leaves](), 0
    reader = BatchReader(iterable, name, spreads_lists=spreads_lists, steps=None, passes=1)
    with contextlib.closing(reader):
        while (batch := reader.peek()) is not None:
            reader.check(batch)
            batches.append([array.copy() for array in batch])
            size += sum(array.nbytes for array in batch)
            if size > MAX_VALIDATION_BYTES or len(batches) > MAX_VALIDATION_BATCHES:
                raise ValueError(
                    f"{name} is read once and kept, up to {MAX_VALIDATION_BYTES // 2**30} GiB and "
                    f"{MAX_VALIDATION_BATCHES:,} batches, but it has more. Give a part of it, as "
                    "with itertools.islice."
                )
            # They are joined into one set, so their rows must have one shape.
            conform(reader.source(batch, reader.step), first := reader.source(batches[0], 0))
            reader.move_on()
    if not batches:
        raise ValueError(f"{name} is empty: it gave no batches.")
    return first.structure.unflatten(map(np.concatenate, zip(*batches, strict=True)))
