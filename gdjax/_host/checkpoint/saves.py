"""The saves in a folder. One whole save is always on disk, and no other file is touched."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

_SAVE_NAME = re.compile(r"save-(\d+)")
_WORKSPACE = ".gdjax-in-use"  # holds the lock, and saves that are half written or half deleted
# Orbax reads other characters in a path as wildcards, or as parts of a URL.
_PLAIN_PATH = re.compile(rf"[\w{re.escape(os.sep)}:. ,=+~-]*")
_DATABASE, _UNMERGED = "manifest.ocdbt", "ocdbt.process_0"


class Saves:
    def __init__(self, folder: Path) -> None:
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
        self._folder, self._workspace = folder, folder / _WORKSPACE
        missing = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for path in missing:
            _sync(path.parent)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock however the process ends."""
        import filelock

        if not os.access(self._folder, os.W_OK):  # Finished work can still be read.
            yield
            return
        try:
            lock = filelock.FileLock(self._workspace / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(
                f"The checkpoint folder {self._folder} is in use by another call or process. Wait "
                "for that one to end, or give each its own folder."
            ) from None
        with lock:
            try:
                yield
            finally:
                shutil.rmtree(self._workspace, ignore_errors=True)

    def latest(self) -> int:
        """The number of the newest save, or 0 if there is none."""
        return max((n for n in self._numbers() if _may_be_save(self.path(n))), default=0)

    def path(self, number: int) -> Path:
        return self._folder / f"save-{number}"

    def read(self, number: int) -> dict[str, np.ndarray]:
        save = self.path(number)
        if (save / _DATABASE).exists():
            with _plainly_named(save) as path:
                return dict(self._checkpointer.restore(path))
        # Given a path with brackets, Orbax left the database one level down.
        with tempfile.TemporaryDirectory() as view:
            for entry in (save / "_METADATA", *(save / _UNMERGED).iterdir()):
                (Path(view) / entry.name).symlink_to(entry)
            return dict(self._checkpointer.restore(view))

    def write(self, arrays: dict[str, np.ndarray]) -> None:
        latest, staging = self.latest(), self._workspace / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        with _plainly_named(staging) as path:
            self._checkpointer.save(path / "new", arrays)
        for path in (*(staging / "new").rglob("*"), staging / "new"):
            _sync(path)
        (staging / "new").rename(self.path(max(self._numbers(), default=0) + 1))
        _sync(self._folder)
        # A process killed just here leaves the save before the latest behind.
        for older in map(self.path, (latest - 1, latest)):
            if _is_save(older):
                older.rename(staging / older.name)
        shutil.rmtree(staging)

    def _numbers(self) -> list[int]:
        matches = (_SAVE_NAME.fullmatch(path.name) for path in self._folder.iterdir())
        return [int(match[1]) for match in matches if match]


def _array_names(path: Path) -> set[str] | None:
    """Those of an Orbax checkpoint, or None if they cannot be read."""
    try:
        return set(json.loads((path / "_METADATA").read_bytes())["tree_metadata"])
    except OSError, ValueError, LookupError, TypeError:
        return None


def _is_save(path: Path) -> bool:
    return {"('checksum',)", "('header',)"} <= (_array_names(path) or set())


def _may_be_save(path: Path) -> bool:
    """A damaged save must be reported, and not passed over."""
    has_database = (path / _DATABASE).exists() or (path / _UNMERGED).exists()
    return _is_save(path) or (has_database and _array_names(path) is None)


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as elsewhere:
        (link := Path(elsewhere) / "link").symlink_to(folder, target_is_directory=True)
        yield link


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
