"""What a sweep gives back."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._problem.grid import Axis, Grid, Unset
from gdjax._problem.layout import Role
from gdjax._problem.optax_calls import is_ready
from gdjax._problem.params import is_number
from gdjax._result.errors import DivergedError
from gdjax._result.outcome import Outcome
from gdjax._result.result import Result, picklable, to_jax
from gdjax._result.status import Status, status_of, tally
from gdjax._result.table import Printable, Table, count, show
from gdjax._tracing.keys import unwrapped
from gdjax._types import PyTree

_PRINTED_RUNS = 12
_BY_LAST_BATCHES = "the loss of their last batches"
# Too large for a table's cell: these show as their position in the grid.
BULKY = ("params", "data", "validation_data")


class Sweep(Printable, Sequence[Result]):
    """The runs of a sweep: a sequence of `Result`, in grid order. It prints them ranked."""

    def __init__(
        self,
        outcomes: Sequence[Outcome],
        members: Sequence[np.ndarray],
        grid: Grid,
        incomparable: str | None,
    ) -> None:
        self._outcomes, self._incomparable = outcomes, incomparable
        self._axes = {axis.title: axis for axis in grid.values() if axis.title}
        self._rates = grid["learning_rate"]
        # Where each run of the grid is among the outcomes laid end to end.
        self._position = np.argsort(np.concatenate(members))
        self._firsts = np.cumsum([0, *map(len, members)])

    def __len__(self) -> int:
        return len(self._position)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        if isinstance(index, slice):
            return [self[run] for run in range(len(self))[index]]
        run = range(len(self))[index]
        if run not in self._results:
            position, group = self._position[run], self._outcome_of(run)
            settings = {title: x[run] for title, x in self._axes.items() if x[run] is not Unset}
            settings["learning_rate"] = self._rates[run]
            self._results[run] = self._outcomes[group].result(
                position - self._firsts[group], settings
            )
        return self._results[run]

    @functools.cached_property
    def _results(self) -> dict[int, Result]:
        """Made when first asked for, so that many runs cost no Python objects."""
        return {}

    @functools.cached_property
    def params(self) -> PyTree:
        """The parameters of all runs, stacked along a first axis."""
        layouts = [outcome.naming.layout for outcome in self._outcomes]
        arrays = [
            (layout.as_given(outcome.ending.params), outcome.ending.state)
            for layout, outcome in zip(layouts, self._outcomes, strict=True)
        ]
        trained, state = self._stack_alike("params", arrays)
        given = list(layouts[0].given)
        for position in layouts[0].positions(Role.FIXED):
            leaves = [layout.given[position] for layout in layouts]
            # An array that no run trains is stacked only if the starts differ in it.
            if hasattr(leaves[0], "shape") and not all(
                np.array_equal(*map(unwrapped, (leaves[0], x))) for x in leaves
            ):
                given[position] = jnp.stack(leaves)[self._outcome_of(np.arange(len(self)))]
        return dataclasses.replace(layouts[0], given=tuple(given)).rebuild(trained, state)

    @functools.cached_property
    def state(self) -> PyTree:
        """The model's state of all runs, stacked along a first axis. None if none was given."""
        state = self._stack_alike("state", [outcome.ending.state for outcome in self._outcomes])
        return self._outcomes[0].naming.layout.rebuild_state(state)

    @property
    def loss(self) -> np.ndarray:
        """Each run's loss."""
        return self._column("loss")

    @property
    def validation_loss(self) -> np.ndarray | None:
        """Each run's validation loss, or None without validation data."""
        if all(outcome.ending.validation_loss is None for outcome in self._outcomes):
            return None
        return self._column("validation_loss")

    @property
    def status(self) -> np.ndarray:
        """Each run's `Status`."""
        return status_of(self._column("stop"))

    @property
    def best(self) -> Result:
        """The lowest validation loss, or else loss, among the runs not diverged or pruned."""
        if self._incomparable:
            raise ValueError(f"No run is best: {self._incomparable}")
        run = self._ranking()[0]
        if not self._eligible()[run]:
            raise DivergedError(
                f"No run of this sweep finished with a finite score. The first: {self[0].message}",
                self,
            )
        return self[run]

    def table(self) -> dict[str, Any]:
        """A dict of columns in grid order, ready for `pandas.DataFrame`."""
        columns = {title: _cells(title, axis) for title, axis in self._axes.items()}
        if any(outcome.chosen_rates is not None for outcome in self._outcomes):
            given = columns.get("learning_rate", np.zeros(len(self)))
            chosen = self._stack_or_nan([x.chosen_rates for x in self._outcomes])
            chosen = chosen.astype(str).astype(float)
            columns["learning_rate"] = np.where(np.isnan(chosen), given, chosen)
        results = {
            "loss": self.loss,
            "validation_loss": self.validation_loss,
            "status": self.status,
        }
        results |= {name: self._column(name) for name in ("steps", "epochs")}
        results = {name: column for name, column in results.items() if column is not None}
        return {f"grid.{t}" if t in results else t: x for t, x in columns.items()} | results

    def __getstate__(self) -> dict[str, Any]:
        def portable(axis: Axis) -> Axis:
            if isinstance(axis.values, np.ndarray):
                return axis
            return Axis(axis.title, list(map(picklable, axis.values)), axis.index)

        axes = {title: portable(axis) for title, axis in self._axes.items()}
        state = {k: v for k, v in vars(self).items() if k not in ("params", "state", "_results")}
        return state | {"_axes": axes, "_rates": portable(self._rates)}

    def _outcome_of(self, run: Any) -> Any:
        return np.searchsorted(self._firsts, self._position[run], side="right") - 1

    def _stack(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts)[self._position]

    def _stack_alike(self, name: str, trees: Sequence[PyTree]) -> PyTree:
        """`trees` has the arrays of each outcome."""
        kinds = {
            (outcome.naming.layout.structure, *(leaf.shape[1:] for leaf in jax.tree.leaves(tree)))
            for outcome, tree in zip(self._outcomes, trees, strict=True)
        }
        if len(kinds) > 1:
            raise ValueError(
                f"These runs' parameters differ in shape: read each as sweep[i].{name}."
            )
        return to_jax(jax.tree.map(lambda *parts: self._stack(parts), *trees))

    def _column(self, field: str) -> np.ndarray:
        return self._stack_or_nan([getattr(x.ending, field) for x in self._outcomes])

    def _stack_or_nan(self, parts: Sequence[np.ndarray | None]) -> np.ndarray:
        pairs = zip(parts, (outcome.ending.loss for outcome in self._outcomes), strict=True)
        return self._stack([np.full_like(like, np.nan) if x is None else x for x, like in pairs])

    def _scores(self) -> np.ndarray:
        if self._ranked_by == _BY_LAST_BATCHES:
            return self._stack_or_nan([outcome.recent_loss for outcome in self._outcomes])
        return self._column(self._ranked_by)

    @property
    def _ranked_by(self) -> str:
        if self.validation_loss is not None:
            return "validation_loss"
        # The mean over a whole run would favour a fast start over a good end.
        is_one_mean = (
            self._outcomes[0].recent_loss is not None and self._column("entries").max() == 1
        )
        return _BY_LAST_BATCHES if is_one_mean else "loss"

    def _eligible(self) -> np.ndarray:
        status = self.status
        return (status != Status.diverged) & (status != Status.pruned) & np.isfinite(self._scores())

    def _ranking(self) -> np.ndarray:
        return np.lexsort((self._scores(), self.status == Status.diverged, ~self._eligible()))

    def _table(self) -> Table:
        columns = self.table()
        del columns["epochs"]
        runs = np.arange(len(self)) if self._incomparable else self._ranking()
        rows = [
            [str(run), *(show(column[run]) for column in columns.values())]
            for run in runs[:_PRINTED_RUNS]
        ]
        order = "in grid order" if self._incomparable else f"ranked by {self._ranked_by}"
        first = f", the first {_PRINTED_RUNS}" if len(self) > _PRINTED_RUNS else ""
        caption = f"Sweep of {count(len(self), 'run')} ({tally(self.status)}), {order}{first}:"
        return Table(caption, ["run", *columns], rows)


def _cells(title: str, axis: Axis) -> np.ndarray:
    if all(is_number(value) or isinstance(value, bool) for value in axis.values):
        return np.asarray(axis.values)[axis.index]
    if title in BULKY:
        return axis.index
    cells = np.empty(len(axis.values), object)
    for position, value in enumerate(axis.values):
        described = f"optimizer {position}" if is_ready(value) else show(value)
        is_plain = is_number(value) or isinstance(value, bool | str | None)
        cells[position] = None if value is Unset else value if is_plain else described
    return cells[axis.index]
