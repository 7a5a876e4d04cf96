"""Applies the check of integers to each function of a problem, and to the data that it reads."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gdjax._core.task import ByShape
from gdjax._data.data import place
from gdjax._data.iterables.feed import Feed
from gdjax._data.iterables.stacks import Stack
from gdjax._data.source import Source
from gdjax._problem.guards.integers import IntegerCheck, Probe, Reading
from gdjax._problem.problem import Problem
from gdjax._tracing.traced import batch_key, shape_of


def integer_checks(problem: Problem) -> Iterator[IntegerCheck]:
    """One for each function that may misread an integer."""
    readings = (reading for reading in _readings(problem) if reading.function.uses_integers)
    return filter(None, (IntegerCheck.if_needed(reading, _start(problem)) for reading in readings))


def refuse_misread_batches(problem: Problem, feed: Feed, stack: Stack) -> None:
    """For batches of an iterable, before any step takes them."""
    shapes = list(map(shape_of, stack.batch(0)))
    with problem.task.placement.precision():
        function = problem.functions.loss.trace(shapes, training=True)
    if not (function.uses_integers and (filled := len(stack.steps))):
        return

    def check_for(source: Source) -> IntegerCheck | None:
        return IntegerCheck.if_needed(
            Reading("the loss", function, None, [source]), _start(problem)
        )

    def refuse(check: IntegerCheck | None, source: Source) -> None:
        if check:
            data = place([source], problem.task.placement)
            reading = check.reading._replace(data=data, sources=[source])
            dataclasses.replace(check, reading=reading).refuse()

    def joined(batches: Any) -> Source:
        arrays = [array[batches] for array in stack.arrays]
        rows = [x.reshape(len(x) * x.shape[1], *x.shape[2:]) for x in arrays]
        return feed.source(rows, stack.steps[0])

    if check := check_for(joined(slice(filled))):
        # Batches repeat to fill one of a few lengths, so that few rehearsals are compiled.
        length = min(len(stack.arrays[0]), 8 ** math.ceil(math.log(filled, 8)))
        try:
            refuse(check, joined(np.arange(length) % filled))
        except ValueError:  # Now find which batch it is.
            for slot, step in enumerate(stack.steps):
                refuse(check_for(source := feed.source(stack.batch(slot), step)), source)
            raise


def _start(problem: Problem) -> Probe:
    starts, has_gradient = problem.starts, problem.task.optimizer.traits.has_gradient
    params, state, keywords = jax.tree.map(
        lambda x: x[0], (starts.params, starts.state, problem.settings.loss)
    )
    return Probe(params, state, keywords, list(has_gradient))


def _readings(problem: Problem) -> Iterator[Reading]:
    task, training = problem.task, (problem.task.data, problem.sources)
    scored = (task.validation, problem.validation_sources) if task.validation else training

    def reading(name: str, function: ByShape, data: Any, sources: Sequence[Source]) -> Reading:
        # The trace for the most rows of these data, and the most sparse entries.
        is_cut = name == "the loss" and data
        rows = task.batching.sizes_in(data.rows)[0] if is_cut else data.rows if data else 0
        batch = data.shapes_for_loss(rows)[-1] if data else []
        return Reading(name, function[batch_key(batch)], data, sources)

    yield reading("the loss", task.step_loss, *training)
    if task.validation_loss:
        yield reading("validation_loss", task.validation_loss, *scored)
    elif task.validation:
        yield reading("the loss", task.score_loss, *scored)
    for name, metric in zip(problem.arguments.metrics, task.metrics, strict=True):
        yield reading(f"metrics[{name!r}]", metric, *scored)
