"""Everything that compiled code needs to know about a problem, apart from each run's own values."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from gdjax._data.data import Data
from gdjax._data.stream import Reader
from gdjax._devices import Placement
from gdjax._problem.arguments import Arguments
from gdjax._problem.objective import Objective
from gdjax._problem.optimizer import Choice, Optimizer
from gdjax._problem.params import Layout
from gdjax._tracing.traced import Traced, trace, traced_in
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
class Task:
    """A pytree of the arrays that all runs share: their data, and what their functions captured."""

    data: Data | None
    validation: Data | None
    # The loss by a batch's row count, which is 0 without data.
    step_loss: dict[int, Traced]
    score_loss: dict[int, Traced]
    validation_loss: Traced | None
    metrics: list[Traced]
    project: Traced | None
    optimizer: Optimizer
    plan: Plan = dataclasses.field(metadata={"static": True})

    @property
    def key(self) -> Hashable:
        """Equal for models that compile to the same code. A user's code runs only as `Traced`."""
        parts, structure = jax.tree.flatten(self, is_leaf=lambda x: isinstance(x, Traced | Data))
        return structure, tuple(part.key for part in parts)

    @property
    def functions(self) -> list[Traced]:
        """The loss, the scores and the projection."""
        parts = self.step_loss, self.score_loss, self.validation_loss, self.metrics, self.project
        return traced_in(parts)

    @property
    def calls_python(self) -> bool:
        return any(function.calls_python for function in traced_in(self))

    @property
    def skips_bad_batches(self) -> bool:
        return self.optimizer.traits.skips_bad_batches and self.plan.batch_size is not None

    @property
    def draws_from_seed(self) -> bool:
        """Whether the seed changes a run, through its row orders or its keys."""
        jaxpr = next(iter(self.step_loss.values())).jaxpr
        key = jaxpr.invars[-1] if self.plan.takes_key else None
        return self.plan.shuffle or any(atom is key for eqn in jaxpr.eqns for atom in eqn.invars)

    @property
    def readers(self) -> list[Reader]:
        return [data.reader for data in (self.data, self.validation) if data and data.reader]

    def shared_out(self, batch: Leaves) -> Leaves:
        return self.plan.placement.split_rows(batch) if self.plan.splits_rows else batch

    @property
    def score_dtype(self) -> Any:
        result: Any = next(iter(self.score_loss.values())).jaxpr.outvars[0].aval
        return result.dtype


def build_task(
    arguments: Arguments,
    loss: Objective,
    swept: Collection[str],
    optimizer: Choice,
    shapes: Leaves,
    validation: Data | None,
    batch_size: int | None,
    runs: int,
) -> Task:
    """Trace each of the user's functions for every shape that it will meet."""
    data, layout = loss.data, loss.layout
    rows = data.rows if data else None
    plan = Plan(
        rows=rows,
        batch_size=batch_size,
        shuffle=arguments.shuffle and batch_size is not None,
        takes_key=loss.key_parameter is not None,
        checks_gradient=arguments.gtol is not None,
        keeps_best=arguments.patience is not None,
        keeps_trajectory=arguments.trajectory,
        placement=arguments.devices,
        splits_rows=runs == 1 and len(arguments.devices.devices) > 1,
    )

    def trace_whole(name: str, function: Function, on: Data | None) -> Traced:
        return loss.scorer(name, function, on, swept).trace(shapes, on.rows if on else None)

    step_loss = {n or 0: loss.trace(shapes, n, training=True) for n in plan.batch_rows(rows)}
    score_loss = {} if plan.takes_key else dict(step_loss)
    scored = plan.batch_rows(rows)
    validation_loss = None
    if arguments.validation_loss:
        validation_loss = trace_whole("validation_loss", arguments.validation_loss, validation)
    elif validation:
        scored += plan.batch_rows(validation.rows)
    for n in scored:
        if (n or 0) not in score_loss:
            score_loss[n or 0] = loss.trace(shapes, n)
    metrics = [
        trace_whole(f"metrics[{name!r}]", metric, validation or data)
        for name, metric in arguments.metrics.items()
    ]
    project = _trace_projection(arguments.project, layout, shapes) if arguments.project else None
    traced = optimizer.trace(layout, shapes, step_loss, projects=project is not None)
    return Task(
        data, validation, step_loss, score_loss, validation_loss, metrics, project, traced, plan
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
