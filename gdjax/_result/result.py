"""What a run gives back, and the errors that carry it."""

import dataclasses
import pickle
import textwrap
from typing import Any

import jax
import numpy as np

from gdjax._problem.params import Layout
from gdjax._result.status import Status, Stop
from gdjax._result.table import Printable, Table, count, show
from gdjax._types import Leaves, PyTree


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result(Printable):
    """One run of gradient descent.

    Attributes:
        params: The last parameters, in the structure given. With `patience`, the best ones.
            Otherwise, after divergence, the last with a finite loss.
        loss: The loss of exactly those parameters, on all the training data.
        validation_loss: Their validation loss, or None without validation data.
        status: How the run ended.
        message: One sentence on why it stopped, and what to try if it went badly.
        steps: The updates done.
        epochs: The epochs done, counting a last partial one.
        history: Arrays for "loss", "validation_loss" and each metric. Entry 0 is the start, and
            entry i follows epoch i. With mini-batches, "loss" is the mean of the epoch's batch
            losses, weighted by their rows.
        trajectory: `params` with a first axis of `steps + 1`, or None if it was not asked for.
        settings: This run's grid values, and the learning rate that was used.
    """

    params: PyTree
    loss: float
    validation_loss: float | None
    status: Status
    message: str
    steps: int
    epochs: int
    history: dict[str, np.ndarray]
    trajectory: PyTree | None
    settings: dict[str, Any]
    _earlier: Any = None  # what `resume` needs, which only the engine reads

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"settings": {k: picklable(v) for k, v in self.settings.items()}}

    def _table(self) -> Table:
        leaves = [leaf for leaf in jax.tree.leaves(self.params) if hasattr(leaf, "size")]
        size = sum(leaf.size for leaf in leaves)
        plain = jax.tree.map(np.ndarray.tolist, jax.device_get(leaves)) if size <= 6 else None
        fields = {
            "status": self.status,
            "loss": self.loss,
            "validation_loss": self.validation_loss,
            "steps": self.steps,
            "epochs": self.epochs,
            **{name: value for name, value in self.settings.items() if name != "params"},
            "params": count(size, "number")
            if plain is None
            else np.hstack([np.ravel(x) for x in plain]),
        }
        rows = [(name, show(value)) for name, value in fields.items() if value is not None]
        return Table(self.message, (), rows)


def picklable(setting: Any) -> Any:
    """Schedules and optimizers are closures, which pickle refuses: their description stands in."""
    if not any(map(callable, jax.tree.leaves(setting))):
        return setting
    try:
        pickle.dumps(setting)
    except (pickle.PicklingError, AttributeError, TypeError):
        return show(setting)
    return setting


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The results of one problem's runs, stacked. Records have time as their first axis."""

    layout: Layout
    params: Leaves
    loss: np.ndarray
    validation_loss: np.ndarray | None
    end_loss: np.ndarray  # of the last parameters, which need not be those returned
    stop: np.ndarray
    steps: np.ndarray
    epochs: np.ndarray
    history: dict[str, np.ndarray]
    trajectory: Leaves | None
    chosen_rates: np.ndarray | None  # by "auto"
    errors: dict[int, str]  # that runs' own code raised
    uphill: list[str]  # the arrays that the optimizer moves the wrong way
    earlier: Any

    def chosen_rate(self, run: int) -> float | None:
        # Through text, which gives the short number that the search tried.
        return None if self.chosen_rates is None else float(str(self.chosen_rates[run]))

    def result(self, run: int, settings: dict[str, Any]) -> Result:
        steps, epochs = int(self.steps[run]), int(self.epochs[run])
        trajectory = self.trajectory and [x[: steps + 1, run] for x in self.trajectory]
        validation = self.validation_loss
        if (rate := self.chosen_rate(run)) is not None:
            settings = settings | {"learning_rate": rate}
        return Result(
            params=self.layout.rebuild(to_jax([leaf[run] for leaf in self.params])),
            loss=float(self.loss[run]),
            validation_loss=None if validation is None else float(validation[run]),
            status=Stop(self.stop[run]).status,
            message=self._message(run),
            steps=steps,
            epochs=epochs,
            history={name: x[: epochs + 1, run] for name, x in self.history.items()},
            trajectory=trajectory and self.layout.rebuild(trajectory),
            settings=settings,
            _earlier=self.earlier.of_run(run, steps),
        )

    def _message(self, run: int) -> str:
        stop, steps = Stop(self.stop[run]), count(self.steps[run], "step")
        losses, end = self.history["loss"][: self.epochs[run] + 1, run], self.end_loss[run]
        has_failed = stop in (Stop.NOT_FINITE, Stop.BAD_START) or np.isnan(end)
        if has_failed and run in self.errors:
            return f"Diverged after {steps}, when its code raised {self.errors[run]}"
        low = np.fmin.reduce(losses) if stop == Stop.BLEW_UP else None
        message = stop.template.format(steps=steps, loss=self.loss[run], low=low, end=end)
        remark = self._remark(run, stop, losses[0], end)
        return f"{message}; {remark}." if remark else f"{message}."

    def _remark(self, run: int, stop: Stop, start: float, end: float) -> str | None:
        if self.uphill:
            return (
                f"the optimizer moves {textwrap.shorten(', '.join(self.uphill), 200)} uphill. "
                "optax.masked does so to the arrays that it leaves out: freeze them with "
                "optax.set_to_zero in optax.partition. A chain must end in a negative scale, such "
                "as optax.scale_by_learning_rate"
            )
        searched = self.chosen_rates is not None and stop != Stop.RUNNING and self.steps[run]
        if searched and not min(self.loss[run], end) < start:
            return (
                "no learning rate that 'auto' tried lowered the loss, so the start is a "
                "minimum, the budget holds no update, or the gradient is wrong (see gd.check_grad)"
            )
        if stop in (Stop.NOT_FINITE, Stop.BLEW_UP):
            return "lower learning_rate, or standardise the features"
        if stop == Stop.CONVERGED and not self.steps[run]:
            return "if the start is no minimum, the loss may be flat there, as a ReLU is below zero"
        if end - start > 1e-5 * abs(start):
            return (
                f"the loss ended above its start of {start:.6g}: unless weight decay or noise "
                "explains that, try a lower learning_rate"
            )
        return None


def to_jax(leaves: Leaves) -> Leaves:
    # Results made with 64 bits keep them when they are read without.
    with jax.enable_x64(True):
        return jax.device_put(leaves)


def with_result(error: BaseException, result: Any) -> BaseException:
    """It may be the user's own exception, which can be frozen or have a `result` already."""
    if vars(error).get("result") is None:
        vars(error)["result"] = result
    return error


class CarriesResult(BaseException):
    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class DivergedError(CarriesResult, RuntimeError):
    """A run diverged, or every run of a sweep did. `.result` holds the work so far."""


class SaveError(OSError, CarriesResult):
    """A checkpoint could not be written. `.result` holds the work so far."""


class Interrupted(CarriesResult, KeyboardInterrupt):
    """Ctrl-C stopped the work. `.result` is the `Result` or the `Sweep` so far."""
