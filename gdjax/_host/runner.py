"""The core's `Runner` on the host: any number of runs, in tiles, on all cores."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from gdjax._core.score import Part
from gdjax._core.state import Iterate, LossAndLogs, Run, Scores
from gdjax._core.task import Settings
from gdjax._host import sizing
from gdjax._host.tiles import Tiling, join, put, take, to_host
from gdjax._host.workers import Workers
from gdjax._problem.arguments import MAX_STEPS
from gdjax._problem.problem import Problem
from gdjax._problem.schedules import refuse_bad_rate
from gdjax._tracing.fingerprint import digest
from gdjax._tracing.raised import RunError
from gdjax._types import PyTree


class HostRunner:
    """`Runner` documents the methods."""

    xp: Any = np

    def __init__(
        self, problem: Problem, workers: Workers, width: int, errors: dict[int, str]
    ) -> None:
        self.task, self.calendar = problem.task, problem.calendar
        self._problem, self._workers, self._errors = problem, workers, errors
        # Steps move to narrower tiles as runs stop. Scores, which all runs need, do not.
        self.step_tiling = self._score_tiling = Tiling(problem, width, errors)
        self._bad_rate: Any = None
        self._parts = sizing.score_parts(problem.task, width)

    @property
    def budget(self) -> int:
        feed = self._problem.arguments.feed
        return feed.budget if feed else self._problem.steps

    def narrow_to(self, width: int) -> None:
        self.step_tiling = Tiling(self._problem, width, self._errors, steps_only=True)

    def begin(self, settings: Settings) -> tuple[Run, Scores]:
        """Refuses a schedule that goes wrong within the budget, if that is known."""
        problem, programs = self._problem, self._score_tiling.programs
        # Checking each step's rate can take a third as long as the steps, so it is not repeated.
        if (
            problem.is_open_ended
            or (schedule := _schedule_inputs(problem)) == programs.sound_schedule
        ):
            return self._begin(settings, 0)[:2]
        steps = min(problem.scheduled_steps + problem.steps, MAX_STEPS)
        run, scores, bad_rate = self._begin(settings, steps)
        if bad_rate:
            refuse_bad_rate(bad_rate, steps)
        programs.sound_schedule = schedule
        return run, scores

    def refuse_bad_rate_before(self, step: int) -> None:
        """For a budget that shows only as an iterable is read."""
        if self._problem.is_open_ended and self.task.optimizer.lowest_rate:
            step += self._problem.scheduled_steps
            if not self._bad_rate or step > self._bad_rate.step.min():
                *_, self._bad_rate = self._begin(self._problem.settings, min(2 * step, MAX_STEPS))
                refuse_bad_rate(self._bad_rate, step)

    def _begin(self, settings: Settings, steps: int) -> tuple[Run, Scores, Any]:
        tiling = self._score_tiling
        begun = self._workers.map(lambda tile: tiling.begin(tile, steps), _cut(tiling, settings))
        return join(begun, len(settings.number))

    def run_to_stop_step(self, run: Run) -> Run:
        return join(
            self._workers.map(self._advance_tile, _cut(self.step_tiling, run)), len(run.step)
        )

    def score(self, settings: Settings, iterate: Iterate, *, training: bool = True) -> Scores:
        """Without `training`, ignore the training loss that comes back."""
        parts = self._parts if training else [Part(np.int32(0), np.int32(0))]
        calls: list[Any] = [
            (*tile, part)
            for tile in _cut(self._score_tiling, (settings, iterate))
            for part in parts
        ]
        done = self._workers.map(lambda call: self._score_tiling.score(*call), calls)
        tiles = (done[first : first + len(parts)] for first in range(0, len(done), len(parts)))
        return join(list(map(_add_up, tiles)), len(settings.number))

    def first_loss(self, run: Run) -> LossAndLogs:
        if run.evaluation_params or not self._problem.starts_alike:
            return self.score(run.settings, run.scored).training
        value = self.score(*take((run.settings, run.scored), slice(1))).training
        if 0 in self._errors:
            self._errors.update(dict.fromkeys(range(len(run.step)), self._errors[0]))
        return value

    def when[Tree](
        self, mask: np.ndarray, function: Callable[..., Tree], default: Tree, *each: PyTree
    ) -> Tree:
        (runs,) = mask.nonzero()
        return put(default, runs, function(*take(each, runs))) if len(runs) else default

    def repeat[Tree](
        self,
        goes_on: Callable[[Tree], np.ndarray],
        body: Callable[..., Tree],
        state: Tree,
        *each: PyTree,
    ) -> Tree:
        while (mask := goes_on(state)).any():
            state = self.when(mask, body, state, state, *each)
        return state

    def _advance_tile(self, run: Run) -> Run:
        while True:
            self._workers.check_cancelled()
            step, stop_step, failed_step = to_host((run.step, run.stop_step, run.failed_step))
            if not (moves := step < np.minimum(stop_step, failed_step)).any():
                return run
            start = int(step[moves].min())
            stop = min(self.step_tiling.chunk_end(start), int(stop_step[moves].max()))
            try:
                run, _ = self.step_tiling.advance(run, start, stop)
            except RunError:  # These runs get no further, and have no score.
                lost = jax.tree.map(
                    lambda x: np.full_like(x, np.nan), to_host((run.params, run.evaluation_params))
                )
                return run._replace(params=lost[0], evaluation_params=lost[1])


def _cut(tiling: Tiling, tree: PyTree) -> list[PyTree]:
    runs = np.arange(len(jax.tree.leaves(tree)[0]))
    return [take(tree, lanes) for lanes in tiling.split(runs)]


@np.errstate(all="ignore")
def _add_up(parts: list[Scores]) -> Scores:
    return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *parts)


def _schedule_inputs(problem: Problem) -> Hashable:
    rate = problem.task.optimizer.lowest_rate
    steps = problem.scheduled_steps + problem.steps
    return rate and (steps, digest([*rate.captured, *problem.settings.optimizer.values()]))
