"""Decides when to save the jobs, and puts them back from the latest save."""

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gdjax._devices import Placement
from gdjax._host import identity
from gdjax._host.checkpoint import schema
from gdjax._host.checkpoint.saves import Saves
from gdjax._host.checkpoint.schema import StoredJob
from gdjax._host.checkpoint.stored import Stored, packed, read_save, with_prefix
from gdjax._host.conclude import ending_of
from gdjax._host.job import Job
from gdjax._host.resume import SavedWork, carry_on
from gdjax._problem.grid import Grid
from gdjax._result.errors import SaveError

SAVE_SECONDS = 3.0
_WORK_PER_SAVE = 30  # times as long as the last save took


class Checkpoint:
    def __init__(self, folder: Path, placement: Placement, grid: Grid, *, prunes: bool) -> None:
        first_host = placement.devices[0].process_index
        self._writes = not placement.spans_hosts or jax.process_index() == first_host
        self._saves = Saves(folder)
        self._folder, self._placement, self._prunes = folder, placement, prunes
        self._grid = grid
        self._name = f"The checkpoint in {folder}"
        self._digests: list[dict[str, Any]] = []
        self._saved_at: list[Any] = []
        self._due = time.monotonic() + SAVE_SECONDS

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return self._saves.locked() if self._writes else contextlib.nullcontext()

    def rates(self, job: int, runs: int) -> np.ndarray | None:
        """The learning rates of a saved job, which spare "auto" its search. None without a save."""
        if not self._found:
            return None
        stored = self._found[job].arrays if job < len(self._found) else {}
        rates = stored.get("grid-optimizer-learning_rate")
        if rates is None or len(rates) != runs:
            raise identity.mismatch(self._name, "its learning rate or grid differs")
        return rates

    def restore(self, jobs: Sequence[Job]) -> None:
        """Carry on from the latest save. Without one, make one, to find a bad folder at once."""
        digests = [identity.digests(job.problem, prunes=self._prunes) for job in jobs]
        if self._found:
            if len(self._found) != len(jobs):
                raise identity.mismatch(self._name, "its grid differs")
            for job, stored, now in zip(jobs, self._found, digests, strict=True):
                self._refuse_another_problem(job, stored, now)
                carry_on(job, self._saved_work(job, stored), self._name)
            self._saved_at = _position(jobs)
        del self._found
        # Only now may anything be written.
        self._digests = digests
        self.save(jobs)

    def save_if_due(self, jobs: Sequence[Job]) -> None:
        if self._placement.agree(time.monotonic() >= self._due):
            self.save(jobs)

    def save(self, jobs: Sequence[Job]) -> None:
        if not self._digests or _position(jobs) == self._saved_at:
            return
        began = time.monotonic()
        pairs = zip(jobs, self._digests, strict=True)
        stored = [_stored(job, digests, self._grid) for job, digests in pairs]
        if self._writes:
            self._write(Stored(stored, any(axis.title for axis in self._grid.values())))
        self._saved_at, now = _position(jobs), time.monotonic()
        self._due = now + max(SAVE_SECONDS, _WORK_PER_SAVE * (now - began))

    def _write(self, stored: Stored) -> None:
        try:
            self._saves.write(packed(stored))
        except (OSError, ValueError) as error:
            raise SaveError(
                f"Could not save to {self._folder}: is the disk full or read-only? Any earlier "
                f"save is whole, and the same call carries on from it. ({error!s:.200})"
            ) from error

    @functools.cached_property
    def _found(self) -> list[StoredJob]:
        """The jobs of the latest save, if there is one."""
        latest = self._saves.latest()
        if self._placement.agree(latest) != latest:
            raise ValueError(f"{self._folder} must be one folder that all hosts share.")
        return read_save(self._saves, latest, self._name).jobs if latest else []

    def _refuse_another_problem(
        self, job: Job, stored: StoredJob, digests: Mapping[str, Any]
    ) -> None:
        problem = job.problem
        identity.refuse_other_facts(self._name, stored.entry["facts"], identity.facts(problem))
        now = with_prefix(schema.named_settings(problem.members, problem.settings), "grid-")
        # Format 1 has no positions.
        then = {"position": problem.members} | with_prefix(stored.arrays, "grid-")
        if then.keys() != now.keys() or not all(
            np.array_equal(then[name], now[name], equal_nan=True) for name in now
        ):
            raise identity.mismatch(self._name, "its learning rate, seed or grid differs")
        identity.refuse_other_digests(self._name, stored.entry["digests"], digests)

    def _saved_work(self, job: Job, stored: StoredJob) -> SavedWork:
        like = job.runs, job.records, job.records.history.loss[:, 0]
        try:
            work = schema.read_work(stored.arrays, like)
        except KeyError:
            raise identity.mismatch(self._name, "its optimizer or its grid differs") from None
        errors = {int(run): error for run, error in stored.entry["errors"].items()}
        epoch_ends = stored.arrays.get("epoch_ends", np.zeros(0, np.int32))
        return SavedWork(*work, stored.entry["width"], errors, stored.entry["facts"], epoch_ends)


def _stored(job: Job, digests: Mapping[str, Any], grid: Grid) -> StoredJob:
    ending, members = ending_of(job), job.problem.members
    saved = SavedWork.of(job, ending.end_loss)
    grid_values, chosen_values = schema.named_grid_values(grid, members)
    entry = {
        "width": saved.width,
        "errors": saved.errors,
        "facts": saved.facts,
        "digests": digests,
        "takes_step": job.problem.task.takes_step,
        "names": job.problem.layout.names + job.problem.layout.state_names,
        "settings": grid_values,
    }
    arrays = {
        **schema.named_settings(members, saved.runs.settings),
        **chosen_values,
        **schema.named_work(saved.runs, ending.records, saved.loss),
        **schema.named_ending(ending),
        "epoch_ends": saved.epoch_ends,
    }
    return StoredJob(entry, arrays)


def _position(jobs: Sequence[Job]) -> list[Any]:
    steps = [int(job.steps_done.max()) for job in jobs]
    return [(x, len(job.alive), x == job.runner.budget) for x, job in zip(steps, jobs, strict=True)]
