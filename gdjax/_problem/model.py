"""Everything that compiled code needs to know about a problem, apart from each run's own values."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from gdjax._problem.data import Data
from gdjax._problem.objective import Objective
from gdjax._problem.optimizer import Optimizer
from gdjax._problem.options import Options
from gdjax._problem.params import Layout
from gdjax._problem.placement import Placement
from gdjax._problem.stream import Reader
from gdjax._problem.traced import Traced, trace
from gdjax._types import Function, Leaves


@dataclasses.dataclass(frozen=True)
class Plan:
    """What shapes the compiled loop. The budget and the thresholds do not."""

    rows: int | None
    batch_size: int | None  # None for batch descent
    shuffle: bool
    takes_key: bool
    checks_gradient: bool
    keeps_best: bool
    keeps_trajectory: bool
    placement: Placement
    splits_rows: bool  # whether the devices share each batch, rather than the runs

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size) if self.rows and self.batch_size else 1

    def batch_rows(self, rows: int | None) -> list[int | None]:
        """The row counts of the batches that a data set of `rows` rows is cut into."""
        if rows is None or self.batch_size is None or rows <= self.batch_size:
            return [rows]
        return [size for size in (self.batch_size, rows % self.batch_size) if size]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A pytree of the arrays that all runs share: their data, and what their functions captured."""

    data: Data | None
    validation: Data | None
    # The loss by a batch's row count, which is 0 without data.
    step_loss: dict[int, Traced]
    score_loss: dict[int, Traced]
    validation_loss: Traced | None
    metrics: list[Traced]
    project: Traced | None
    optimizer: Optimizer = dataclasses.field(metadata={"static": True})
    plan: Plan = dataclasses.field(metadata={"static": True})

    @property
    def key(self) -> Hashable:
        """Equal for models that compile to the same code."""
        parts = {name: x for name, x in vars(self).items() if name not in ("optimizer", "plan")}
        leaves, structure = jax.tree.flatten(parts, is_leaf=lambda x: isinstance(x, Traced | Data))
        return structure, tuple(x.key for x in leaves), self.optimizer.traits.key, self.plan

    @property
    def functions(self) -> list[Traced]:
        parts = self.step_loss, self.score_loss, self.validation_loss, self.metrics, self.project
        return jax.tree.leaves(parts, is_leaf=lambda x: isinstance(x, Traced))

    @property
    def readers(self) -> list[Reader]:
        return [data.reader for data in (self.data, self.validation) if data and data.reader]

    def shared_out(self, batch: Leaves) -> Leaves:
        return self.plan.placement.split_rows(batch) if self.plan.splits_rows else batch

    @property
    def score_dtype(self) -> Any:
        result: Any = next(iter(self.score_loss.values())).jaxpr.outvars[0].aval
        return result.dtype


def build_model(
    options: Options,
    loss: Objective,
    optimizer: Optimizer,
    validation: Data | None,
    batch_size: int | None,
    runs: int,
) -> Model:
    """Trace each of the user's functions for every shape that it will meet."""
    data, layout, shapes = loss.data, loss.layout, optimizer.param_shapes
    rows = data.rows if data else None
    plan = Plan(
        rows=rows,
        batch_size=batch_size,
        shuffle=options.shuffle and batch_size is not None,
        takes_key=loss.key_parameter is not None,
        checks_gradient=options.gtol is not None,
        keeps_best=options.patience is not None,
        keeps_trajectory=options.trajectory,
        placement=options.devices,
        splits_rows=runs == 1 and len(options.devices.devices) > 1,
    )

    def trace_whole(name: str, function: Function, on: Data | None) -> Traced:
        return Objective(name, function, layout, on).trace(shapes, on.rows if on else None)

    step_loss = {n or 0: loss.trace(shapes, n, training=True) for n in plan.batch_rows(rows)}
    score_loss = {} if plan.takes_key else dict(step_loss)
    scored = plan.batch_rows(rows)
    validation_loss = None
    if options.validation_loss:
        validation_loss = trace_whole("validation_loss", options.validation_loss, validation)
    elif validation:
        scored += plan.batch_rows(validation.rows)
    for n in scored:
        if (n or 0) not in score_loss:
            score_loss[n or 0] = loss.trace(shapes, n)
    metrics = [
        trace_whole(f"metrics[{name!r}]", metric, validation or data)
        for name, metric in options.metrics.items()
    ]
    project = _trace_projection(options.project, layout, shapes) if options.project else None
    return Model(
        data, validation, step_loss, score_loss, validation_loss, metrics, project, optimizer, plan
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
