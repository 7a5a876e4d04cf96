"""What the core is given: a task that all runs share, and the settings of each."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from gdjax._core.optimizer import Optimizer
from gdjax._devices import Placement
from gdjax._tracing.traced import Traced, batch_key, bytes_of, traced_in
from gdjax._types import Array, Leaves


class Settings(NamedTuple):
    """The values that can differ between runs without changing the code."""

    number: Array  # which of its problem's runs this is
    optimizer: dict[str, Array]  # float keywords, such as learning_rate
    loss: dict[str, Array]
    seed: Array
    dataset: Array  # which of the task's data sets it trains on
    validation_set: Array
    gtol: Array | None
    patience: Array | None
    min_delta: Array | None  # with patience
    least_step: Array | None  # for a loss that takes `step`: it never sees a lower one


class Context(NamedTuple):
    """All that a user's function may read besides the parameters and the batch."""

    keywords: Mapping[str, Array]
    state: Leaves
    step: Array | None
    key: Array | None = None  # only in a step

    def only_for(self, function: Traced) -> Context:
        """Without what `function` does not take."""
        *_, taken = function.arguments
        return self._replace(
            step=None if taken.step is None else self.step,
            key=None if taken.key is None else self.key,
        )


def context_at(settings: Settings, state: Leaves, step: Array) -> Context:
    if settings.least_step is not None:
        step = jnp.maximum(step, settings.least_step)
    return Context(settings.loss, state, step)


class Output(NamedTuple):
    """What every loss and metric returns, whatever the user's own function does."""

    loss: Array
    state: Leaves
    logs: list[Array]
    rewritten: dict[int, Array]  # parameters that it changed in place, from which the step goes on


# A loss or a metric, traced for each shape of batch that it will meet. See `batch_key`.
type ByShape = dict[Hashable, Traced]


def evaluate(function: ByShape, params: Leaves, batch: Leaves, context: Context) -> Output:
    traced = function[batch_key(batch)]
    return traced.results.unflatten(traced(params, batch, context.only_for(traced)))


def outline(function: ByShape) -> Output:
    """What it returns, with 0 for each array."""
    results = next(iter(function.values())).results
    return results.unflatten([0] * results.num_leaves)


class Batches(Protocol):
    """Rows of one or several data sets, wherever they are kept. It is a pytree of its arrays."""

    @property
    def rows(self) -> int: ...

    @property
    def row_elements(self) -> int: ...

    @property
    def datasets(self) -> int: ...

    @property
    def stream_elements(self) -> int | None:
        """How many numbers a stream reads at once. None for data on the device."""

    @property
    def key(self) -> Hashable:
        """Equal for data that the same code can read."""

    def whole(self, dataset: Array) -> Leaves: ...

    def slice(self, dataset: Array, start: Array | int, count: int) -> Leaves: ...

    def take(self, dataset: Array, rows: Array, upcoming: Array | None = None) -> Leaves:
        """`upcoming` are the rows likely to be wanted next, which a stream reads meanwhile."""

    def unpacking[Tree](
        self, dataset: Array, batch: Leaves, function: Callable[[Leaves], Tree]
    ) -> Tree:
        """`function` of these rows as the loss takes them. Sparse rows are fetched only here."""


def unpacking[Tree](
    data: Batches | None, dataset: Array, batch: Leaves, function: Callable[[Leaves], Tree]
) -> Tree:
    return data.unpacking(dataset, batch, function) if data else function(batch)


def slice_rows(arrays: Leaves, start: Array | int, count: int) -> Leaves:
    return [
        jax.lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False) for x in arrays
    ]


class Calendar(Protocol):
    """Where epochs end, and where the history gets its entries. Entry 0 is the start."""

    def epochs_in(self, steps: Any) -> Any:
        """Counting a last partial one."""

    def entries_done(self, steps: Any) -> Any:
        """The number of the last entry that was made within these steps."""

    def step_of(self, entry: Any) -> Any: ...


def entries_in(calendar: Calendar, steps: Any) -> Any:
    """Counting a last partial one."""
    return (calendar.entries_done(steps - 1) + 1) * (steps > 0)


class Batching(NamedTuple):
    """How an epoch is cut into steps. It is the `Calendar` too, unless the host feeds batches."""

    rows: int  # 0 without data
    size: int  # of a mini-batch, or 0 if each step takes all the rows
    shuffle: bool
    record_every: int = 0  # steps, or 0 for an epoch
    is_fed: bool = False  # from an iterable. The task's data are then only its first batch.

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.size) if self.size else 1

    @property
    def steps_per_entry(self) -> int:
        return self.record_every or self.steps_per_epoch

    @property
    def records_each_epoch(self) -> bool:
        return self.steps_per_entry == self.steps_per_epoch

    def epochs_in(self, steps: Any) -> Any:
        return -(-steps // self.steps_per_epoch)

    def entries_done(self, steps: Any) -> Any:
        return steps // self.steps_per_entry

    def step_of(self, entry: Any) -> Any:
        return entry * self.steps_per_entry

    def sizes_in(self, rows: int) -> list[int]:
        """The row counts of the batches that a data set of `rows` rows is cut into."""
        if not 0 < self.size < rows:
            return [rows]
        return [size for size in (self.size, rows % self.size) if size]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """The data and the user's functions, traced. Its leaves are the arrays that they hold.

    The losses and metrics are functions of `(params, batch, context)`: see `evaluate`.
    """

    data: Batches | None
    validation: Batches | None
    step_loss: ByShape
    score_loss: ByShape
    validation_loss: ByShape | None
    metrics: list[ByShape]
    project: Traced | None
    optimizer: Optimizer
    batching: Batching = dataclasses.field(metadata={"static": True})
    placement: Placement = dataclasses.field(metadata={"static": True})
    # Whether the devices share each batch, rather than the runs.
    splits_rows: bool = dataclasses.field(metadata={"static": True})

    @property
    def key(self) -> Hashable:
        """Equal for tasks that compile to the same code. A user's code runs only as `Traced`."""
        parts, structure = jax.tree.flatten(self, lambda x: x is not self and hasattr(x, "key"))
        return structure, tuple((part.key, getattr(part, "results", None)) for part in parts)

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
        """Whether a score of the training data must leave them out, as the steps do."""
        is_cut = 0 < self.batching.size < self.batching.rows
        return self.optimizer.traits.skips_bad_batches and is_cut

    @property
    def context_shapes(self) -> Context:
        """Of what the loss takes in a step."""
        return next(iter(self.step_loss.values())).arguments[-1]

    @property
    def bytes_per_run(self) -> int:
        """Of the parameters, the model's state and the optimizer's."""
        traits = self.optimizer.traits
        return max(
            1, bytes_of([*traits.param_shapes, *traits.state_shapes, *self.context_shapes.state])
        )

    @property
    def takes_key(self) -> bool:
        return self.context_shapes.key is not None

    @property
    def takes_step(self) -> bool:
        return self.context_shapes.step is not None

    @property
    def scores_as_it_steps(self) -> bool:
        """Whether a step evaluates the very function that a score does, and changes no state."""
        is_same = all(self.score_loss[shape].key == f.key for shape, f in self.step_loss.items())
        return is_same and not (self.context_shapes.state or outline(self.step_loss).rewritten)

    @property
    def draws_from_seed(self) -> bool:
        """Whether the seed changes a run, through its row orders or its keys."""
        *_, context = next(iter(self.step_loss.values())).inputs_of()
        return self.batching.shuffle or bool(context.key)

    @property
    def score_dtype(self) -> Any:
        result: Any = next(iter(self.score_loss.values())).jaxpr.outvars[0].aval
        return result.dtype

    def projected(self, params: Leaves) -> Leaves:
        return self.project(params) if self.project else params

    def sharded(self, batch: Leaves) -> Leaves:
        return self.placement.split_rows(batch) if self.splits_rows else batch
