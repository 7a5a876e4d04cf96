"""How a run ended, as users read it."""

import dataclasses
import enum
from typing import Any

import jax
import numpy as np

from gdjax._core.fit import is_among
from gdjax._core.state import DIVERGED, Stop
from gdjax._types import Array


class Status(enum.StrEnum):
    """How a run ended. `Result.message` gives the detail."""

    completed = enum.auto()
    converged = enum.auto()
    max_steps = enum.auto()
    early_stopped = enum.auto()
    diverged = enum.auto()
    pruned = enum.auto()
    interrupted = enum.auto()


_STATUS_OF = dict.fromkeys(DIVERGED, Status.diverged) | {
    Stop.RUNNING: Status.interrupted,
    Stop.COMPLETED: Status.completed,
    Stop.CONVERGED: Status.converged,
    Stop.MAX_STEPS: Status.max_steps,
    Stop.NO_IMPROVEMENT: Status.early_stopped,
    Stop.CALLBACK: Status.early_stopped,
    Stop.RAN_DRY: Status.early_stopped,
    Stop.PRUNED: Status.pruned,
}
_STATUSES = np.array([_STATUS_OF[stop] for stop in Stop], dtype=object)


def status_of(stop: Array) -> Any:
    """A `Status`, or an array of them."""
    return _STATUSES[np.asarray(stop)]


def tally(statuses: np.ndarray) -> str:
    """Such as "3 completed, 1 diverged"."""
    return ", ".join(f"{n:,} {kind}" for kind in Status if (n := np.sum(statuses == kind)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TracedStatus:
    """A status inside a JAX transformation. Comparing it with a `Status` gives a boolean array."""

    stop: Array

    def __eq__(self, status: Any) -> Any:
        wanted = Status(status)
        return is_among(self.stop, (stop for stop in Stop if _STATUS_OF[stop] == wanted))

    def __ne__(self, status: Any) -> Any:
        return ~(self == status)

    def __repr__(self) -> str:
        return str(status_of(self.stop)) if is_known(self.stop) else "not known while it is traced"


def is_known(array: Any) -> bool:
    """Whether it holds numbers: a tracer, a shape and the derivative of an integer do not."""
    is_array = isinstance(array, np.ndarray | np.generic | jax.Array)
    return is_array and not isinstance(array, jax.core.Tracer) and array.dtype != jax.dtypes.float0
