"""What `fit.py` needs of whoever calls it: the host, or a JAX transformation.

The host holds many runs as NumPy arrays, stacked along a first axis. A transformation holds one, as
traced arrays. Code that uses a `Runner` is written once for both: it takes its array functions from
`runner.xp`, keeps time on the last axis, and branches only through `when` and `repeat`.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax

from gdjax._core.state import Iterate, LossAndLogs, Run, Scores
from gdjax._core.task import Calendar, Settings, Task
from gdjax._types import Array, PyTree


class Runner(Protocol):
    task: Task
    calendar: Calendar
    xp: Any  # numpy or jax.numpy

    @property
    def budget(self) -> int:
        """The steps that the user asked for."""

    def begin(self, settings: Settings) -> tuple[Run, Scores]:
        """`step.begin`, from each run's start."""

    def run_to_stop_step(self, run: Run) -> Run:
        """`loop.advance`, to each run's `stop_step`, without records."""

    def score(self, settings: Settings, iterate: Iterate) -> Scores:
        """`score.assess`: the scores on all the data."""

    def first_loss(self, run: Run) -> LossAndLogs:
        """The loss of runs at their start, which they may all share."""

    def when[Tree](
        self, mask: Array, function: Callable[..., Tree], default: Tree, *each: Any
    ) -> Tree:
        """`function(*each)` for the runs in `mask`. It costs nothing if there are none.

        Under `vmap` the other runs pass through it too, so it must end soon for them.
        """

    def repeat[Tree](
        self, goes_on: Callable[[Tree], Array], body: Callable[..., Tree], state: Tree, *each: Any
    ) -> Tree:
        """`state = body(state, *each)`, for each run, as long as `goes_on(state)`."""


def where(xp: Any, mask: Array, tree: PyTree, otherwise: PyTree) -> PyTree:
    """The runs in `mask` from `tree`, and the others from `otherwise`."""

    def choose(a: Array, b: Array) -> Array:
        return (
            a if a is b else xp.where(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b)
        )

    return jax.tree.map(choose, tree, otherwise)


def entry(xp: Any, timeline: Array, position: Array) -> Array:
    """Each run's entry at its own position in time."""
    return xp.take_along_axis(timeline, position[..., None], axis=-1)[..., 0]
