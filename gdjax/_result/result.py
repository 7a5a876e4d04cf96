"""What a run gives back."""

import dataclasses
import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax._core.state import Ending
from gdjax._problem.params import Layout, identity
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


class _Labels(NamedTuple):
    """The part of a result that no transformation changes."""

    structure: Any  # of the parameters
    is_trained: tuple[bool, ...]  # for each of their leaves
    untrained: _Constants
    history_names: tuple[str, ...]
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
        layout: Layout,
        history_names: tuple[str, ...],
        settings: Mapping[str, Any],
        circumstances: Circumstances,
        saved: Any = None,
    ) -> Result:
        untrained, other_leaves = _Constants.split(layout.fixed, _ARRAYS)
        numbers, other_settings = _Constants.split(list(settings.values()), (*_ARRAYS, float))
        labels = _Labels(
            structure=layout.structure,
            is_trained=tuple(leaf is None for leaf in layout.fixed),
            untrained=other_leaves,
            history_names=history_names,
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

    @property
    def loss(self) -> Any:
        """The loss of exactly those parameters, on all the training data."""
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
        ending = jax.device_get(self._ending._replace(params=[]))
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
        """Arrays for "loss", "validation_loss" and each metric.

        Entry 0 is the start, and entry i follows epoch i. With mini-batches, "loss" is the mean of
        the epoch's batch losses, weighted by their rows.
        """
        loss, validation_loss, metrics = self._ending.records.history
        columns = [loss, *([] if validation_loss is None else [validation_loss]), *metrics]
        return dict(zip(self._labels.history_names, self._until(self.epochs, columns), strict=True))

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
        labels, arrays = self._labels, iter(trained)
        leaves = zip(labels.is_trained, labels.untrained.merge(self._untrained), strict=True)
        return labels.structure.unflatten(next(arrays) if flag else x for flag, x in leaves)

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
        leaves = [leaf for leaf in jax.tree.leaves(self.params) if hasattr(leaf, "size")]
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
