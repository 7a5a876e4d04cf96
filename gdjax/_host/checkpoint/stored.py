"""Packs jobs into the arrays of one save, and unpacks them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdjax._host.checkpoint import schema
from gdjax._host.checkpoint.migrate import migrated
from gdjax._host.checkpoint.saves import Saves
from gdjax._host.checkpoint.schema import StoredJob
from gdjax._tracing.fingerprint import digest


class Stored(NamedTuple):
    jobs: list[StoredJob]
    is_sweep: bool


def packed(stored: Stored) -> dict[str, np.ndarray]:
    arrays = {
        f"job{number}-{name}": array
        for number, job in enumerate(stored.jobs)
        for name, array in job.arrays.items()
        if array.size
    }
    entries = [job.entry for job in stored.jobs]
    header = {"format": schema.FORMAT, "sweep": stored.is_sweep, "jobs": entries}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return arrays | {"checksum": _checksum(arrays)}


def read_save(saves: Saves, number: int, name: str) -> Stored:
    """In the present format. Errors call the checkpoint `name`."""
    try:
        arrays = saves.read(number)
        if not np.array_equal(arrays.pop("checksum"), _checksum(arrays)):
            raise ValueError("its checksum does not match")
        header = json.loads(arrays["header"].tobytes())
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise ValueError(
            f"{name} is damaged ({error!s:.200}). Nothing was changed. Restore "
            f"{saves.path(number).name} from a backup, or give another folder to start again."
        ) from error
    if header["format"] > schema.FORMAT:
        raise ValueError(
            f"{name} has format {header['format']}, and this gdjax reads up to {schema.FORMAT}. "
            "Upgrade gdjax."
        )
    jobs = [
        migrated(StoredJob(entry, with_prefix(arrays, f"job{position}-")), header["format"])
        for position, entry in enumerate(header["jobs"])
    ]
    return Stored(jobs, header.get("sweep", _runs_in(jobs) > 1))


def with_prefix(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _runs_in(jobs: Sequence[StoredJob]) -> int:
    return sum(len(job.arrays["steps"]) for job in jobs)


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digest(arrays[k] for k in sorted(arrays))), np.uint8)
