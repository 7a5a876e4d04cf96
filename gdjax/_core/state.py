"""What one run carries from step to step. The host stacks runs along a first axis."""

import enum
from typing import NamedTuple

import numpy as np

from gdjax._core.task import Settings
from gdjax._types import Array, Leaves

NEVER = np.int32(np.iinfo(np.int32).max)


class Stop(enum.IntEnum):
    """Why a run stopped. Checkpoints hold these numbers, so each keeps its meaning."""

    RUNNING = 0
    COMPLETED = 1
    CONVERGED = 2
    MAX_STEPS = 3
    NO_IMPROVEMENT = 4
    CALLBACK = 5
    NOT_FINITE = 6
    BAD_START = 7
    BLEW_UP = 8
    PRUNED = 9
    BAD_INPUT = 10  # found in traced values, where nothing can raise
    RAN_DRY = 11  # an iterable ended before the budget did


DIVERGED = Stop.NOT_FINITE, Stop.BAD_START, Stop.BLEW_UP, Stop.BAD_INPUT


class Start(NamedTuple):
    params: Leaves
    state: Leaves  # what the model changes, but descent does not train
    optimizer_state: Leaves | None  # of an earlier run


class Iterate(NamedTuple):
    """All that a score depends on."""

    params: Leaves
    state: Leaves
    step: Array


class LossAndLogs(NamedTuple):
    loss: Array
    logs: list[Array]


class WithGradient(NamedTuple):
    value: LossAndLogs
    gradient: Leaves  # of its loss


class Sum(NamedTuple):
    """Kahan's running sum: plain float32 would lose the small terms of a long epoch."""

    total: Array
    error: Array

    def add(self, term: Array) -> Sum:
        corrected = term - self.error
        total = self.total + corrected
        return Sum(total, (total - self.total) - corrected)


class Lately(NamedTuple):
    """The losses of an iterable's batches, which stand in for a score on all of them."""

    mean: Array  # mostly of the last tenth of the steps
    last: Array

    def add(self, loss: Array, step: Array) -> Lately:
        weight = (10 / (step + 10.0)).astype(loss.dtype)
        return Lately(self.mean + weight * (loss - self.mean), loss)


class Mark(NamedTuple):
    """An entry of the history."""

    validation_loss: Array
    entry: Array


class Best(NamedTuple):
    params: Leaves
    state: Leaves
    mark: Mark  # where these were
    last_gain: Mark  # of more than `min_delta`, from which `patience` counts


class Run(NamedTuple):
    settings: Settings
    step: Array  # the updates done; a loop sets it only as it ends
    params: Leaves
    state: Leaves
    optimizer_state: Leaves
    evaluation_params: Leaves | None  # of an optimizer that is scored away from where it steps
    cached: WithGradient | None  # at `params`, from batch descent's score, for its next step
    # With mini-batches, [1, loss, *logs] of those since the last entry, weighted by their rows.
    recent: Sum | None
    lately: Lately | None  # with an iterable
    best: Best | None  # with patience
    stop_step: Array  # the run stands still from this step on
    stop: Array  # why it does, as a `Stop`
    failed_step: Array  # the first step known not to be finite

    @property
    def scored_params(self) -> Leaves:
        """The parameters to score and return."""
        return self.evaluation_params or self.params

    @property
    def scored(self) -> Iterate:
        return Iterate(self.scored_params, self.state, self.step)


class Scores(NamedTuple):
    """One entry of the history, or many along a last axis."""

    training: LossAndLogs
    validation: LossAndLogs | None
    metrics: list[Array]

    @property
    def loss(self) -> Array:
        return self.training.loss

    @property
    def validation_loss(self) -> Array | None:
        return self.validation and self.validation.loss

    @property
    def deciding(self) -> Array:
        """The validation loss, or else the loss."""
        return (self.validation or self.training).loss


class Records(NamedTuple):
    """What runs leave behind as they go. Time is the first axis after that of the runs."""

    history: Scores
    trajectory: Leaves  # an entry for each step, or no leaves


class Ending(NamedTuple):
    """The numbers of a result."""

    params: Leaves  # the best or the last
    state: Leaves  # of `params`
    chosen_step: Array  # at which the run had these
    optimizer_state: Leaves  # after the last step
    loss: Array  # of `params`
    validation_loss: Array | None
    end_loss: Array  # of the last parameters
    stop: Array
    steps: Array
    epochs: Array
    entries: Array  # of the history, after that of the start
    records: Records  # from the start on; what lies past `entries` and `steps` means nothing

    @property
    def chosen(self) -> Iterate:
        return Iterate(self.params, self.state, self.chosen_step)
