"""Reads the data sets of a grid, and pads those that may then share a program."""

from gdjax._data import ragged
from gdjax._data.source import Source, read
from gdjax._problem import iterables
from gdjax._problem.arguments import Arguments
from gdjax._problem.grid import Axis, Grid
from gdjax._problem.signature import filled_by_name
from gdjax._types import Function


def read_sources(arguments: Arguments, grid: Grid) -> dict[str, list[Source | None]]:
    """One for each value along the axes `data` and `validation_data`."""
    held_out = _read("validation_data", grid["validation_data"])
    if arguments.feed:
        _refuse_with_iterable(grid)
        return {"data": [arguments.feed.first_batch], "validation_data": held_out}
    training = _read("data", grid["data"])
    # Padding would change the steps of an epoch, and the rows of each.
    if all(size is None for size in grid["batch_size"].values) and "loss.mask" not in grid:
        loss, metrics = arguments.loss, list(arguments.metrics.values())
        training = _padded_for([loss, *([] if all(held_out) else metrics)], training)
        held_out = _padded_for([arguments.validation_loss or loss, *metrics], held_out)
    return {"data": training, "validation_data": held_out}


def _read(name: str, axis: Axis) -> list[Source | None]:
    sources: list[Source | None] = []
    for i, value in enumerate(axis.values):
        title = f"grid[{name!r}][{i}]" if axis.title else name
        sources.append(None if value is None else read(value, title, sources[0] if i else None))
    return sources


def _padded_for(readers: list[Function], sources: list[Source | None]) -> list[Source | None]:
    """As they are, unless every function that reads them takes a mask."""
    if len(present := list(filter(None, sources))) < max(2, len(sources)):
        return sources
    trees = (x.unflatten([0] * x.num_leaves) for x in {source.structure for source in present})
    counts = {len(tree) if isinstance(tree, tuple) else 1 for tree in trees}
    all_mask = all("mask" in filled_by_name(f, count) for f in readers for count in counts)
    return [*ragged.padded(present)] if all_mask else sources


def _refuse_with_iterable(grid: Grid) -> None:
    if any(size is not None for size in grid["batch_size"].values):
        iterables.refuse("batch_size", "it gives its own batches")
    if any(isinstance(rate, str) for rate in grid["learning_rate"].values):
        iterables.refuse(
            "learning_rate='auto'",
            "its search reads the data many times. Sweep over rates, which share each batch",
        )
