"""Checks that saved work belongs to a problem, and carries on from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax._core.fit import released
from gdjax._core.state import Records, Run, Stop
from gdjax._data.iterables.feed import Bookmark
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
    epoch_ends: np.ndarray  # the steps at which an iterable's passes ended
    bookmark: Bookmark | None = None
    # For each run, the facts that padding hides.
    real_rows: Mapping[str, np.ndarray] | None = None

    @classmethod
    def of(cls, job: Job, loss: np.ndarray) -> SavedWork:
        problem, feed = job.problem, job.problem.arguments.feed
        epoch_ends = feed.epoch_ends if feed else np.zeros(0, np.int32)
        return cls(
            runs=job.runs,
            records=job.records,
            loss=loss,
            width=job.runner.step_tiling.width,
            errors=dict(job.errors),
            facts=identity.facts(problem),
            epoch_ends=epoch_ends[epoch_ends <= job.steps_done.max()],
            bookmark=feed.bookmark if feed else None,
            real_rows=identity.real_rows(problem),
        )

    @property
    def step(self) -> int:
        return int(self.runs.step.max())

    def of_run(self, number: int, records: Records) -> SavedWork:
        """One run alone, with its own records, free to go on if it was pruned."""
        run, loss = take((self.runs, self.loss), slice(number, number + 1))
        real_rows = {fact: int(rows[number]) for fact, rows in (self.real_rows or {}).items()}
        return self._replace(
            runs=released(run, Stop.PRUNED),
            records=take(records, None),
            loss=loss,
            width=1,
            errors={0: self.errors[number]} if number in self.errors else {},
            facts={**self.facts, **real_rows},
            epoch_ends=self.epoch_ends[self.epoch_ends <= run.step[0]],
            real_rows=None,
        )


def carry_on(job: Job, saved: SavedWork, name: str) -> None:
    """Put `job` where the saved work stopped. Errors call that work `name`."""
    problem = job.problem
    identity.refuse_other_facts(name, saved.facts, identity.facts(problem))
    now, then = problem.settings, saved.runs.settings
    identity.refuse_differences(
        name, {"seed": then.seed, **then.optimizer}, {"seed": now.seed, **now.optimizer}
    )
    # This call's callback decides for itself, and its iterable may be longer.
    runs = released(saved.runs, Stop.CALLBACK, Stop.RAN_DRY)._replace(settings=now)
    shapes = [[(x.shape, x.dtype) for x in jax.tree.leaves(run)] for run in (runs, job.runs)]
    if shapes[0] != shapes[1]:
        raise identity.mismatch(name, "its optimizer or its precision differs")
    if feed := problem.arguments.feed:
        feed.restore(saved.epoch_ends, saved.step)
        if feed.first_step > saved.step:
            raise ValueError(
                f"{name} has done {saved.step:,} steps, but {feed.first_step:,} batches have been "
                "taken from this iterator. Give a new one that starts from its first batch."
            )
    if saved.step > job.runner.budget:
        raise ValueError(
            f"{name} has done {saved.step:,} steps, but this call asks for "
            f"{job.runner.budget:,}. steps or epochs is the new total, not the number to add."
        )
    if not feed:  # A loader may shuffle, so its first batch proves nothing.
        _refuse_other_loss(name, job.runner.score(now, runs.scored).loss, saved)
    errors = saved.errors
    if errors and len(problem.members) == 1:  # The error's cause may have passed.
        runs, errors = released(runs, Stop.NOT_FINITE), {}
        if not saved.step:
            return
    job.restore(runs, saved.records, saved.width, errors)


def _refuse_other_loss(name: str, loss: np.ndarray, saved: SavedWork) -> None:
    # Loose enough for another machine's rounding, also where the loss has fallen to nothing.
    floor = 1e-9 * np.abs(np.nan_to_num(saved.records.history.loss[:, 0]))
    if not (np.isclose(loss, saved.loss, rtol=1e-4, atol=floor) | np.isnan(saved.loss)).all():
        raise identity.mismatch(
            name, "the loss or the data differ, as its parameters now score differently"
        )


def saved_rates(saved: SavedWork) -> np.ndarray | None:
    """The learning rates to go on at under "auto", or None if its search had not ended."""
    return saved.runs.settings.optimizer.get("learning_rate") if saved.step else None
