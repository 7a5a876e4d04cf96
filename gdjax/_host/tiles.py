"""Calls the compiled programs for one tile: the runs that a single call advances."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.runner import where
from gdjax._core.score import Part
from gdjax._core.state import NEVER, Iterate, Records, Run, Scores
from gdjax._core.task import Settings, Task
from gdjax._host import sizing
from gdjax._host.programs import Programs, programs_for
from gdjax._problem.problem import Problem
from gdjax._problem.schedules import BadRate
from gdjax._tracing.raised import RunError, catching_run_errors
from gdjax._tracing.traced import shape_of
from gdjax._types import Function, Leaves, PyTree


def to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, tree)


def take(tree: PyTree, runs: Any) -> PyTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[runs], tree)


def put(tree: PyTree, runs: np.ndarray, values: PyTree) -> PyTree:
    """A copy of `tree` with new values for these runs."""

    def put_leaf(array: np.ndarray, new: np.ndarray) -> np.ndarray:
        changed = np.array(array)
        changed[runs] = new
        return changed

    return jax.tree.map(put_leaf, tree, values)


def join(tiles: list[PyTree], runs: int) -> PyTree:
    """Stack tiles on the host, without the copies that filled the last."""
    if len(tiles) == 1:
        return take(tiles[0], slice(runs))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:runs], *to_host(tiles))


class _Compiled(NamedTuple):
    programs: Programs
    arrays: Leaves  # of the task, on the devices


class Tiling:
    """One problem's programs, for tiles of one width."""

    def __init__(
        self, problem: Problem, width: int, errors: dict[int, str], *, steps_only: bool = False
    ) -> None:
        """`errors` gets the first error that each run's own code raises."""
        self.width, self._problem, self._errors = width, problem, errors
        self._lanes = width * sizing.tiles_at_once(problem.task)
        self._shape = sizing.tile_shape(problem, width)
        self._feed = problem.arguments.feed
        window = self._feed and self._feed.first_window
        self._first = self._compile(problem.task, window, steps_only=steps_only)
        self.programs = self._first.programs
        self._by_batch = {_batch_key(window): self._first} if window else {}

    def split(self, runs: np.ndarray) -> list[np.ndarray]:
        """Cut `runs` into tiles, filling the last with copies of its last run."""
        padded = np.concatenate([runs, np.repeat(runs[-1:], -len(runs) % self._lanes)])
        return list(padded.reshape(-1, self._lanes))

    def chunk_end(self, step: int) -> int:
        """Where a chunk from `step` ends: after a comfortable time, or with its records full."""
        calendar, loop = self._problem.calendar, self._shape.loop
        ends = [
            step + self.programs.chunk_steps,
            calendar.step_of(calendar.entries_done(step) + loop.entries),
            step + loop.steps if loop.steps else NEVER,
            self._feed.kept(step)[0].end if self._feed else NEVER,
        ]
        return int(min(ends))

    def prepare(self, step: int) -> None:
        """Compile for the batch of `step`, if an iterable has given one of a new shape."""
        if self._feed and _batch_key(window := self._feed.kept(step)[1]) not in self._by_batch:
            batches = jax.tree.map(lambda array: shape_of(array, array.shape[1:]), window.stacks)
            task = self._problem.functions.with_step_loss(self._problem.task, batches)
            self._by_batch[_batch_key(window)] = self._compile(task, window, steps_only=True)

    def begin(self, settings: Settings, budget: int) -> tuple[Run, Scores, BadRate | None]:
        """Also finds where a schedule goes wrong within `budget` steps."""
        start = take(self._problem.starts, settings.number)
        run, scores, bad_rate = self._call_for_each(
            self.programs.begin, settings.number, (start, settings), np.int32(budget)
        )
        if self._errors:  # A run that raised here stays at its start.
            has_raised = np.isnan(scores.loss)
            run = run._replace(
                settings=settings,
                step=np.zeros_like(run.step),
                params=where(np, has_raised, start.params, run.params),
                state=start.state,
                evaluation_params=run.evaluation_params
                and where(np, has_raised, start.params, run.evaluation_params),
            )
        return run, scores, to_host(bad_rate)

    def advance(self, run: Run, start: int, stop: int) -> tuple[Run, Records]:
        """`loop.advance`, to at most `chunk_end(start)`. The runs stay on the device."""
        window = self._feed and self._feed.kept(start)[1]
        programs, arrays = self._by_batch[_batch_key(window)] if window else self._first
        run, records = self._call(programs.advance, (run,), (np.int32(stop), window), arrays)
        return run, to_host(records)

    def score(self, settings: Settings, iterate: Iterate, part: Part) -> Scores:
        starts = self._problem.starts if self._problem.task.skips_bad_batches else None
        each = iterate, settings, take(starts, settings.number)
        return to_host(self._call_for_each(self.programs.score, settings.number, each, part))

    def _compile(self, task: Task, window: Any, *, steps_only: bool) -> _Compiled:
        each = self._problem.starts, self._problem.settings
        programs = programs_for(task, self._shape, each, window, steps_only=steps_only)
        return _Compiled(programs, list(map(task.placement.put, jax.tree.leaves(task))))

    def _call_for_each(
        self, program: Any, numbers: np.ndarray, each: PyTree, shared: PyTree
    ) -> PyTree:
        """A run that raises gets NaN for its floats, and leaves the others' results whole."""
        with contextlib.suppress(RunError):
            return self._call(program, each, shared)
        results = jax.tree.map(_blank, program.out_info)
        for number, lane in zip(*np.unique(numbers, return_index=True), strict=True):
            try:
                alone = self._call(program, take(each, np.full(self._lanes, lane)), shared)
                results = where(np, numbers == number, alone, results)
            except RunError as error:
                self._errors.setdefault(int(number), str(error))
        return results

    def _call(self, program: Function, each: PyTree, shared: PyTree, arrays: Any = None) -> PyTree:
        with catching_run_errors():
            results = program(arrays or self._first.arrays, each, shared)
            jax.block_until_ready(jax.tree.leaves(results)[0])
        for reader in self._problem.readers:
            reader.raise_error()
        return results


def _batch_key(window: Any) -> Hashable:
    return tuple((array.shape, array.dtype) for stack in window.stacks for array in stack)


def _blank(like: Any) -> np.ndarray:
    is_float = jnp.issubdtype(like.dtype, jnp.inexact)
    return np.full(like.shape, np.nan if is_float else -1).astype(like.dtype)
