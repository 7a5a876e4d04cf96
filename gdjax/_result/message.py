"""One sentence on why a run stopped, and what to try if it went badly."""

import textwrap
from typing import NamedTuple

import numpy as np

from gdjax._core.state import Ending, Stop
from gdjax._result.table import count

_TEMPLATES = {
    Stop.RUNNING: "Interrupted after {steps}, at a loss of {loss:.6g}",
    Stop.COMPLETED: "Completed {steps} with a loss of {loss:.6g}",
    Stop.CONVERGED: "Converged after {steps}: the gradient's norm is below gtol",
    Stop.MAX_STEPS: (
        "The gradient's norm is above gtol after {steps}: allow more, or tune the optimizer"
    ),
    Stop.NO_IMPROVEMENT: "Stopped early after {steps}, as the validation loss no longer improved",
    Stop.CALLBACK: "Stopped by the callback after {steps}",
    Stop.RAN_DRY: (
        "Stopped early after {steps}, as the iterable of data ran out of batches: an iterator "
        "gives one pass only, and resuming skips the batches already used"
    ),
    Stop.NOT_FINITE: "Diverged after {steps}, when the loss or the parameters stopped being finite",
    Stop.BAD_START: "The loss is not finite at the start: choose another start",
    Stop.BLEW_UP: "Diverged within {steps}: the loss grew from {low:.3g} to {end:.3g}",
    Stop.PRUNED: "Pruned after {steps}, as it had fallen behind the other runs",
    Stop.BAD_INPUT: (
        "Did not start, as a rate or gtol is negative or not finite, an index is out of range or "
        "an integer overflows: the same call outside any JAX transformation names the cause"
    ),
}


class Circumstances(NamedTuple):
    """What a message needs besides the run's numbers."""

    error: str | None = None  # that the run's own code raised
    uphill: tuple[str, ...] = ()  # the arrays that the optimizer moves the wrong way
    is_searched: bool = False  # whether "auto" chose the rate
    is_implicit: bool = False
    takes_step: bool = False  # whether the loss may rise by design


@np.errstate(all="ignore")
def message(run: Ending, known: Circumstances) -> str:
    """`run` is one run, on the host."""
    stop, steps = Stop(run.stop), count(run.steps, "step")
    losses, end = run.records.history.loss[: run.entries + 1], run.end_loss
    if known.error and (stop in (Stop.NOT_FINITE, Stop.BAD_START) or np.isnan(end)):
        return f"Diverged after {steps}, when its code raised {known.error}"
    low = np.fmin.reduce(losses) if stop == Stop.BLEW_UP else None
    text = _TEMPLATES[stop].format(steps=steps, loss=run.loss, low=low, end=end)
    remark = _remark(run, known, stop, losses[0], end)
    return f"{text}; {remark}." if remark else f"{text}."


def _remark(run: Ending, known: Circumstances, stop: Stop, start: float, end: float) -> str | None:
    if known.uphill:
        return (
            f"the optimizer moves {textwrap.shorten(', '.join(known.uphill), 200)} uphill. "
            "optax.masked does so to the arrays that it leaves out: freeze them with "
            "optax.set_to_zero in optax.partition. A chain must end in a negative scale, such "
            "as optax.scale_by_learning_rate"
        )
    has_ended = stop != Stop.RUNNING and run.steps and not known.takes_step
    if known.is_searched and has_ended and not min(run.loss, end) < start:
        return (
            "no learning rate that 'auto' tried lowered the loss, so the start is a "
            "minimum, the budget holds no update, or the gradient is wrong (see gd.check_grad)"
        )
    if stop in (Stop.NOT_FINITE, Stop.BLEW_UP):
        return "lower learning_rate, or standardise the features"
    if stop == Stop.CONVERGED and not run.steps:
        return "if the start is no minimum, the loss may be flat there, as a ReLU is below zero"
    if end - start > 1e-5 * abs(start) and not known.takes_step:
        return (
            f"the loss ended above its start of {start:.6g}: unless weight decay or noise "
            "explains that, try a lower learning_rate"
        )
    if known.is_implicit and stop != Stop.CONVERGED:
        return "its derivatives are NaN, as implicit=True needs a run that meets gtol"
    return None
