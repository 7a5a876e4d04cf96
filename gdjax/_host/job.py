"""Advances one problem's runs in chunks, and keeps what they record."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from gdjax._core import fit
from gdjax._core.rewind import rewind
from gdjax._core.runner import where
from gdjax._core.state import NEVER, Records, Run, Stop
from gdjax._core.task import entries_in
from gdjax._host import sizing
from gdjax._host.runner import HostRunner
from gdjax._host.tiles import join, put, take, to_host
from gdjax._host.workers import Workers
from gdjax._problem.problem import Problem
from gdjax._tracing.raised import RunError
from gdjax._types import PyTree

# Long enough to hide the cost of a call, short enough for Ctrl-C and the bar.
CHUNK_SECONDS = 0.1
# A narrower tile needs compiling, which only pays with this much work left.
_NARROWING_ELEMENTS = 2**23


class _Tile(NamedTuple):
    numbers: np.ndarray  # of its runs
    now: Run  # on the device, once it has moved
    before: Run  # a chunk earlier, for `rewind`

    @property
    def is_alive(self) -> bool:
        return bool((np.asarray(self.now.stop) == Stop.RUNNING).any())


class Job:
    """The runs of one problem, in progress. Arrays here have a first axis of runs."""

    def __init__(self, problem: Problem, workers: Workers, width: int | None = None) -> None:
        self.problem, self._workers = problem, workers
        self.errors: dict[int, str] = {}  # the first that each run's own code raised
        width = width or sizing.tile_width(problem.task, len(problem.members))
        self.runner = HostRunner(problem, workers, width, self.errors)
        self.step = 0  # of the runs that are alive
        self._tiles: list[_Tile] = []  # of the runs that are alive
        # All runs on the host, as they were at `_fetched_step`.
        self._fetched, first = fit.init(self.runner, problem.settings)
        self._fetched_step = 0
        kept = self._fetched.scored_params if problem.arguments.trajectory else []
        self._records = Records(
            _timeline(first, problem.entries + 1), _timeline(kept, problem.steps + 1)
        )

    @property
    def runs(self) -> Run:
        """All runs, fetched from the devices."""
        self._fetched, self._fetched_step = self._read(lambda run: run), self.step
        return self._fetched

    @property
    def stops(self) -> np.ndarray:
        return self._read(lambda run: run.stop)

    @property
    def steps_done(self) -> np.ndarray:
        return self._read(lambda run: run.step)

    @property
    def alive(self) -> np.ndarray:
        return np.flatnonzero(self.stops == Stop.RUNNING)

    @property
    def records(self) -> Records:
        """As far as any run has come."""
        steps, (history, trajectory) = int(self.steps_done.max()), self._records
        entries = entries_in(self.problem.calendar, steps)
        return Records(
            take(history, np.s_[:, : entries + 1]), take(trajectory, np.s_[:, : steps + 1])
        )

    @functools.cached_property
    def common_runner(self) -> HostRunner:
        """It scores in the batches that all the runs of a sweep are compared by."""
        if not (task := self.problem.common_task):
            return self.runner
        problem = dataclasses.replace(self.problem, task=task)
        width = sizing.tile_width(task, len(problem.members))
        return HostRunner(problem, self._workers, width, self.errors)

    def latest_scores(self) -> np.ndarray:
        entries = self.problem.calendar.entries_done(self.steps_done)
        return self._records.history.deciding[self.problem.settings.number, entries]

    def run_to(self, target: int) -> Iterator[None]:
        """Advance the runs that are alive, pausing after each chunk."""
        self._repack()
        while self.step < target and (alive := [tile for tile in self._tiles if tile.is_alive]):
            self.runner.step_tiling.prepare(self.step)
            start, stop = self.step, min(target, self.runner.step_tiling.chunk_end(self.step))
            self._make_room(entries_in(self.problem.calendar, stop))
            began = time.perf_counter()
            advanced = iter(self._workers.map(functools.partial(self._advance, start, stop), alive))
            parts = [next(advanced) if tile.is_alive else [tile] for tile in self._tiles]
            # One assignment, so that Ctrl-C finds either this chunk or the last.
            self._tiles, self.step = [tile for part in parts for tile in part], stop
            if len(self._tiles) > len(parts):
                self._repack()
            rounds = math.ceil(len(alive) / self._workers.count)
            self._pace(stop - start, (time.perf_counter() - began) / rounds)
            yield

    def retire(self, numbers: np.ndarray, reason: Stop) -> None:
        """Stop these runs where they are."""
        if len(numbers):
            chosen = np.isin(self.problem.settings.number, numbers)
            self._fetched, self._tiles = fit.stop_where(np, chosen, self.runs, reason), []

    def release(self, reason: Stop, step: int) -> None:
        """Let the runs that stopped at this step for this reason count as not ended."""
        runs = self.runs
        self._fetched = where(np, runs.step == step, fit.released(runs, reason), runs)
        self._tiles, self.step = [], int(runs.step.max())

    def narrow(self) -> None:
        """Use narrower tiles if few runs are left. It changes rounding, so it must not be timed."""
        task, alive, present = self.problem.task, len(self.alive), self.runner.step_tiling.width
        work = (self.problem.steps - self.step) * sizing.step_elements(task) * present
        # Powers of two, so that few widths are ever compiled.
        width = 2 ** math.ceil(math.log2(sizing.tile_width(task, max(1, alive))))
        if alive and width <= present // 2 and work >= _NARROWING_ELEMENTS:
            self._fetched, self._tiles = self.runs, []
            self.runner.narrow_to(width)

    def restore(self, runs: Run, records: Records, width: int, errors: dict[int, str]) -> None:
        self._make_room(records.history.loss.shape[1] - 1)
        for timeline, past in zip(*map(jax.tree.leaves, (self._records, records)), strict=True):
            timeline[:, : past.shape[1]] = past
        self.errors.update(errors)
        if width < self.runner.step_tiling.width:
            self.runner.narrow_to(width)
        self._fetched, self._tiles, self.step = runs, [], int(runs.step.max())

    def _make_room(self, entries: int) -> None:
        """With an iterable, the length of the history is not known ahead."""
        history = self._records.history
        if entries >= history.loss.shape[1]:
            longer = jax.tree.map(lambda x: np.pad(x, [(0, 0), (0, entries + 1)]), history)
            self._records = self._records._replace(history=longer)

    def _read(self, field: Callable[[Run], PyTree]) -> PyTree:
        """`field` of all runs. Nothing else leaves the devices."""
        if not self._tiles or self._fetched_step == self.step:
            return field(self._fetched)
        everyone = self.problem.settings.number
        numbers = np.concatenate([tile.numbers for tile in self._tiles])
        moved = join([field(tile.now) for tile in self._tiles], len(numbers))
        if np.array_equal(numbers[: len(everyone)], everyone):
            return take(moved, slice(len(everyone)))
        return put(field(self._fetched), numbers, moved)

    def _repack(self) -> None:
        """Put the runs that are alive into as few tiles as hold them."""
        groups = self.runner.step_tiling.split(self.alive)
        if len(groups) != len(self._tiles):
            runs = self.runs
            tiles = (take(runs, numbers) for numbers in groups)
            self._tiles = [_Tile(tile.settings.number, tile, tile) for tile in tiles]

    def _pace(self, steps: int, seconds: float) -> None:
        programs, placement = self.runner.step_tiling.programs, self.problem.task.placement
        # Growth is capped, as a short chunk may not have met the cost of an epoch's end.
        most = max(programs.chunk_steps, 8 * steps)
        programs.chunk_steps = max(
            1, int(placement.agree(min(most, steps * CHUNK_SECONDS / seconds)))
        )

    def _advance(self, start: int, stop: int, tile: _Tile) -> list[_Tile]:
        """One tile comes back, unless a run raised an error."""
        if not tile.is_alive:
            return [tile]
        try:
            now, records = self.runner.step_tiling.advance(tile.now, start, stop)
        except RunError as error:
            return self._advance_apart(start, stop, tile, str(error))
        self._record(start, stop, tile.numbers, records)
        return [self._rewound(tile, now)]

    def _advance_apart(self, start: int, stop: int, tile: _Tile, error: str) -> list[_Tile]:
        """An error voids a whole call, so find its run, and then its step, by smaller calls."""
        self._workers.check_cancelled()
        _, lanes = np.unique(tile.numbers, return_index=True)
        if len(lanes) > 1:
            alone = (take(tile, np.full(len(tile.numbers), lane)) for lane in lanes)
            return [part for copies in alone for part in self._advance(start, stop, copies)]
        if stop - start > 1:
            (halfway,) = self._advance(start, (start + stop) // 2, tile)
            return self._advance((start + stop) // 2, stop, halfway)
        self.errors[int(tile.numbers[0])] = error
        failed_step = np.full(len(tile.numbers), stop, np.int32)
        return [self._rewound(tile, tile.now._replace(failed_step=failed_step))]

    def _rewound(self, tile: _Tile, now: Run) -> _Tile:
        if (np.asarray(now.failed_step) != NEVER).any():
            now = rewind(self.runner, *to_host((now, (tile.before, tile.now))))
        return _Tile(tile.numbers, now, tile.now)

    def _record(self, start: int, stop: int, numbers: np.ndarray, chunk: Records) -> None:
        done = self.problem.calendar.entries_done
        for timelines, entries, first, last in (
            (self._records.history, chunk.history, done(start), done(stop)),
            (self._records.trajectory, chunk.trajectory, start, stop),
        ):
            for timeline, new in zip(*map(jax.tree.leaves, (timelines, entries)), strict=True):
                timeline[numbers, first + 1 : last + 1] = new[:, : last - first]


def _timeline(first: PyTree, length: int) -> PyTree:
    def allocate(entry: np.ndarray) -> np.ndarray:
        # Time comes first in memory, so that a long budget uses memory only as it fills.
        timeline = np.zeros((length, *entry.shape), entry.dtype)
        timeline[0] = entry
        return timeline.swapaxes(0, 1)

    return jax.tree.map(allocate, first)
