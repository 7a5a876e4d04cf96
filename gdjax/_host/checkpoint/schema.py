"""The names of a checkpoint's arrays. docs/long-jobs.md gives the format.

The names are spelled out, so that the fields of the state can be renamed freely. Changing a name or
its meaning needs a new `FORMAT`, and a step in `migrate.py`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax._core.runner import where
from gdjax._core.state import NEVER, Ending, LossAndLogs, Records, Run, Scores, Stop
from gdjax._core.task import Settings
from gdjax._problem.grid import Grid, Unset
from gdjax._result.sweep import BULKY
from gdjax._result.table import show

FORMAT = 3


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
        "state": run.state,
        "optimizer_state": run.optimizer_state,
        "evaluation_params": run.evaluation_params,
        "next-loss": cached and cached.value.loss,
        "next-logs": cached and cached.value.logs,
        "next-gradient": cached and cached.gradient,
        "recent-total": run.recent and run.recent.total,
        "recent-error": run.recent and run.recent.error,
        "lately-mean": run.lately and run.lately.mean,
        "lately-last": run.lately and run.lately.last,
        "best-params": best and best.params,
        "best-state": best and best.state,
        "best-validation_loss": best and best.mark.validation_loss,
        "best-entry": best and best.mark.entry,
        "gain-validation_loss": best and best.last_gain.validation_loss,
        "gain-entry": best and best.last_gain.entry,
        "history-loss": history.loss,
        "history-logs": history.training.logs,
        "history-validation_loss": history.validation_loss,
        "history-validation_logs": history.validation and history.validation.logs,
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


def named_ending(ending: Ending) -> dict[str, Any]:
    """What `load` could not work out without the loss and the data."""
    table = {
        "result-stop": ending.stop,
        "result-step": ending.chosen_step,
        "result-loss": ending.loss,
        "result-validation_loss": ending.validation_loss,
        "result-epochs": ending.epochs,
        "result-entries": ending.entries,
    }
    return {name: array for name, array in table.items() if array is not None}


def read_ending(job: StoredJob) -> Ending:
    arrays, facts, runs = job.arrays, job.entry["facts"], len(job.arrays["steps"])

    def listed(name: str) -> list[np.ndarray]:
        numbers = (key.removeprefix(f"{name}-") for key in arrays if key.startswith(f"{name}-"))
        return [arrays[f"{name}-{number}"] for number in sorted(map(int, numbers))]

    def shaped_like(fact: str, name: str, *time: int) -> list[np.ndarray]:
        """With the empty arrays, which are not stored."""
        return [
            arrays[f"{name}-{number}"] if all(shape) else np.zeros((runs, *time, *shape), dtype)
            for number, (dtype, *shape) in enumerate(facts[fact])
        ]

    scored = "evaluation_params" if listed("evaluation_params") else "params"
    chosen = shaped_like("params", scored), shaped_like("state", "state")
    if facts["patience"]:
        best = shaped_like("params", "best-params"), shaped_like("state", "best-state")
        chosen = where(np, arrays["result-step"] == arrays["steps"], chosen, best)
    validation = None
    if "history-validation_loss" in arrays:
        validation = LossAndLogs(
            arrays["history-validation_loss"], listed("history-validation_logs")
        )
    training = LossAndLogs(arrays["history-loss"], listed("history-logs"))
    steps = arrays["steps"].max() + 1
    return Ending(
        params=chosen[0],
        state=chosen[1],
        chosen_step=arrays["result-step"],
        optimizer_state=listed("optimizer_state"),
        loss=arrays["result-loss"],
        validation_loss=arrays.get("result-validation_loss"),
        end_loss=arrays["loss"],
        stop=arrays["result-stop"],
        steps=arrays["steps"],
        epochs=arrays["result-epochs"],
        entries=arrays["result-entries"],
        records=Records(
            Scores(training, validation, listed("history-metrics")),
            shaped_like("params", "trajectory", steps) if facts["trajectory"] else [],
        ),
    )


def named_grid_values(grid: Grid, members: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the header, the values that these runs get; and arrays that say which each one gets."""

    def plain(name: str, position: int, value: Any) -> Any:
        if name in BULKY:
            return int(position)
        return (
            None
            if value is Unset
            else value
            if isinstance(value, float | int | str | None)
            else show(value)
        )

    values, arrays = {}, {}
    shown = ((name, axis) for name, axis in grid.items() if axis.title or name == "learning_rate")
    for number, (name, axis) in enumerate(shown):
        used, arrays[f"setting-{number}"] = np.unique(axis.index[members], return_inverse=True)
        values[axis.title or name] = [plain(name, i, axis.values[i]) for i in used]
    return values, arrays


def read_grid_values(job: StoredJob) -> Iterator[dict[str, Any]]:
    """Each run's `settings`."""
    arrays, axes = job.arrays, list(job.entry["settings"].items())
    for run in range(len(arrays["steps"])):
        settings = {
            title: values[arrays[f"setting-{number}"][run]]
            for number, (title, values) in enumerate(axes)
        }
        if settings.get("learning_rate") == "auto":
            settings["learning_rate"] = float(str(arrays["grid-optimizer-learning_rate"][run]))
        yield settings
