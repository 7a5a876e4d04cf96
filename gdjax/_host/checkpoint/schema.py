"""The names of a checkpoint's arrays. docs/long-jobs.md gives the format.

The names are spelled out, so that the fields of the state can be renamed freely. Changing a name or
its meaning needs a new `FORMAT`, and a step in `migrate.py`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax._core.state import NEVER, Records, Run, Stop
from gdjax._core.task import Settings

FORMAT = 2


class StoredJob(NamedTuple):
    """One job of a save."""

    entry: dict[str, Any]  # its part of the header
    arrays: dict[str, np.ndarray]


def named_settings(members: np.ndarray, settings: Settings) -> dict[str, Any]:
    """The arrays that say which runs a job holds."""
    return {
        "grid-position": members,
        "grid-seed": settings.seed,
        "grid-data": settings.dataset,
        "grid-validation_data": settings.validation_set,
        **{f"grid-optimizer-{name}": x for name, x in settings.optimizer.items()},
        **{f"grid-loss-{name}": x for name, x in settings.loss.items()},
    }


def named_work(run: Run, records: Records, loss: np.ndarray) -> dict[str, Any]:
    """The arrays that say how far they have come. The entries of a list are numbered."""
    cached, best, history = run.cached, run.best, records.history
    table = {
        "steps": run.step,
        "stop": run.stop,
        "loss": loss,
        "params": run.params,
        "optimizer_state": run.optimizer_state,
        "evaluation_params": run.evaluation_params,
        "next-loss": cached and cached.loss,
        "next-gradient": cached and cached.gradient,
        "epoch-loss": run.epoch_loss.total,
        "epoch-loss_error": run.epoch_loss.error,
        "epoch-skipped": run.skipped,
        "best-params": best and best.params,
        "best-validation_loss": best and best.validation_loss,
        "best-epoch": best and best.epoch,
        "history-loss": history.loss,
        "history-validation_loss": history.validation_loss,
        "history-metrics": history.metrics,
        "trajectory": records.trajectory,
    }
    named: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, list):
            named |= {f"{name}-{number}": entry for number, entry in enumerate(value)}
        elif value is not None:
            named[name] = value
    return named


def read_work(
    arrays: Mapping[str, np.ndarray], like: tuple[Run, Records, np.ndarray]
) -> tuple[Run, Records, np.ndarray]:
    """The reverse of `named_work`. What is never stored comes from `like`. Raises KeyError."""
    leaves, structure = jax.tree.flatten(like)
    positions = jax.tree.unflatten(structure, range(len(leaves)))
    for name, position in named_work(*positions).items():
        # Orbax stores no empty array. A save may hold 16-bit parameters, which train in 32.
        if leaves[position].size:
            leaves[position] = arrays[name].astype(leaves[position].dtype)
    run, records, loss = jax.tree.unflatten(structure, leaves)
    stop_step = np.where(run.stop == Stop.RUNNING, NEVER, run.step)
    return run._replace(stop_step=stop_step), records, loss
