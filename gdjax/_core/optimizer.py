"""An optimizer as the core sees it: an `init` and an update, on flat lists of arrays."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax

from gdjax._tracing import keys
from gdjax._tracing.traced import Traced
from gdjax._types import Leaves, PyTree


class StateLayout(NamedTuple):
    """How the flat list of a state makes optax's own pytree."""

    structure: Any
    key_types: tuple[Any, ...]

    def rebuild(self, state: Leaves) -> PyTree:
        return self.structure.unflatten(keys.wrapped(state, self.key_types))


class Traits(NamedTuple):
    param_shapes: tuple[jax.ShapeDtypeStruct, ...]
    state_shapes: tuple[jax.ShapeDtypeStruct, ...]
    state_kinds: tuple[str, ...]
    counters: tuple[int, ...]  # the entries of the state that a schedule may count steps in
    state_layout: StateLayout
    hyperparameters: tuple[int, ...]  # the entries of the state that hold this call's settings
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
    # the loss has an entry for each shape of batch. Any other has one entry, under None.
    updates: dict[Any, Traced]
    evaluation_params: Traced | None  # (params, state) -> the parameters to score and return
    lowest_rate: Traced | None  # (step, floats) -> the lowest rate of its schedules
    traits: Traits = dataclasses.field(metadata={"static": True})

    @property
    def param_shapes(self) -> Leaves:
        return list(self.traits.param_shapes)

    @property
    def calls_loss(self) -> bool:
        return None not in self.updates

    @property
    def evaluates_elsewhere(self) -> bool:
        return self.evaluation_params is not None

    def first_state(
        self, params: Leaves, floats: Mapping[str, Any], given: Leaves | None
    ) -> Leaves:
        fresh = self.init(params, floats)
        if given is None:
            return fresh
        return [fresh[i] if i in self.traits.hyperparameters else x for i, x in enumerate(given)]

    def step(
        self,
        params: Leaves,
        state: Leaves,
        floats: Mapping[str, Any],
        value: jax.Array,
        gradient: Leaves,
        shape: Hashable = None,
        loss_inputs: tuple[Any, ...] = (),
    ) -> tuple[Leaves, Leaves]:
        """`loss_inputs` are what the loss captured, and its arguments after the parameters."""
        # These replay the trace of `_Tracer._update`, in _problem/optimizer.py.
        if not self.calls_loss:
            results = self.updates[None](params, state, floats, value, gradient, ())
        else:
            results = self.updates[shape](params, state, floats, value, gradient, loss_inputs)
        return results[: len(params)], results[len(params) :]
