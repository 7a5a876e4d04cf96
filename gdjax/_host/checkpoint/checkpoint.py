"""What a checkpoint holds, and when it is saved. docs/long-jobs.md gives the format."""

import contextlib
import functools
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gdjax._devices import Placement
from gdjax._host.checkpoint import identity
from gdjax._host.checkpoint.saves import Saves
from gdjax._host.job import Job, Saved
from gdjax._host.resume import Earlier, carry_on, describe, mismatch, refuse_differences
from gdjax._result.result import SaveError
from gdjax._tracing.fingerprint import digest

FORMAT = 1
SAVE_SECONDS = 3.0
_WORK_PER_SAVE = 30  # times as long as the last save took


class Checkpoint:
    def __init__(self, folder: Path, placement: Placement, *, prunes: bool) -> None:
        first_host = placement.devices[0].process_index
        self._writes = not placement.spans_hosts or jax.process_index() == first_host
        self._saves = Saves(folder)
        self._folder, self._placement, self._prunes = folder, placement, prunes
        self._name = f"The checkpoint in {folder}"
        self._identities: list[dict[str, Any]] = []
        self._saved_at: list[Any] = []
        self._due = time.monotonic() + SAVE_SECONDS

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return self._saves.locked() if self._writes else contextlib.nullcontext()

    def rates(self, job: int, runs: int) -> np.ndarray | None:
        """The learning rates of a saved job, which spare "auto" its search. None without a save."""
        if not self._found:
            return None
        rates = self._found[1].get(f"job{job}-run-settings-optimizer-learning_rate")
        if rates is None or len(rates) != runs:
            raise mismatch(self._name, "its learning rate or grid differs")
        return rates

    def restore(self, jobs: Sequence[Job]) -> None:
        """Carry on from the latest save. Without one, make one, to find a bad folder at once."""
        identities = [identity.of(job, prunes=self._prunes) for job in jobs]
        if self._found:
            header, arrays = self._found
            if len(header["jobs"]) != len(jobs):
                raise mismatch(self._name, "its grid differs")
            for number, (job, entry) in enumerate(zip(jobs, header["jobs"], strict=True)):
                refuse_differences(self._name, entry["description"], describe(job.problem))
                if difference := identity.difference(entry["identity"], identities[number]):
                    raise mismatch(self._name, difference)
                carry_on(job, self._earlier(job, number, entry, arrays), self._name)
            self._saved_at = _position(jobs)
        del self._found
        # Only now may anything be written.
        self._identities = identities
        self.save(jobs)

    def save_if_due(self, jobs: Sequence[Job]) -> None:
        if self._placement.agree(time.monotonic() >= self._due):
            self.save(jobs)

    def save(self, jobs: Sequence[Job]) -> None:
        if not self._identities or _position(jobs) == self._saved_at:
            return
        began = time.monotonic()
        entries = []
        arrays: dict[str, np.ndarray] = {}
        for number, (job, known_by) in enumerate(zip(jobs, self._identities, strict=True)):
            saved = job.save()
            entry = {"step": saved.state.step, "width": saved.width, "identity": known_by}
            entries.append(entry | {"description": describe(job.problem), "errors": saved.errors})
            loss = job.assess(saved.state.params, job.everyone).loss
            named = _named(number, _arrays(saved, loss))
            arrays |= {name: array for name, array in named.items() if array.size}
        if self._writes:
            header = json.dumps({"format": FORMAT, "jobs": entries}).encode()
            self._write(arrays | {"header": np.frombuffer(header, np.uint8)})
        self._saved_at, now = _position(jobs), time.monotonic()
        self._due = now + max(SAVE_SECONDS, _WORK_PER_SAVE * (now - began))

    def _write(self, arrays: dict[str, np.ndarray]) -> None:
        try:
            self._saves.write(arrays | {"checksum": _checksum(arrays)})
        except (OSError, ValueError) as error:
            raise SaveError(
                f"Could not save to {self._folder}: is the disk full or read-only? Any earlier "
                f"save is whole, and the same call carries on from it. ({error!s:.200})"
            ) from error

    @functools.cached_property
    def _found(self) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        """The header and the arrays of the latest save."""
        latest = self._saves.latest()
        if self._placement.agree(latest) != latest:
            raise ValueError(f"{self._folder} must be one folder that all hosts share.")
        if not latest:
            return None
        try:
            arrays = self._saves.read(latest)
            if not np.array_equal(arrays.pop("checksum"), _checksum(arrays)):
                raise ValueError("its checksum does not match")
            header = json.loads(arrays["header"].tobytes())
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise ValueError(
                f"{self._name} is damaged ({error!s:.200}). Nothing was changed. Restore "
                f"{self._saves.path(latest).name} from a backup, or give another folder to "
                "start again."
            ) from error
        if header["format"] > FORMAT:
            raise ValueError(
                f"{self._name} has format {header['format']}, and this gdjax reads up to {FORMAT}. "
                "Upgrade gdjax."
            )
        return header, arrays

    def _earlier(
        self, job: Job, number: int, entry: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> Earlier:
        fresh = job.save()
        template = _arrays(fresh, fresh.history.loss[0])
        wanted = _named(number, template)
        needed = {name for name, array in wanted.items() if array.size} - {
            f"job{number}-run-skipped"
        }
        if not needed <= arrays.keys():
            raise mismatch(self._name, "its optimizer or its grid differs")
        # A save may hold 16-bit parameters, which train in 32.
        leaves = (arrays.get(name, like).astype(like.dtype) for name, like in wanted.items())
        tree = jax.tree.unflatten(jax.tree.structure(template), leaves)
        state = fresh.state._replace(step=entry["step"], runs=tree["run"], shown=tree["shown"])
        errors = {int(run): error for run, error in entry.get("errors", {}).items()}
        saved = Saved(state, entry["width"], tree["history"], tree["trajectory"], errors)
        return Earlier(
            saved, entry["description"], tree["loss"], job.problem.task.plan.steps_per_epoch
        )


def _position(jobs: Sequence[Job]) -> list[Any]:
    return [(int(job.steps_done.max()), len(job.alive)) for job in jobs]


def _arrays(saved: Saved, loss: np.ndarray) -> dict[str, Any]:
    runs, shown = saved.state[1:]
    return {
        "run": runs,
        "shown": shown,
        "loss": loss,
        "history": saved.history,
        "trajectory": saved.trajectory,
    }


def _named(job: int, tree: Any) -> dict[str, np.ndarray]:
    return {
        f"job{job}-{jax.tree_util.keystr(path, simple=True, separator='-')}": array
        for path, array in jax.tree.leaves_with_path(tree)
    }


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digest(arrays[k] for k in sorted(arrays))), np.uint8)
