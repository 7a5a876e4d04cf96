"""The core's `Runner` inside a JAX transformation: one run, in traced arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gdjax._core import lockstep, loop, score, step
from gdjax._core.loop import LoopShape
from gdjax._core.runner import where
from gdjax._core.state import NEVER, Iterate, LossAndLogs, Run, Scores, Start
from gdjax._core.task import Calendar, Settings, Task
from gdjax._types import Array, PyTree


class TracedRunner:
    """`Runner` documents the methods."""

    xp: Any = jnp

    def __init__(self, task: Task, start: Start, budget: int, shape: LoopShape) -> None:
        self.task, self.budget, self._start = task, budget, start
        self.calendar: Calendar = task.batching
        self._shape = shape._replace(entries=0, steps=0)

    def begin(self, settings: Settings) -> tuple[Run, Scores]:
        return step.begin(self.task, self._start, settings)

    def run_to_stop_step(self, run: Run) -> Run:
        return loop.advance(self.task, self._shape, run, NEVER)[0]

    def score(self, settings: Settings, iterate: Iterate) -> Scores:
        return score.assess(self.task, iterate, settings, self._start)

    def first_loss(self, run: Run) -> LossAndLogs:
        return self.score(run.settings, run.scored).training

    def when[Tree](
        self, mask: Array, function: Callable[..., Tree], default: Tree, *each: PyTree
    ) -> Tree:
        return jax.lax.cond(
            lockstep.for_any(mask),
            lambda: where(jnp, mask, function(*each), default),
            lambda: default,
        )

    def repeat[Tree](
        self,
        goes_on: Callable[[Tree], Array],
        body: Callable[..., Tree],
        state: Tree,
        *each: PyTree,
    ) -> Tree:
        return jax.lax.while_loop(goes_on, lambda state: body(state, *each), state)
