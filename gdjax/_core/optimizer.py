"""An optimizer as the core sees it: an `init` and an update, on flat lists of arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from gdjax._tracing.traced import Traced, bytes_of
from gdjax._types import Leaves


class Traits(NamedTuple):
    param_shapes: tuple[jax.ShapeDtypeStruct, ...]
    state_shapes: tuple[jax.ShapeDtypeStruct, ...]
    state_kinds: tuple[str, ...]
    counters: tuple[int, ...]  # the entries of the state that a schedule may count steps in
    updates_in_cycles: bool  # as optax.MultiSteps does
    has_gradient: tuple[bool, ...]  # for each array, whether the loss gives it a gradient
    skips_bad_batches: bool
    adds_raw_gradient: bool  # to some array, as optax.masked does to those that it leaves out


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Functions of each run's floats, so that a new rate compiles nothing.

    Its state is a flat list of plain arrays, which the host can stack and slice.
    """

    init: Traced  # (params, floats) -> state
    # (params, state, floats, value, gradient, what the loss takes) -> params, state. One that calls
    # the loss has an entry for each row count of a batch. Any other has one entry, under None.
    updates: dict[Any, Traced]
    evaluation_params: Traced | None  # (params, state) -> the parameters to score and return
    lowest_rate: Traced | None  # (step, floats) -> the lowest rate of its schedules
    traits: Traits = dataclasses.field(metadata={"static": True})

    @property
    def param_shapes(self) -> Leaves:
        return list(self.traits.param_shapes)

    @property
    def bytes_per_run(self) -> int:
        """Of the parameters and the state."""
        return max(1, bytes_of(self.traits.param_shapes + self.traits.state_shapes))

    @property
    def calls_loss(self) -> bool:
        return None not in self.updates

    @property
    def evaluates_elsewhere(self) -> bool:
        return self.evaluation_params is not None

    def step(
        self,
        params: Leaves,
        state: Leaves,
        floats: Mapping[str, Any],
        value: jax.Array,
        gradient: Leaves,
        rows: int = 0,
        loss_inputs: tuple[Any, ...] = (),
    ) -> tuple[Leaves, Leaves]:
        """`loss_inputs` are what the loss captured, and its arguments after the parameters."""
        # These replay the trace of `_Tracer._update`, in _problem/optimizer.py.
        if not self.calls_loss:
            results = self.updates[None](params, state, floats, value, gradient, ())
        else:
            results = self.updates[rows](params, state, floats, value, gradient, loss_inputs)
        return results[: len(params)], results[len(params) :]
