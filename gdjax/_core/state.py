"""What one run carries from step to step. The host stacks these along a first axis."""

from typing import Any, NamedTuple

import numpy as np

from gdjax._problem.problem import Settings
from gdjax._types import Leaves

NEVER = np.iinfo(np.int32).max


class Slope(NamedTuple):
    loss: Any
    gradient: Leaves


class Sum(NamedTuple):
    """Kahan's running sum: plain float32 would lose the small terms of a long epoch."""

    total: Any
    error: Any

    def add(self, term: Any) -> "Sum":
        corrected = term - self.error
        total = self.total + corrected
        return Sum(total, (total - self.total) - corrected)


class Best(NamedTuple):
    params: Leaves
    validation_loss: Any
    epoch: Any


class Run(NamedTuple):
    settings: Settings
    params: Leaves
    optimizer_state: Leaves
    slope: Slope | None  # at `params`, where batch descent's next step can reuse its score
    epoch_loss: Sum  # of this epoch's batch losses, each weighted by its share of the rows
    best: Best | None
    last_step: Any  # the run stands still from this step on
    stop: Any  # why it does, as a `Stop`
    failed_step: Any  # the first step known not to be finite
    skipped: Any | None  # the share of this epoch's rows in batches that the optimizer ignored


class Scores(NamedTuple):
    """One entry of the history."""

    loss: Any
    validation_loss: Any | None
    metrics: list[Any]

    @property
    def deciding(self) -> Any:
        """The validation loss, or else the loss."""
        return self.loss if self.validation_loss is None else self.validation_loss
