"""Advances one problem's runs in chunks, and keeps what they record."""

import dataclasses
import functools
import math
import time
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax._core.loop import Records
from gdjax._core.rewind import rewind
from gdjax._core.score import Part
from gdjax._core.state import NEVER, Scores
from gdjax._host import sizing
from gdjax._host.runner import Runner, Snapshot, add_up, take, to_host
from gdjax._host.workers import Workers
from gdjax._problem.problem import Problem
from gdjax._result.status import Stop
from gdjax._tracing.fingerprint import digest
from gdjax._tracing.raised import RunError
from gdjax._types import Leaves, PyTree

# Long enough to hide the cost of a call, short enough for Ctrl-C and the bar.
CHUNK_SECONDS = 0.1
# A narrower tile needs compiling, which only pays with this much work left.
_NARROWING_ELEMENTS = 2**23


class Saved(NamedTuple):
    """All that a job needs to go on as if it had never stopped."""

    state: Snapshot
    width: int
    history: Scores
    trajectory: Leaves
    errors: dict[int, str]


class _Tile(NamedTuple):
    members: np.ndarray
    now: Snapshot
    before: Snapshot  # a chunk earlier, for `rewind`

    @property
    def alive(self) -> bool:
        return bool((np.asarray(self.now.runs.stop) == Stop.RUNNING).any())

    def only(self, lane: int) -> "_Tile":
        """Filled with copies of one run."""
        lanes = np.full(len(self.members), lane)
        return _Tile(self.members[lanes], self.now.take(lanes), self.before.take(lanes))


class Job:
    """Stacked arrays here have one entry for each run; records have time as their first axis."""

    def __init__(self, problem: Problem, workers: Workers, width: int | None = None) -> None:
        self.problem, self._workers = problem, workers
        self.everyone = np.arange(len(problem.members))
        width = width or sizing.tile_width(problem.task, len(self.everyone))
        self.errors: dict[int, str] = {}  # the first that each run's own code raised
        self._widest = self._runner = self._new_runner(problem, width)
        self._tiles: list[_Tile] = []
        self.step = 0

        # Checking each step's rate can take a third as long as the steps, so it is not repeated.
        programs, schedule = self._runner.programs, _schedule_inputs(problem)
        budget = 0 if schedule == programs.sound_schedule else problem.steps
        begin = functools.partial(self._runner.begin, budget=budget)
        begun = workers.map(begin, self._runner.split(self.everyone))
        programs.sound_schedule = schedule
        runs, shown, first = self._join([(s.runs, s.shown, scores) for s, scores in begun])
        self._state = Snapshot(0, runs, shown)
        if problem.task.plan.batch_size:
            alike = problem.starts_alike and not problem.task.optimizer.evaluates_elsewhere
            loss = self.assess(self._state.params, self.everyone[: 1 if alike else None]).loss
            first = first._replace(loss=np.where(np.isnan(first.loss), first.loss, loss))
            if alike and 0 in self.errors:
                self.errors.update(dict.fromkeys(self.everyone.tolist(), self.errors[0]))
        self.history: Scores = _timeline(first, problem.epochs + 1)
        kept = self._state.params if problem.task.plan.keeps_trajectory else []
        self.trajectory: Leaves = _timeline(kept, problem.steps + 1)
        finite = np.isfinite(first.loss)
        for leaf in self._state.params:
            finite &= np.isfinite(leaf).all(axis=tuple(range(1, leaf.ndim)))
        self.retire(self.everyone[~finite], Stop.BAD_START)

    @property
    def state(self) -> Snapshot:
        """All runs, on the host."""
        if self._tiles and self._state.step < self.step:
            members = np.concatenate([tile.members for tile in self._tiles])
            moved = self._join([tile.now[1:] for tile in self._tiles], len(members))
            if not np.array_equal(members[: len(self.everyone)], self.everyone):
                moved = jax.tree.map(lambda a, b: _put(a, members, b), self._state[1:], moved)
            self._state = Snapshot(self.step, *take(moved, slice(len(self.everyone))))
        return self._state

    @property
    def alive(self) -> np.ndarray:
        return self.everyone[self.state.runs.stop == Stop.RUNNING]

    @property
    def steps_done(self) -> np.ndarray:
        return np.minimum(self.state.runs.last_step, self.step)

    def latest_scores(self) -> np.ndarray:
        epochs = self.steps_done // self.problem.task.plan.steps_per_epoch
        return self.history.deciding[epochs, self.everyone]

    def partial_epoch_loss(self) -> np.ndarray:
        """The mean batch loss of each run's unfinished epoch, or NaN where it has none."""
        plan = self.problem.task.plan
        share = self.steps_done % plan.steps_per_epoch * (plan.batch_size or 0) / (plan.rows or 1)
        if (skipped := self.state.runs.skipped) is not None:
            share = share - skipped
        return self.state.runs.epoch_loss.total / np.where(share > 0, share, np.nan)

    def retire(self, runs: np.ndarray, reason: Stop) -> None:
        """Stop these runs where they are."""
        if len(runs):
            state = self.state
            stopped = state.runs._replace(
                last_step=_put(state.runs.last_step, runs, self.step),
                stop=_put(state.runs.stop, runs, reason),
                failed_step=_put(state.runs.failed_step, runs, NEVER),
            )
            self._state, self._tiles = state._replace(runs=stopped), []

    def save(self) -> Saved:
        step = int(self.steps_done.max())
        epochs = step // self.problem.task.plan.steps_per_epoch
        history = jax.tree.map(lambda timeline: timeline[: epochs + 1], self.history)
        trajectory = [timeline[: step + 1] for timeline in self.trajectory]
        state = self.state._replace(step=step)
        return Saved(state, self._runner.width, history, trajectory, dict(self.errors))

    def restore(self, saved: Saved) -> None:
        timelines = jax.tree.leaves((self.history, self.trajectory))
        records = jax.tree.leaves((saved.history, saved.trajectory))
        for timeline, past in zip(timelines, records, strict=True):
            timeline[: len(past)] = past
        self.errors.update(saved.errors)
        if saved.width < self._runner.width:
            self._runner = self._new_runner(self.problem, saved.width)
        self._state, self._tiles, self.step = saved.state, [], saved.state.step

    def assess(self, params: Leaves, runs: np.ndarray, *, training: bool = True) -> Scores:
        """Score `params[runs]`. Without `training`, ignore the training loss that comes back."""
        return self._assess(self._widest, params, runs, training)

    def assess_alike(self, params: Leaves, runs: np.ndarray, *, training: bool = True) -> Scores:
        """Like `assess`, but in the batches that all runs of the sweep are compared by."""
        return self._assess(self._referee, params, runs, training)

    @functools.cached_property
    def _referee(self) -> Runner:
        if not (task := self.problem.common_task):
            return self._widest
        width = sizing.tile_width(task, len(self.everyone))
        return self._new_runner(dataclasses.replace(self.problem, task=task), width)

    def _new_runner(self, problem: Problem, width: int) -> Runner:
        return Runner(problem, width, self._workers.shuffler, self.errors)

    def _assess(self, runner: Runner, params: Leaves, runs: np.ndarray, training: bool) -> Scores:
        parts = runner.score_parts if training else [Part(np.int32(0), np.int32(0))]
        tiles = [(members, take(params, members)) for members in runner.split(runs)]
        tasks: list[Any] = [(*tile, part) for tile in tiles for part in parts]
        done = self._workers.map(lambda task: runner.assess(*task), tasks)
        sums = [
            add_up(done[first : first + len(parts)]) for first in range(0, len(done), len(parts))
        ]
        return self._join(sums, len(runs))

    def run_copies(self, state: Snapshot, stop: int) -> tuple[Snapshot, np.ndarray]:
        """Advance copies of some runs to an epoch's end. Also gives that epoch's loss."""
        runner, count = self._runner, len(state.runs.stop)
        per_epoch = self.problem.task.plan.steps_per_epoch

        def advance(lanes: np.ndarray) -> PyTree:
            now = state.take(lanes)
            try:
                while (start := now.step) < stop:
                    self._workers.check_cancelled()
                    now, records = runner.advance(now, min(runner.reach(start), stop))
                    loss = records.scores.loss[:, now.step // per_epoch - start // per_epoch - 1]
            except RunError:
                loss = np.full(len(lanes), np.nan)
            return now[1:], loss

        moved, loss = self._join(self._workers.map(advance, runner.split(np.arange(count))), count)
        return Snapshot(stop, *moved), loss

    def narrow(self) -> None:
        """Use narrower tiles if few runs are left. It changes rounding, so it must not be timed."""
        task, runner = self.problem.task, self._runner
        work = (self.problem.steps - self.step) * sizing.step_elements(task) * runner.width
        # Powers of two, so that few widths are ever compiled.
        width = 2 ** math.ceil(math.log2(sizing.tile_width(task, max(1, len(self.alive)))))
        if len(self.alive) and width <= runner.width // 2 and work >= _NARROWING_ELEMENTS:
            self._runner, self._tiles = self._new_runner(self.problem, width), []

    def run_to(self, target: int) -> Iterator[None]:
        """Advance the runs that are alive, pausing after each chunk."""
        self._repack()
        while self.step < target and (alive := [tile for tile in self._tiles if tile.alive]):
            start, stop = self.step, min(target, self._runner.reach(self.step))
            began = time.perf_counter()
            advanced = iter(self._workers.map(functools.partial(self._advance, stop), alive))
            parts = [next(advanced) if tile.alive else [tile] for tile in self._tiles]
            # One assignment, so that Ctrl-C finds either this chunk or the last.
            self._tiles, self.step = [tile for part in parts for tile in part], stop
            if len(self._tiles) > len(parts):
                self._repack()
            rounds = math.ceil(len(alive) / self._workers.count)
            self._pace(stop - start, (time.perf_counter() - began) / rounds)
            yield

    def _pace(self, steps: int, seconds: float) -> None:
        programs, placement = self._runner.programs, self.problem.task.plan.placement
        # Growth is capped, as a short chunk may not have met the cost of an epoch's end.
        most = max(programs.chunk_steps, 8 * steps)
        programs.chunk_steps = max(
            1, int(placement.agree(min(most, steps * CHUNK_SECONDS / seconds)))
        )

    def _repack(self) -> None:
        """Put the runs that are alive into as few tiles as hold them."""
        groups = self._runner.split(self.alive)
        if len(groups) != len(self._tiles):
            state = self.state
            snapshots = (state.take(members) for members in groups)
            self._tiles = [_Tile(m, now, now) for m, now in zip(groups, snapshots, strict=True)]

    def _advance(self, stop: int, tile: _Tile) -> list[_Tile]:
        """One tile comes back, unless a run raised an error."""
        try:
            now, records = self._runner.advance(tile.now, stop)
            self._record(tile, records, stop)
            return [self._rewound(tile, now)]
        except RunError as error:
            return self._advance_apart(stop, tile, str(error))

    def _advance_apart(self, stop: int, tile: _Tile, error: str) -> list[_Tile]:
        """An error voids a whole call, so find its run, and then its step, by smaller calls."""
        self._workers.check_cancelled()

        def advance(stop: int, tile: _Tile) -> list[_Tile]:
            return self._advance(stop, tile) if tile.alive else [tile]

        _, lanes = np.unique(tile.members, return_index=True)
        if len(lanes) > 1:
            return [part for lane in lanes for part in advance(stop, tile.only(int(lane)))]
        if stop - tile.now.step > 1:
            (halfway,) = advance((tile.now.step + stop) // 2, tile)
            return advance(stop, halfway)
        self.errors[int(tile.members[0])] = error
        failed = tile.now.runs._replace(failed_step=np.full(len(tile.members), stop, np.int32))
        return [self._rewound(tile, Snapshot(stop, failed, tile.now.shown))]

    def _rewound(self, tile: _Tile, now: Snapshot) -> _Tile:
        earlier = tile.now, tile.before
        now = rewind(self._runner, tile.members, now, earlier, self._workers.check_cancelled)
        return _Tile(tile.members, now, tile.now)

    def _record(self, tile: _Tile, records: Records, stop: int) -> None:
        start, per_epoch = tile.now.step, self.problem.task.plan.steps_per_epoch
        for timelines, buffers, first, last in (
            (self.history, records.scores, start // per_epoch, stop // per_epoch),
            (self.trajectory, records.trajectory, start, stop),
        ):
            for timeline, buffer in zip(*map(jax.tree.leaves, (timelines, buffers)), strict=True):
                timeline[first + 1 : last + 1, tile.members] = buffer[:, : last - first].swapaxes(
                    0, 1
                )

    def _join(self, tiles: list[PyTree], runs: int | None = None) -> PyTree:
        """Stack tiles on the host, without the copies that filled the last."""
        size = len(self.everyone) if runs is None else runs
        if len(tiles) == 1:
            return take(tiles[0], slice(size))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:size], *to_host(tiles))


def _schedule_inputs(problem: Problem) -> Hashable:
    rate = problem.task.optimizer.lowest_rate
    return rate and (problem.steps, digest([*rate.captured, *problem.settings.optimizer.values()]))


def _timeline(first: PyTree, length: int) -> PyTree:
    def allocate(entry: np.ndarray) -> np.ndarray:
        timeline = np.zeros((length, *entry.shape), entry.dtype)  # uses memory only as it fills
        timeline[0] = entry
        return timeline

    return jax.tree.map(allocate, first)


def _put(array: np.ndarray, runs: np.ndarray, values: PyTree) -> np.ndarray:
    changed = array.copy()
    changed[runs] = values
    return changed
