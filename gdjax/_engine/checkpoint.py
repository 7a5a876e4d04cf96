"""Saves jobs to a folder with Orbax, and restores them. docs/long-jobs.md gives the format."""

import json
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gdjax._engine import digests
from gdjax._engine.job import Job, Saved
from gdjax._engine.resume import Earlier, carry_on, describe, mismatch, refuse_differences
from gdjax._problem.placement import Placement
from gdjax._result import SaveError

FORMAT = 1
SAVE_SECONDS = 3.0
_WORK_PER_SAVE = 30  # times as long as the last save took
_SAVE_NAME = re.compile(r"save-(\d+)")


class Checkpoint:
    def __init__(self, folder: Path, placement: Placement, *, prunes: bool) -> None:
        try:
            import orbax.checkpoint as orbax
        except ImportError as error:
            raise ImportError(
                "checkpoint needs Orbax: install gdjax's `checkpoint` extra."
            ) from error

        # Every host holds all the state, so one writes it, and waits for no other.
        me = jax.process_index()
        alone = orbax.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
        self._checkpointer = orbax.Checkpointer(handler, multiprocessing_options=alone)
        self._writes = not placement.spans_hosts or me == placement.devices[0].process_index
        self._folder, self._placement, self._prunes = folder, placement, prunes
        self._name = f"The checkpoint in {folder}"
        self._identities: list[dict[str, Any]] = []
        self._saved_at: list[Any] = []
        self._due = time.monotonic() + SAVE_SECONDS
        folder.mkdir(parents=True, exist_ok=True)

    def restore(self, jobs: Sequence[Job]) -> None:
        """Carry on from the latest save. Without one, make one, to find a bad folder at once."""
        identities = [digests.of(job, prunes=self._prunes) for job in jobs]
        latest = max(self._saves(), default=0)
        if self._placement.agree(latest) != latest:
            raise ValueError(f"{self._folder} must be one folder that all hosts share.")
        if latest:
            header, arrays = self._read(self._saves()[latest])
            if len(header["jobs"]) != len(jobs):
                raise mismatch(self._name, "its grid differs")
            for number, (job, entry) in enumerate(zip(jobs, header["jobs"], strict=True)):
                refuse_differences(self._name, entry["description"], describe(job.problem))
                if difference := digests.difference(entry["identity"], identities[number]):
                    raise mismatch(self._name, difference)
                carry_on(job, self._earlier(job, number, entry, arrays), self._name)
            self._saved_at = _position(jobs)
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
            entries.append(entry | {"description": describe(job.problem)})
            loss = job.assess(saved.state.params, job.everyone).loss
            named = _named(number, _arrays(saved, loss))
            arrays |= {name: array for name, array in named.items() if array.size}
        if self._writes:
            header = json.dumps({"format": FORMAT, "jobs": entries}).encode()
            self._write(arrays | {"header": np.frombuffer(header, np.uint8)})
        self._saved_at, now = _position(jobs), time.monotonic()
        self._due = now + max(SAVE_SECONDS, _WORK_PER_SAVE * (now - began))

    def _saves(self) -> dict[int, Path]:
        matches = ((_SAVE_NAME.fullmatch(path.name), path) for path in self._folder.iterdir())
        return {int(match[1]): path for match, path in matches if match}

    def _write(self, arrays: dict[str, np.ndarray]) -> None:
        older = self._saves()
        arrays["checksum"] = _checksum(arrays)
        try:
            # Orbax writes under a temporary name, and renames the folder once it is whole.
            self._checkpointer.save(self._folder / f"save-{max(older, default=0) + 1}", arrays)
        except (OSError, ValueError) as error:
            raise SaveError(
                f"Could not save to {self._folder}: is the disk full or read-only? Any earlier "
                f"save is whole, and the same call carries on from it. ({error!s:.200})"
            ) from error
        finally:
            for unfinished in self._folder.glob("save-*.orbax-checkpoint-tmp*"):
                shutil.rmtree(unfinished, ignore_errors=True)
        for path in older.values():
            shutil.rmtree(path)

    def _read(self, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        try:
            arrays = dict(self._checkpointer.restore(path))
            if not np.array_equal(arrays.pop("checksum"), _checksum(arrays)):
                raise ValueError("its checksum does not match")
            header = json.loads(arrays["header"].tobytes())
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise ValueError(
                f"{self._name} is damaged ({error!s:.200}). Nothing was changed. Restore "
                f"{path.name} from a backup, or give another folder to start again."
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
        if any(array.size and name not in arrays for name, array in wanted.items()):
            raise mismatch(self._name, "its optimizer or its grid differs")
        tree = jax.tree.unflatten(
            jax.tree.structure(template), map(arrays.get, wanted, wanted.values())
        )
        state = fresh.state._replace(step=entry["step"], runs=tree["run"], shown=tree["shown"])
        saved = Saved(state, entry["width"], tree["history"], tree["trajectory"])
        return Earlier(
            saved, entry["description"], tree["loss"], job.problem.model.plan.steps_per_epoch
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
    return np.frombuffer(bytes.fromhex(digests.digest(arrays[k] for k in sorted(arrays))), np.uint8)
