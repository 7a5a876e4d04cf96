"""Traces the user's functions into the task that the core runs."""

import collections
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp

from gdjax._core.task import Batching, ByShape, Task
from gdjax._data.data import Data
from gdjax._problem.arguments import Arguments
from gdjax._problem.layout import Layout
from gdjax._problem.objective import Objective
from gdjax._problem.optimizer import Choice
from gdjax._tracing.traced import Traced, batch_key, trace
from gdjax._types import Function, Leaves


class Functions(NamedTuple):
    """A problem's, before they are traced."""

    loss: Objective
    swept: Collection[str]  # the keywords of the loss that a grid sets
    optimizer: Choice

    def with_step_loss(self, task: Task, batches: list[Leaves]) -> Task:
        """The task for steps on batches of other shapes, as an iterable may give."""
        loss, shapes = self.loss, self.loss.shapes.params
        with task.placement.precision():
            step_loss = {batch_key(batch): loss.trace(batch, training=True) for batch in batches}
            optimizer = self.optimizer.trace(loss.layout, shapes, step_loss, projects=False)
        return dataclasses.replace(task, step_loss=step_loss, optimizer=optimizer)


def build_task(
    arguments: Arguments,
    functions: Functions,
    batching: Batching,
    validation: Data | None,
    runs: int,
) -> tuple[Task, tuple[str, ...]]:
    """Trace each function for every shape that it will meet. Also names the history's columns."""
    loss, swept, optimizer = functions
    data, layout, shapes = loss.data, loss.layout, loss.shapes.params

    def trace_whole(name: str, function: Function, on: Data | None) -> tuple[ByShape, list[str]]:
        scorer = loss.scorer(name, function, on, swept)
        return scorer.trace_for([on.rows if on else 0]), scorer.findings.logs

    sizes = batching.sizes_in(batching.rows)
    score_loss, step_loss = loss.trace_for(sizes), loss.trace_for(sizes, training=True)
    for traced in (*step_loss.values(), *score_loss.values()):
        _refuse_unread_mask(traced, data)
    validation_loss, validation_logs = None, loss.findings.logs
    if function := arguments.validation_loss:
        validation_loss, validation_logs = trace_whole("validation_loss", function, validation)
    elif validation:
        held_out = dataclasses.replace(loss, data=validation)
        score_loss |= held_out.trace_for(batching.sizes_in(validation.rows))
    metrics = [
        trace_whole(f"metrics[{name!r}]", metric, validation or data)[0]
        for name, metric in arguments.metrics.items()
    ]
    project = _trace_projection(arguments.project, layout, shapes) if arguments.project else None
    task = Task(
        data=data,
        validation=validation,
        step_loss=step_loss,
        score_loss=score_loss,
        validation_loss=validation_loss,
        metrics=metrics,
        project=project,
        optimizer=optimizer.trace(layout, shapes, step_loss, projects=project is not None),
        batching=batching,
        placement=arguments.devices,
        splits_rows=runs == 1 and len(arguments.devices.devices) > 1,
    )
    validated = [f"validation_{name}" for name in ("loss", *validation_logs) if validation]
    names = "loss", *loss.findings.logs, *validated, *arguments.metrics
    _refuse_repeats(*names, *(["step"] if arguments.record_every else []))
    return task, names


def _refuse_unread_mask(loss: Traced, data: Data | None) -> None:
    if data and data.is_padded and not loss.inputs_of(slice(1))[1][-1]:
        raise ValueError(
            "The loss takes mask, so the data sets are padded, but its value ignores the mask and "
            "would count the padding. Use it, as in jnp.mean(errors, where=mask)."
        )


def _refuse_repeats(*names: str) -> None:
    ((name, count),) = collections.Counter(names).most_common(1)
    if count > 1:
        raise ValueError(
            f"The history would have two columns named {name!r}. Rename that log or metric."
        )


def _trace_projection(project: Function, layout: Layout, shapes: Leaves) -> Traced:
    def projected(params: Leaves) -> Leaves:
        # A projection onto a ball would count state in the norm.
        tree = (
            layout.trained_only(params)
            if layout.declared
            else layout.without_state().rebuild(params)
        )
        result = project(tree)
        try:
            leaves = [jnp.asarray(leaf) for leaf in layout.select(result)]
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"project must return parameters like those it is given: {error}"
            ) from None
        for name, new, old in zip(layout.names, leaves, params, strict=True):
            if new.shape != old.shape:
                raise ValueError(f"project changed {name} from shape {old.shape} to {new.shape}.")
        return [new.astype(old.dtype) for new, old in zip(leaves, params, strict=True)]

    return trace("project", projected, shapes)
