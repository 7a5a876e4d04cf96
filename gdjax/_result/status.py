"""Why a run stopped."""

import enum


class Status(enum.StrEnum):
    """How a run ended. `Result.message` gives the detail."""

    completed = enum.auto()
    converged = enum.auto()
    max_steps = enum.auto()
    early_stopped = enum.auto()
    diverged = enum.auto()
    pruned = enum.auto()
    interrupted = enum.auto()


class Stop(enum.IntEnum):
    """A finer reason than `Status`, as a number that compiled code and checkpoints can hold."""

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

    @property
    def status(self) -> Status:
        return _MEANINGS[self][0]

    @property
    def template(self) -> str:
        return _MEANINGS[self][1]


_MEANINGS = {
    Stop.RUNNING: (Status.interrupted, "Interrupted after {steps}, at a loss of {loss:.6g}"),
    Stop.COMPLETED: (Status.completed, "Completed {steps} with a loss of {loss:.6g}"),
    Stop.CONVERGED: (
        Status.converged,
        "Converged after {steps}: the gradient's norm is below gtol",
    ),
    Stop.MAX_STEPS: (
        Status.max_steps,
        "The gradient's norm is above gtol after {steps}: allow more, or tune the optimizer",
    ),
    Stop.NO_IMPROVEMENT: (
        Status.early_stopped,
        "Stopped early after {steps}, as the validation loss no longer improved",
    ),
    Stop.CALLBACK: (Status.early_stopped, "Stopped by the callback after {steps}"),
    Stop.NOT_FINITE: (
        Status.diverged,
        "Diverged after {steps}, when the loss or the parameters stopped being finite",
    ),
    Stop.BAD_START: (Status.diverged, "The loss is not finite at the start: choose another start"),
    Stop.BLEW_UP: (
        Status.diverged,
        "Diverged within {steps}: the loss grew from {low:.3g} to {end:.3g}",
    ),
    Stop.PRUNED: (Status.pruned, "Pruned after {steps}, as it had fallen behind the other runs"),
}
