"""The progress bar."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdjax._host.job import Job

_PATIENCE_SECONDS = 1.0


class Progress:
    def __init__(self, wanted: bool | None) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        self._wanted = bool(watched) if wanted is None else wanted
        self._due = time.monotonic() + (0 if wanted else _PATIENCE_SECONDS)
        self._bar: Any = None
        self._following: Job | None = None

    def update_search(self, job: Job) -> None:
        self.update([job], "Searching")

    def update(self, jobs: Sequence[Job], title: str = "") -> None:
        if not self._wanted or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.1
        done = sum(job.step for job in jobs)
        if self._following is not jobs[0]:
            if self._bar is not None:
                self._bar.close()
            total = None if jobs[0].problem.is_open_ended else sum(x.problem.steps for x in jobs)
            self._bar, self._following = _open_bar(title, done, total, _describe(jobs)), jobs[0]
        self._bar.set_postfix_str(_describe(jobs), refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self, jobs: Sequence[Job]) -> None:
        if self._bar is not None:
            if jobs:
                self._due = 0
                self.update(jobs)
            self._bar.close()


def _open_bar(title: str, done: int, total: int | None, description: str) -> Any:
    from tqdm import tqdm  # Most calls end before they need it.

    class Bar(tqdm):
        monitor_interval = 0  # Its monitor thread would outlive the call.

    extent = "{n_fmt} steps" if total is None else "{l_bar}{bar}| {remaining} left"
    return Bar(
        desc=title,
        leave=not title,
        total=total,
        initial=done,
        postfix=description,
        # tqdm's own layout would push the loss off an 80-column terminal.
        bar_format=f"{extent}, {{rate_noinv_fmt}}{{postfix}}",
        unit=" steps",
        unit_scale=True,
        mininterval=0,
        miniters=0,
        dynamic_ncols=True,
    )


def _describe(jobs: Sequence[Job]) -> str:
    name = "validation loss" if jobs[0].problem.task.validation else "loss"
    latest = np.concatenate([job.latest_scores() for job in jobs])
    if len(latest) == 1:
        return f"{name} {latest[0]:.4g}"
    alive = sum(len(job.alive) for job in jobs)
    return f"{alive}/{len(latest)} alive, best {np.fmin.reduce(latest):.4g}"
