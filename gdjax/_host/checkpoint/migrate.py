"""Brings a save of an older format up to the present one, in memory. Nothing else knows them."""

import json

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
    return _from_format_1(job) if stored_format == 1 else job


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
