"""Checks that saved work belongs to a problem, and carries on from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax._core.state import NEVER, Run
from gdjax._host.job import Job, Saved
from gdjax._host.runner import Snapshot, take
from gdjax._problem.problem import Problem
from gdjax._result.status import Stop


class Earlier(NamedTuple):
    """Saved work, with what identifies its problem."""

    saved: Saved
    description: Mapping[str, Any]
    loss: np.ndarray  # of the saved parameters
    steps_per_epoch: int

    def of_run(self, run: int, steps: int) -> "Earlier":
        """One run alone, free to go on if it was pruned."""
        column = slice(run, run + 1)
        _, runs, shown = self.saved.state.take(column)
        history = take(self.saved.history, (slice(steps // self.steps_per_epoch + 1), column))
        trajectory = take(self.saved.trajectory, (slice(steps + 1), column))
        state = Snapshot(steps, _released(runs, Stop.PRUNED), shown)
        errors = {0: self.saved.errors[run]} if run in self.saved.errors else {}
        saved = Saved(state, 1, history, trajectory, errors)
        return self._replace(saved=saved, loss=self.loss[column])


def describe(problem: Problem) -> dict[str, Any]:
    """What a problem must share with saved work, as plain JSON values."""
    task, arguments = problem.task, problem.arguments
    no_runs = problem.layout.as_given([leaf[:0] for leaf in problem.starts])
    return {
        "the number of rows": task.plan.rows,
        "the number of validation rows": task.validation and task.validation.rows,
        "batch_size": task.plan.batch_size,
        "shuffle": task.plan.shuffle,
        "gtol": arguments.gtol,
        "patience": arguments.patience,
        "trajectory": arguments.trajectory,
        "metrics": list(arguments.metrics),
        "whether there is a project function": arguments.project is not None,
        "the shape of params": [f"{x.dtype}{list(x.shape[1:])}" for x in no_runs],
        "the optimizer's state": list(task.optimizer.traits.state_kinds),
    }


def carry_on(job: Job, earlier: Earlier, name: str) -> None:
    """Put `job` where the earlier work stopped. Errors call that work `name`."""
    problem, saved = job.problem, earlier.saved
    refuse_differences(name, earlier.description, describe(problem))
    now, then = problem.settings, saved.state.runs.settings
    refuse_differences(
        name, {"seed": then.seed, **then.optimizer}, {"seed": now.seed, **now.optimizer}
    )
    shapes = [
        [(x.shape, x.dtype) for x in jax.tree.leaves(s.runs[1:])] for s in (saved.state, job.state)
    ]
    if shapes[0] != shapes[1]:
        raise mismatch(name, "its optimizer or its precision differs")
    if saved.state.step > problem.steps:
        raise ValueError(
            f"{name} has done {saved.state.step:,} steps, but this call asks for "
            f"{problem.steps:,}. steps or epochs is the new total, not the number to add."
        )
    loss = job.assess(saved.state.params, job.everyone).loss
    # Loose enough for another machine's rounding, also where the loss has fallen to nothing.
    floor = 1e-9 * np.abs(np.nan_to_num(saved.history.loss[0]))
    if not (np.isclose(loss, earlier.loss, rtol=1e-4, atol=floor) | np.isnan(earlier.loss)).all():
        raise mismatch(name, "the loss or the data differ, as its parameters now score differently")
    # This call's callback decides for itself.
    runs = _released(saved.state.runs, Stop.CALLBACK)._replace(settings=now)
    if saved.errors and len(job.everyone) == 1:  # The error's cause may have passed.
        runs, saved = _released(runs, Stop.NOT_FINITE), saved._replace(errors={})
        if not saved.state.step:
            return
    job.restore(saved._replace(state=saved.state._replace(runs=runs)))


def saved_rates(earlier: Earlier) -> np.ndarray | None:
    """The learning rates to go on at under "auto", or None if its search had not ended."""
    state = earlier.saved.state
    return state.runs.settings.optimizer.get("learning_rate") if state.step else None


def _released(runs: Run, reason: Stop) -> Run:
    held = runs.stop == reason
    return runs._replace(
        stop=np.where(held, np.int32(Stop.RUNNING), runs.stop),
        last_step=np.where(held, NEVER, runs.last_step),
    )


def refuse_differences(name: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for what in now:
        if what in then and not np.array_equal(then[what], now[what]):
            raise mismatch(name, f"{what} was {then[what]!s:.80} and is now {now[what]!s:.80}")


def mismatch(name: str, difference: str) -> ValueError:
    return ValueError(
        f"{name} belongs to another problem: {difference}. Nothing was changed. Repeat the earlier "
        "arguments to carry on, or leave it out to start a new run."
    )
