"""Calls the compiled programs for one tile: the runs that a single call advances."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.runner import where
from gdjax._core.score import Part
from gdjax._core.state import Records, Run, Scores
from gdjax._core.task import Settings
from gdjax._host import sizing
from gdjax._host.programs import programs_for
from gdjax._problem.problem import Problem
from gdjax._problem.schedules import refuse_bad_rate
from gdjax._tracing.raised import RunError, catching_run_errors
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


class Tiling:
    """One problem's programs, for tiles of one width."""

    def __init__(self, problem: Problem, width: int, errors: dict[int, str]) -> None:
        """`errors` gets the first error that each run's own code raises."""
        task = problem.task
        self.width, self._problem, self._errors = width, problem, errors
        self._lanes = width * sizing.tiles_at_once(task)
        self._shape = sizing.tile_shape(problem, width)
        self.programs = programs_for(task, self._shape, problem.settings)
        self._arrays = list(map(task.placement.put, jax.tree.leaves(task)))

    def split(self, runs: np.ndarray) -> list[np.ndarray]:
        """Cut `runs` into tiles, filling the last with copies of its last run."""
        padded = np.concatenate([runs, np.repeat(runs[-1:], -len(runs) % self._lanes)])
        return list(padded.reshape(-1, self._lanes))

    def chunk_end(self, step: int) -> int:
        """Where a chunk from `step` ends: after a comfortable time, or with its records full."""
        per_epoch, loop = self._problem.task.batching.steps_per_epoch, self._shape.loop
        end = min(step + self.programs.chunk_steps, (step // per_epoch + loop.epochs) * per_epoch)
        return min(end, step + loop.steps) if loop.steps else end

    def begin(self, settings: Settings, budget: int) -> tuple[Run, Scores]:
        """Refuses a schedule that goes wrong within `budget` steps."""
        params = take(self._problem.starts, settings.number)
        run, scores, bad_rate = self._call_for_each(
            self.programs.begin, settings.number, (params, settings), np.int32(budget)
        )
        if self._errors:  # A run that raised here stays at its start.
            has_raised = np.isnan(scores.loss)
            run = run._replace(
                settings=settings,
                step=np.zeros_like(run.step),
                params=where(np, has_raised, params, run.params),
                evaluation_params=run.evaluation_params
                and where(np, has_raised, params, run.evaluation_params),
            )
        if bad_rate:
            refuse_bad_rate(to_host(bad_rate), budget)
        return run, scores

    def advance(self, run: Run, start: int, stop: int) -> tuple[Run, Records]:
        """`loop.advance`, to at most `chunk_end(start)`. The runs stay on the device."""
        run, records = self._call(self.programs.advance, (run,), np.int32(stop))
        return run, to_host(records)

    def score(self, settings: Settings, params: Leaves, part: Part) -> Scores:
        starts = self._problem.starts if self._problem.task.skips_bad_batches else []
        each = params, settings, take(starts, settings.number)
        return to_host(self._call_for_each(self.programs.score, settings.number, each, part))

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

    def _call(self, program: Function, each: PyTree, shared: PyTree) -> PyTree:
        with catching_run_errors():
            results = program(self._arrays, each, shared)
            jax.block_until_ready(jax.tree.leaves(results)[0])
        for reader in self._problem.readers:
            reader.raise_error()
        return results


def _blank(like: Any) -> np.ndarray:
    is_float = jnp.issubdtype(like.dtype, jnp.inexact)
    return np.full(like.shape, np.nan if is_float else -1).astype(like.dtype)
