"""What the core is given: a task that all runs share, and the settings of each."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import jax

from gdjax._core.optimizer import Optimizer
from gdjax._devices import Placement
from gdjax._tracing.traced import Traced, traced_in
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


class Context(NamedTuple):
    """All that a user's function may read besides the parameters and the batch."""

    keywords: Mapping[str, Array]
    key: Array | None = None  # only in a step, and only if the loss takes one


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


def slice_rows(arrays: Leaves, start: Array | int, count: int) -> Leaves:
    return [
        jax.lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False) for x in arrays
    ]


class Batching(NamedTuple):
    """How an epoch is cut into steps."""

    rows: int  # 0 without data
    size: int  # of a mini-batch, or 0 if each step takes all the rows
    shuffle: bool

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.size) if self.size else 1

    def epochs_in(self, steps: Any) -> Any:
        """Counting a last partial one."""
        return -(-steps // self.steps_per_epoch)

    def sizes_in(self, rows: int) -> list[int]:
        """The row counts of the batches that a data set of `rows` rows is cut into."""
        if not 0 < self.size < rows:
            return [rows]
        return [size for size in (self.size, rows % self.size) if size]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """The data and the user's functions, traced. Its leaves are the arrays that they hold.

    The losses and metrics are functions of `(params, batch, context)`.
    """

    data: Batches | None
    validation: Batches | None
    # The loss for each row count of a batch, which is 0 without data.
    step_loss: dict[int, Traced]
    score_loss: dict[int, Traced]
    validation_loss: Traced | None
    metrics: list[Traced]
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
        return self.optimizer.traits.skips_bad_batches and self.batching.size > 0

    @property
    def takes_key(self) -> bool:
        *_, context = next(iter(self.step_loss.values())).arguments
        return context.key is not None

    @property
    def draws_from_seed(self) -> bool:
        """Whether the seed changes a run, through its row orders or its keys."""
        jaxpr = next(iter(self.step_loss.values())).jaxpr
        key = jaxpr.invars[-1] if self.takes_key else None
        reads_key = (atom is key for eqn in jaxpr.eqns for atom in eqn.invars)
        return self.batching.shuffle or any(reads_key)

    @property
    def score_dtype(self) -> Any:
        result: Any = next(iter(self.score_loss.values())).jaxpr.outvars[0].aval
        return result.dtype

    def projected(self, params: Leaves) -> Leaves:
        return self.project(params) if self.project else params

    def sharded(self, batch: Leaves) -> Leaves:
        return self.placement.split_rows(batch) if self.splits_rows else batch
