"""Calls the compiled programs for tiles: runs that advance side by side."""

import contextlib
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.loop import Chunk, Records
from gdjax._core.order import Orders
from gdjax._core.score import Part
from gdjax._core.state import Run, Scores
from gdjax._host import sizing
from gdjax._host.programs import order_padding, programs_for
from gdjax._problem.problem import Problem
from gdjax._problem.schedules import refuse_bad_rate
from gdjax._tracing.raised import RunError, catching_run_errors
from gdjax._types import Function, Leaves, PyTree


class Snapshot(NamedTuple):
    """Runs at one step."""

    step: int
    runs: Run
    shown: Leaves | None  # the parameters to score and return, if not `runs.params`

    @property
    def params(self) -> Leaves:
        return self.shown or self.runs.params

    def take(self, runs: Any) -> "Snapshot":
        return Snapshot(self.step, *take((self.runs, self.shown), runs))


def to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, tree)


def take(tree: PyTree, runs: Any) -> PyTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[runs], tree)


def where(chosen: np.ndarray, tree: PyTree, otherwise: PyTree) -> PyTree:
    """The chosen runs from `tree`, the others from `otherwise`."""
    return jax.tree.map(
        lambda a, b: np.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b), tree, otherwise
    )


def add_up(parts: list[Scores]) -> Scores:
    with np.errstate(all="ignore"):
        return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *parts)


class Runner:
    """One problem's programs, for tiles of one width."""

    def __init__(
        self, problem: Problem, width: int, shuffler: Executor, errors: dict[int, str]
    ) -> None:
        """`errors` gets the first error that each run's own code raises."""
        task, seeds = problem.task, problem.settings.seed
        self.problem, self.width, self.errors = problem, width, errors
        self.lanes = width * sizing.tiles_at_once(task)
        own_orders = task.plan.shuffle and bool((seeds != seeds[0]).any())
        self.geometry = sizing.geometry(task, width, own_orders)
        self.programs = programs_for(task, self.geometry, problem.settings)
        self.score_parts = sizing.score_parts(task, width)
        self._arrays = list(map(task.plan.placement.put, jax.tree.leaves(task)))
        padding = order_padding(task, self.geometry)
        self._orders = Orders(
            task.plan.rows or 0, self.geometry.epochs, padding, problem.epochs, shuffler
        )

    def split(self, runs: np.ndarray) -> list[np.ndarray]:
        """Cut `runs` into tiles, filling the last with copies of its last run."""
        padded = np.concatenate([runs, np.repeat(runs[-1:], -len(runs) % self.lanes)])
        return list(padded.reshape(-1, self.lanes))

    def begin(self, members: np.ndarray, budget: int = 0) -> tuple[Snapshot, Scores]:
        """Refuses a schedule that goes wrong within `budget` steps."""
        params, settings = take((self.problem.starts, self.problem.settings), members)
        runs, scores, shown, bad_rate = self._call_for_each(
            self.programs.begin, members, (params, settings), np.int32(budget)
        )
        if self.errors:  # A run that raised here stays at its start.
            raised = np.isnan(scores.loss)
            runs = runs._replace(params=where(raised, params, runs.params), settings=settings)
            shown = shown and where(raised, params, shown)
        if bad_rate:
            refuse_bad_rate(to_host(bad_rate), budget)
        return Snapshot(0, runs, shown), scores

    def assess(self, members: np.ndarray, params: Leaves, part: Part) -> Scores:
        """`params` has an entry for each of these runs."""
        starts = self.problem.starts if self.problem.task.skips_bad_batches else []
        arguments = params, *take((self.problem.settings, starts), members)
        return to_host(self._call_for_each(self.programs.assess, members, arguments, part))

    def reach(self, step: int) -> int:
        """Where a chunk from `step` ends: after a comfortable time, or with its buffers full."""
        plan, window = self.problem.task.plan, self.geometry.epochs
        full = (step // plan.steps_per_epoch // window + 1) * window * plan.steps_per_epoch
        end = min(full, step + self.programs.chunk_steps)
        return min(end, step + self.geometry.steps) if plan.keeps_trajectory else end

    def advance(self, snapshot: Snapshot, stop: int) -> tuple[Snapshot, Records]:
        """One chunk, which must be within reach."""
        epoch, order = self._order(snapshot)
        chunk = Chunk(np.int32(snapshot.step), np.int32(stop), order, np.int32(epoch))
        runs, records, shown = self._call(self.programs.advance, snapshot.runs, chunk)
        return Snapshot(stop, runs, shown), to_host(records)

    def _order(self, snapshot: Snapshot) -> tuple[int, np.ndarray | None]:
        plan = self.problem.task.plan
        epoch = snapshot.step // plan.steps_per_epoch
        epoch -= epoch % self.geometry.epochs
        if not plan.shuffle:
            return epoch, None
        if self.geometry.own_orders:
            seeds = np.asarray(snapshot.runs.settings.seed).tolist()
            return epoch, self._orders.get(tuple(seeds), epoch)
        return epoch, self._orders.get((int(self.problem.settings.seed[0]),), epoch)[0]

    def _call_for_each(
        self, program: Any, members: np.ndarray, each: PyTree, shared: PyTree
    ) -> PyTree:
        """A run that raises gets NaN for its floats, and leaves the others' results whole."""
        with contextlib.suppress(RunError):
            return self._call(program, *each, shared)
        results = jax.tree.map(_blank, program.out_info)
        for member, lane in zip(*np.unique(members, return_index=True), strict=True):
            try:
                alone = self._call(program, *take(each, np.full(self.lanes, lane)), shared)
                results = where(members == member, alone, results)
            except RunError as error:
                self.errors.setdefault(int(member), str(error))
        return results

    def _call(self, program: Function, *arguments: PyTree) -> PyTree:
        with catching_run_errors():
            results = program(self._arrays, *arguments)
            jax.block_until_ready(jax.tree.leaves(results)[0])
        for reader in self.problem.task.readers:
            reader.raise_error()
        return results


def _blank(like: Any) -> np.ndarray:
    is_float = jnp.issubdtype(like.dtype, jnp.inexact)
    return np.full(like.shape, np.nan if is_float else -1).astype(like.dtype)
