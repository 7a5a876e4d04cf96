"""Traces the user's functions into the task that the core runs."""

from collections.abc import Collection

import jax.numpy as jnp

from gdjax._core.task import Batching, Task
from gdjax._data.data import Data
from gdjax._problem.arguments import Arguments
from gdjax._problem.objective import Objective
from gdjax._problem.optimizer import Choice
from gdjax._problem.params import Layout
from gdjax._tracing.traced import Traced, trace
from gdjax._types import Function, Leaves


def build_task(
    arguments: Arguments,
    loss: Objective,
    swept: Collection[str],
    optimizer: Choice,
    shapes: Leaves,
    validation: Data | None,
    batch_size: int,
    runs: int,
) -> Task:
    """Trace each function for every shape that it will meet. `batch_size` is 0 for all rows."""
    data, layout = loss.data, loss.layout
    batching = Batching(data.rows if data else 0, batch_size, arguments.shuffle and batch_size > 0)

    def trace_whole(name: str, function: Function, on: Data | None) -> Traced:
        return loss.scorer(name, function, on, swept).trace(shapes, on.rows if on else 0)

    sizes = batching.sizes_in(batching.rows)
    step_loss = {rows: loss.trace(shapes, rows, training=True) for rows in sizes}
    validation_loss = None
    if arguments.validation_loss:
        validation_loss = trace_whole("validation_loss", arguments.validation_loss, validation)
    elif validation:
        sizes += batching.sizes_in(validation.rows)
    # Without a key, a score is the very function that a step evaluates.
    score_loss = {} if loss.key_parameter else dict(step_loss)
    score_loss |= {rows: loss.trace(shapes, rows) for rows in sizes if rows not in score_loss}
    metrics = [
        trace_whole(f"metrics[{name!r}]", metric, validation or data)
        for name, metric in arguments.metrics.items()
    ]
    project = _trace_projection(arguments.project, layout, shapes) if arguments.project else None
    return Task(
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


def _trace_projection(project: Function, layout: Layout, shapes: Leaves) -> Traced:
    def projected(params: Leaves) -> Leaves:
        result = project(layout.rebuild(params))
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
