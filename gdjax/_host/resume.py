"""Checks that saved work belongs to a problem, and carries on from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax._core.state import NEVER, Records, Run, Stop
from gdjax._host import identity
from gdjax._host.job import Job
from gdjax._host.tiles import take


class SavedWork(NamedTuple):
    """All that a job needs to go on as if it had never stopped."""

    runs: Run
    records: Records
    loss: np.ndarray  # of each run's last parameters
    width: int  # of its tiles
    errors: dict[int, str]
    facts: Mapping[str, Any]  # that identify its problem

    @classmethod
    def of(cls, job: Job, loss: np.ndarray) -> SavedWork:
        width, facts = job.runner.step_tiling.width, identity.facts(job.problem)
        return cls(job.runs, job.records, loss, width, dict(job.errors), facts)

    @property
    def step(self) -> int:
        return int(self.runs.step.max())

    def of_run(self, number: int, records: Records) -> SavedWork:
        """One run alone, with its own records, free to go on if it was pruned."""
        run, loss = take((self.runs, self.loss), slice(number, number + 1))
        errors = {0: self.errors[number]} if number in self.errors else {}
        return SavedWork(
            _released(run, Stop.PRUNED), take(records, None), loss, 1, errors, self.facts
        )


def carry_on(job: Job, saved: SavedWork, name: str) -> None:
    """Put `job` where the saved work stopped. Errors call that work `name`."""
    problem = job.problem
    identity.refuse_other_facts(name, saved.facts, identity.facts(problem))
    now, then = problem.settings, saved.runs.settings
    identity.refuse_differences(
        name, {"seed": then.seed, **then.optimizer}, {"seed": now.seed, **now.optimizer}
    )
    # This call's callback decides for itself.
    runs = _released(saved.runs, Stop.CALLBACK)._replace(settings=now)
    shapes = [[(x.shape, x.dtype) for x in jax.tree.leaves(run)] for run in (runs, job.runs)]
    if shapes[0] != shapes[1]:
        raise identity.mismatch(name, "its optimizer or its precision differs")
    if saved.step > problem.steps:
        raise ValueError(
            f"{name} has done {saved.step:,} steps, but this call asks for "
            f"{problem.steps:,}. steps or epochs is the new total, not the number to add."
        )
    loss = job.runner.score(now, runs.scored_params).loss
    # Loose enough for another machine's rounding, also where the loss has fallen to nothing.
    floor = 1e-9 * np.abs(np.nan_to_num(saved.records.history.loss[:, 0]))
    if not (np.isclose(loss, saved.loss, rtol=1e-4, atol=floor) | np.isnan(saved.loss)).all():
        raise identity.mismatch(
            name, "the loss or the data differ, as its parameters now score differently"
        )
    errors = saved.errors
    if errors and len(problem.members) == 1:  # The error's cause may have passed.
        runs, errors = _released(runs, Stop.NOT_FINITE), {}
        if not saved.step:
            return
    job.restore(runs, saved.records, saved.width, errors)


def saved_rates(saved: SavedWork) -> np.ndarray | None:
    """The learning rates to go on at under "auto", or None if its search had not ended."""
    return saved.runs.settings.optimizer.get("learning_rate") if saved.step else None


def _released(runs: Run, reason: Stop) -> Run:
    is_held = runs.stop == reason
    return runs._replace(
        stop=np.where(is_held, np.int32(Stop.RUNNING), runs.stop),
        stop_step=np.where(is_held, NEVER, runs.stop_step),
    )
