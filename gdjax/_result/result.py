"""What a run gives back."""

import dataclasses
import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core.optimizer import StateLayout
from gdjax._core.state import NEVER, Ending
from gdjax._problem.layout import Layout, identity
from gdjax._problem.problem import Problem
from gdjax._result.message import Circumstances, message
from gdjax._result.status import TracedStatus, is_known, status_of, tally
from gdjax._result.table import Printable, Table, count, show
from gdjax._types import Array, Leaves, PyTree

_ARRAYS = np.ndarray, np.generic, jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class _Constants:
    """The entries of a list that JAX cannot carry, with None in place of those that it can."""

    values: tuple[Any, ...]

    @classmethod
    def split(cls, values: Sequence[Any], carried: tuple[type, ...]) -> tuple[Leaves, _Constants]:
        numbers = [x if isinstance(x, carried) else None for x in values]
        return numbers, cls(tuple(None if isinstance(x, carried) else x for x in values))

    def merge(self, numbers: Leaves) -> list[Any]:
        return [
            x if other is None else other for x, other in zip(numbers, self.values, strict=True)
        ]

    # JAX compares and hashes these, and a user's objects may allow neither.
    def __eq__(self, other: Any) -> bool:
        return list(map(identity, self.values)) == list(map(identity, other.values))

    def __hash__(self) -> int:
        return len(self.values)


class Naming(NamedTuple):
    """What turns a run's flat lists of arrays into what the user reads."""

    layout: Layout
    optimizer_state: StateLayout | None  # None leaves it a flat list
    history: tuple[str, ...]
    record_every: int | None

    @classmethod
    def of(cls, problem: Problem) -> Naming:
        optimizer_state = problem.task.optimizer.traits.state_layout
        return cls(
            problem.layout, optimizer_state, problem.history_names, problem.arguments.record_every
        )


class _Labels(NamedTuple):
    """The part of a result that no transformation changes."""

    naming: Naming  # whose layout holds no arrays
    untrained: _Constants
    setting_names: tuple[str, ...]
    settings: _Constants
    circumstances: Circumstances


@jax.tree_util.register_pytree_node_class
class Result(Printable):
    """One run of gradient descent.

    It is a pytree. Inside a JAX transformation its numbers are traced arrays, and after `vmap` they
    have a first axis of runs. In both cases the history and the trajectory have the whole budget's
    length, with NaN after a run's end.
    """

    def __init__(
        self,
        ending: Ending,
        untrained: Leaves,
        settings: Leaves,
        labels: _Labels,
        saved: Any = None,
    ) -> None:
        self._ending, self._untrained, self._settings = ending, untrained, settings
        self._labels = labels
        self._saved = saved  # what `resume` needs; it does not pass through a transformation

    @classmethod
    def _of(
        cls,
        ending: Ending,
        naming: Naming,
        settings: Mapping[str, Any],
        circumstances: Circumstances,
        saved: Any = None,
    ) -> Result:
        layout = naming.layout.without_state()
        untrained, other_leaves = _Constants.split(layout.given, _ARRAYS)
        numbers, other_settings = _Constants.split(list(settings.values()), (*_ARRAYS, float))
        labels = _Labels(
            naming=naming._replace(layout=dataclasses.replace(layout, given=())),
            untrained=other_leaves,
            setting_names=tuple(settings),
            settings=other_settings,
            circumstances=circumstances,
        )
        return cls(ending, untrained, numbers, labels, saved)

    def tree_flatten(self) -> tuple[tuple[Ending, Leaves, Leaves], _Labels]:
        return (self._ending, self._untrained, self._settings), self._labels

    @classmethod
    def tree_unflatten(cls, labels: _Labels, numbers: tuple[Ending, Leaves, Leaves]) -> Result:
        return cls(*numbers, labels)

    @functools.cached_property
    def params(self) -> PyTree:
        """The last parameters, in the structure given. With `patience`, the best ones.

        Otherwise, after divergence, the last with a finite loss.
        """
        return self._rebuild(self._ending.params)

    @functools.cached_property
    def state(self) -> PyTree:
        """The model's state that belongs to those parameters, or None if none was given."""
        return self._labels.naming.layout.rebuild_state(self._ending.state)

    @functools.cached_property
    def optimizer_state(self) -> PyTree:
        """optax's state after the last step, to give to a later call as `optimizer_state`."""
        layout, state = self._labels.naming.optimizer_state, self._ending.optimizer_state
        if all(isinstance(leaf, np.ndarray | np.generic) for leaf in state):
            state = to_jax(state)
        return layout.rebuild(state) if layout else state

    @property
    def loss(self) -> Any:
        """The loss of exactly those parameters, on all the training data.

        With an iterable as data, it is the last entry of the history.
        """
        return _plain(self._ending.loss)

    @property
    def validation_loss(self) -> Any:
        """Their validation loss, or None without validation data."""
        return _plain(self._ending.validation_loss)

    @property
    def status(self) -> Any:
        """How the run ended, as a `Status`."""
        stop = self._ending.stop
        return status_of(stop) if is_known(stop) else TracedStatus(stop)

    @property
    def message(self) -> Any:
        """One sentence on why it stopped, and what to try if it went badly."""
        if not self._is_known:
            return "How this run ends is not known inside the JAX transformation."
        ending = jax.device_get(self._ending._replace(params=[], state=[], optimizer_state=[]))
        messages = np.empty(ending.stop.shape, object)
        for run in np.ndindex(messages.shape):
            one = jax.tree.map(lambda leaf, run=run: leaf[run], ending)
            messages[run] = message(one, self._labels.circumstances)
        return messages[()]

    @property
    def steps(self) -> Any:
        """The updates done."""
        return _plain(self._ending.steps)

    @property
    def epochs(self) -> Any:
        """The epochs done, counting a last partial one."""
        return _plain(self._ending.epochs)

    @functools.cached_property
    def history(self) -> dict[str, Array]:
        """Arrays for "loss" and each log, the same with "validation_" in front, and each metric.

        Entry 0 is the start, and entry i follows epoch i, or with `record_every` the step in the
        column "step". With mini-batches, "loss" and the logs are means over the batches since the
        entry before, weighted by their rows.
        """
        naming, ending = self._labels.naming, self._ending
        columns = self._until(_plain(ending.entries), jax.tree.leaves(ending.records.history))
        history = dict(zip(naming.history, columns, strict=True))
        if not naming.record_every:
            return history
        xp = np if self._is_known else jnp
        steps = np.minimum(np.arange(columns[0].shape[-1]) * naming.record_every, NEVER)
        return {"step": xp.minimum(steps, xp.asarray(ending.steps)[..., None])} | history

    @functools.cached_property
    def trajectory(self) -> PyTree | None:
        """`params` with a first axis of `steps + 1`, or None if it was not asked for."""
        kept = self._ending.records.trajectory
        return self._rebuild(self._until(self.steps, kept)) if kept else None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """This run's grid values, and the learning rate that was used."""
        values = self._labels.settings.merge(self._settings)
        return dict(zip(self._labels.setting_names, map(_plain_scalar, values), strict=True))

    @property
    def _is_known(self) -> bool:
        return all(map(is_known, jax.tree.leaves(self._ending)))

    def _until(self, last: Any, timelines: Leaves) -> Leaves:
        """Without the entries past a lone run's end, once it is out of any transformation."""
        if not self._is_known:
            return timelines
        return [np.asarray(x) if np.ndim(last) else np.asarray(x)[: last + 1] for x in timelines]

    def _rebuild(self, trained: Leaves) -> PyTree:
        given = tuple(self._labels.untrained.merge(self._untrained))
        layout = dataclasses.replace(self._labels.naming.layout, given=given)
        return layout.rebuild(trained, self._ending.state)

    def __reduce__(self) -> tuple[Any, ...]:
        portable = _Constants(tuple(map(picklable, self._labels.settings.values)))
        labels = self._labels._replace(settings=portable)
        return Result, (self._ending, self._untrained, self._settings, labels, self._saved)

    def _table(self) -> Table:
        if not self._is_known:
            return Table(self.message, (), [("params", show(self.params))])
        if np.ndim(self._ending.stop):
            caption = f"Result of {count(self.status.size, 'run')} ({tally(self.status)}):"
            return Table(caption, (), [("loss", show(self.loss)), ("steps", show(self.steps))])
        leaves = self._ending.params
        size = sum(leaf.size for leaf in leaves)
        plain = jax.tree.map(np.ndarray.tolist, jax.device_get(leaves)) if size <= 6 else None
        fields = {
            "status": self.status,
            "loss": self.loss,
            "validation_loss": self.validation_loss,
            "steps": self.steps,
            "epochs": self.epochs,
            **{name: value for name, value in self.settings.items() if name != "params"},
            "params": count(size, "number")
            if plain is None
            else np.hstack([np.ravel(x) for x in plain]),
        }
        rows = [(name, show(value)) for name, value in fields.items() if value is not None]
        return Table(self.message, (), rows)


def to_jax(tree: PyTree) -> PyTree:
    # Results made with 64 bits keep them when they are read without.
    with jax.enable_x64(True), jax.core.eval_context():
        return jax.device_put(tree)


def _plain(array: Any) -> Any:
    """A Python number for one run, or a NumPy array for many. A traced array stays as it is."""
    if not is_known(array):
        return array
    return np.asarray(array) if array.ndim else array.item()


def _plain_scalar(setting: Any) -> Any:
    # Through text, which gives the short number that was typed, and not its rounding to float32.
    is_float = isinstance(setting, jax.Array) and is_known(setting) and setting.ndim == 0
    return float(str(np.asarray(setting))) if is_float and setting.dtype.kind == "f" else setting


def picklable(setting: Any) -> Any:
    """Schedules and optimizers are closures, which pickle refuses: their description stands in."""
    if not any(map(callable, jax.tree.leaves(setting))):
        return setting
    try:
        pickle.dumps(setting)
    except pickle.PicklingError, AttributeError, TypeError:
        return show(setting)
    return setting
