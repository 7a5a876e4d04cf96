"""Brings a save of an older format up to the present one, in memory. Nothing else knows them."""

import json
from typing import Any

import numpy as np

from gdjax._host.checkpoint.schema import StoredJob

_FACTS_OF_FORMAT_1 = {
    "the number of rows": "rows",
    "the number of validation rows": "validation_rows",
    "whether there is a project function": "projects",
    "the shape of params": "params",
    "the optimizer's state": "optimizer_state",
}
# How names began, and how they begin in format 2. The first that fits counts.
_ARRAYS_OF_FORMAT_1 = {
    "run-settings-seed": "grid-seed",
    "run-settings-dataset": "grid-data",
    "run-settings-validation_set": "grid-validation_data",
    "run-settings-optimizer": "grid-optimizer",
    "run-settings-loss": "grid-loss",
    "run-slope": "next",
    "run-epoch_loss-total": "epoch-loss",
    "run-epoch_loss-error": "epoch-loss_error",
    "run-skipped": "epoch-skipped",
    "run-": "",
    "shown": "evaluation_params",
    "": "",
}


def migrated(job: StoredJob, stored_format: int) -> StoredJob:
    for step in (_from_format_1, _from_format_2)[stored_format - 1 :]:
        job = step(job)
    return job


def _from_format_1(job: StoredJob) -> StoredJob:
    arrays = {}
    for name, array in job.arrays.items():
        old = next(start for start in _ARRAYS_OF_FORMAT_1 if name.startswith(start))
        has_time_first = name.startswith(("history", "trajectory"))
        renamed = _ARRAYS_OF_FORMAT_1[old] + name.removeprefix(old)
        arrays[renamed] = array.swapaxes(0, 1) if has_time_first else array
    arrays["steps"] = np.minimum(arrays["last_step"], job.entry["step"])
    arrays.setdefault("epoch-skipped", np.zeros_like(arrays["loss"]))

    facts = {_FACTS_OF_FORMAT_1.get(k, k): x for k, x in job.entry["description"].items()}
    shapes = (text.partition("[") for text in facts["params"])  # such as "float32[3, 2]"
    facts["params"] = [[dtype, *json.loads(bracket + sizes)] for dtype, bracket, sizes in shapes]
    entry = {
        "width": job.entry["width"],
        "errors": job.entry.get("errors", {}),
        "facts": facts,
        "digests": {"auto": True} | job.entry["identity"],
    }
    return StoredJob(entry, arrays)


def _from_format_2(job: StoredJob) -> StoredJob:
    arrays, facts = dict(job.arrays), job.entry["facts"]
    size, rows = facts["batch_size"], facts["rows"]
    per_epoch = -(-rows // size) if size else 1
    if size:
        total, error = arrays["epoch-loss"], arrays["epoch-loss_error"]
        weight = arrays["steps"] % per_epoch * size / rows - arrays.get("epoch-skipped", 0)
        arrays["recent-total"] = np.column_stack([weight, total])
        arrays["recent-error"] = np.column_stack([np.zeros_like(error), error])
    if facts["patience"]:
        arrays["best-entry"] = arrays["gain-entry"] = arrays["best-epoch"]
        arrays["gain-validation_loss"] = arrays["best-validation_loss"]
    _add_result(arrays, per_epoch)

    validation = ["validation_loss"] if facts["validation_rows"] else []
    added: dict[str, Any] = {
        "iterable": False,
        "min_delta": 0,
        "record_every": None,
        "carried": [],
        "state": [],
    }
    entry: dict[str, Any] = job.entry | {
        "facts": facts | added | {"history": ["loss", *validation, *facts["metrics"]]},
        "digests": job.entry["digests"] | {"batch": None},
        "takes_step": False,
        "names": [],
        "settings": _add_settings(arrays),
    }
    return StoredJob(entry, arrays)


def _add_result(arrays: dict[str, Any], per_epoch: int) -> None:
    """Format 2 has no verdict, and scores only what a run goes on from. The rest is NaN."""
    steps, runs = arrays["steps"], np.arange(len(arrays["steps"]))
    epochs, is_partial = -(-steps // per_epoch), steps % per_epoch > 0
    for name in (name for name in arrays if name.startswith("history-")):
        missing = max(0, epochs.max() + 1 - arrays[name].shape[1])
        arrays[name] = np.pad(arrays[name], [(0, 0), (0, missing)])
        arrays[name][runs[is_partial], epochs[is_partial]] = np.nan
    if is_partial.any():
        weight, total = arrays["recent-total"][is_partial].T
        with np.errstate(all="ignore"):
            arrays["history-loss"][runs[is_partial], epochs[is_partial]] = total / weight

    chosen = arrays.get("best-entry", epochs)
    step = np.minimum(chosen * per_epoch, steps)
    earlier_loss = arrays["history-loss"][runs, chosen] if per_epoch == 1 else np.nan
    arrays["result-loss"] = np.where(step == steps, arrays["loss"], earlier_loss)
    if "history-validation_loss" in arrays:
        arrays["result-validation_loss"] = arrays["history-validation_loss"][runs, chosen]
    arrays["result-stop"], arrays["result-step"] = arrays["stop"], step
    arrays["result-epochs"] = arrays["result-entries"] = epochs


def _add_settings(arrays: dict[str, Any]) -> dict[str, Any]:
    """Of the grid, format 2 has the floats and the seeds."""
    named = {
        name.split("-", 2)[-1]: array
        for name, array in arrays.items()
        if name.startswith(("grid-optimizer-", "grid-loss-", "grid-seed"))
    }
    arrays |= {f"setting-{i}": np.arange(len(x)) for i, x in enumerate(named.values())}
    # Through text, which gives the short number that was typed.
    return {name: [type(x.item())(str(x)) for x in array] for name, array in named.items()}
