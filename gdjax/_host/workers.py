"""The threads of one call. XLA runs a small loop on one core, and releases the GIL meanwhile."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, Self

import jax

from gdjax._problem.problem import Problem
from gdjax._tracing import jax_settings


class Workers:
    def __init__(self, problems: Sequence[Problem]) -> None:
        self.count = problems[0].arguments.devices.threads
        self._readers = [reader for problem in problems for reader in problem.readers]
        self._calls_python = any(problem.task.calls_python for problem in problems)
        self._pool = ThreadPoolExecutor(self.count)
        self._thread = threading.local()
        self._cancelled = threading.Event()
        self._x64 = jax.config.jax_enable_x64  # may be set for this thread alone

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._pool.shutdown(cancel_futures=True)
        for reader in self._readers:
            reader.rest()

    def map[Item, Value](
        self, function: Callable[[Item], Value], items: Sequence[Item]
    ) -> list[Value]:
        """On Ctrl-C or an error, drops what has not started and waits for the rest."""
        if getattr(self._thread, "is_worker", False):  # It would wait for itself.
            return list(map(function, items))
        # Ctrl-C would get lost if it met this thread inside a callback, such as a stream's.
        if len(items) == 1 and not (self._readers or self._calls_python):
            return [function(items[0])]

        def call(item: Item) -> Value:
            self._thread.is_worker = True
            self.check_cancelled()
            with jax.enable_x64(self._x64), jax_settings.suspended():
                return function(item)

        futures: list[Future[Value]] = []
        try:
            futures.extend(self._pool.submit(call, item) for item in items)
            return [future.result() for future in futures]
        except BaseException:
            self._cancelled.set()
            wait(futures)
            self._cancelled.clear()
            raise

    def check_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError
