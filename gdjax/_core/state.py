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


DIVERGED = Stop.NOT_FINITE, Stop.BAD_START, Stop.BLEW_UP, Stop.BAD_INPUT


class LossAndGradient(NamedTuple):
    loss: Array
    gradient: Leaves


class Sum(NamedTuple):
    """Kahan's running sum: plain float32 would lose the small terms of a long epoch."""

    total: Array
    error: Array

    def add(self, term: Array) -> Sum:
        corrected = term - self.error
        total = self.total + corrected
        return Sum(total, (total - self.total) - corrected)


class Best(NamedTuple):
    params: Leaves
    validation_loss: Array
    epoch: Array


class Run(NamedTuple):
    settings: Settings
    step: Array  # the updates done; a loop sets it only as it ends
    params: Leaves
    optimizer_state: Leaves
    evaluation_params: Leaves | None  # of an optimizer that is scored away from where it steps
    cached: LossAndGradient | None  # at `params`, from batch descent's score, for its next step
    epoch_loss: Sum  # of this epoch's batch losses, each weighted by its share of the rows
    skipped: Array | None  # the share of this epoch's rows in batches that the optimizer ignored
    best: Best | None  # with patience
    stop_step: Array  # the run stands still from this step on
    stop: Array  # why it does, as a `Stop`
    failed_step: Array  # the first step known not to be finite

    @property
    def scored_params(self) -> Leaves:
        """The parameters to score and return."""
        return self.evaluation_params or self.params


class Scores(NamedTuple):
    """One entry of the history, or many along a last axis."""

    loss: Array
    validation_loss: Array | None
    metrics: list[Array]

    @property
    def deciding(self) -> Array:
        """The validation loss, or else the loss."""
        return self.loss if self.validation_loss is None else self.validation_loss


class Records(NamedTuple):
    """What runs leave behind as they go. Time is the first axis after that of the runs."""

    history: Scores  # an entry for each epoch
    trajectory: Leaves  # an entry for each step, or no leaves


class Ending(NamedTuple):
    """The numbers of a result."""

    params: Leaves  # the best or the last
    loss: Array  # of `params`
    validation_loss: Array | None
    end_loss: Array  # of the last parameters
    stop: Array
    steps: Array
    epochs: Array
    records: Records  # from the start on; entries past `epochs` and `steps` mean nothing
