"""`load`: the results in a checkpoint."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from gdjax._host.checkpoint import schema
from gdjax._host.checkpoint.saves import Saves
from gdjax._host.checkpoint.schema import StoredJob
from gdjax._host.checkpoint.stored import Stored, read_save
from gdjax._problem.layout import Layout, refuse_moved
from gdjax._problem.params import first_state, split, state_layout
from gdjax._result.outcome import Outcome
from gdjax._result.result import Naming, Result
from gdjax._types import PyTree


def load(
    folder: str | os.PathLike[str], params: PyTree, state: PyTree = None
) -> Result | list[Result]:
    """Read the result in a checkpoint, without its loss or its data. It may still be in use.

    Args:
        folder: What `minimize` or `sweep` was given as `checkpoint`.
        params: A pytree like the run's. It gives the structure, and any leaves that the run neither
            trained nor changed.
        state: A pytree like the run's `state`, if it had one.

    Returns:
        A `Result`, or for a sweep a list of them in grid order.
    """
    stored = _latest(Path(folder).expanduser().resolve())
    runs = [run for job in stored.jobs for run in _results(job, params, state)]
    results = [result for _, result in sorted(runs, key=lambda run: run[0])]
    return results if stored.is_sweep else results[0]


def _latest(folder: Path) -> Stored:
    if not (folder.is_dir() and (number := (saves := Saves(folder)).latest())):
        raise FileNotFoundError(
            f"{folder} holds no checkpoint. Give the folder that was passed as checkpoint=."
        )
    try:
        return read_save(saves, number, f"The checkpoint in {folder}")
    except ValueError:
        if saves.latest() == number:
            raise
        return _latest(folder)  # A call that is still running has replaced that save.


def _results(job: StoredJob, params: PyTree, state: PyTree) -> Iterator[tuple[int, Result]]:
    """Each run's place in the grid, and its result."""
    facts, layout = job.entry["facts"], _layout(job.entry, params, state)
    outcome = Outcome(
        ending=schema.read_ending(job),
        naming=Naming(layout, None, tuple(facts["history"]), facts["record_every"]),
        chosen_rates=None,
        errors={int(run): error for run, error in job.entry["errors"].items()},
        uphill=(),
        takes_step=job.entry["takes_step"],
        recent_loss=None,
        saved=None,
    )
    for run, settings in enumerate(schema.read_grid_values(job)):
        # Format 1 has no positions, and keeps its jobs' order.
        position = job.arrays["grid-position"][run] if "grid-position" in job.arrays else 0
        yield position, outcome.result(run, settings)


def _layout(entry: dict[str, Any], params: PyTree, state: PyTree) -> Layout:
    facts = entry["facts"]
    layout, trained = split(params, facts["carried"])
    layout = dataclasses.replace(layout, state=state_layout(state))
    for name, given in (("params", trained), ("state", first_state(layout))):
        shapes, saved = [x.shape for x in given], [tuple(shape) for _, *shape in facts[name]]
        # A state that began as a plain number may have grown into an array.
        pairs = zip(shapes, saved, strict=False)
        fits = all(shape == other or (name, shape) == ("state", ()) for shape, other in pairs)
        if len(shapes) != len(saved) or not fits:
            raise ValueError(
                f"{name} must be shaped like the saved run's, which has the arrays {saved!s:.200}, "
                f"but it has {shapes!s:.200}."
            )
    refuse_moved("The saved run", entry["names"], layout.names + layout.state_names)
    dtypes = tuple(np.dtype(jnp.dtype(dtype)) for dtype, *_ in facts["params"])
    return dataclasses.replace(layout, dtypes=dtypes)
