"""The order of the rows in each epoch: drawn on the host, ahead of the compiled loop."""

import threading
from concurrent.futures import Executor, Future

import numpy as np

from gdjax._devices import aligned_empty

# Short epochs are drawn a page at a time, as making a generator costs more than shuffling them.
# Changing this changes every seed's orders.
_PAGE_ROWS = 2**14
_CACHE_ROWS = 2**18
_LONG_EPOCH_ROWS = 2**24


def page_epochs(rows: int) -> int:
    return max(1, _PAGE_ROWS // rows)


def draw(seed: int, first_epoch: int, out: np.ndarray) -> None:
    """Fill `out`, one epoch in each row. `first_epoch` starts a page."""
    epochs, rows = out.shape
    per_page = page_epochs(rows)
    for done in range(0, epochs, per_page):
        page = out[done : done + per_page]
        generator = np.random.default_rng([seed, (first_epoch + done) // per_page])
        # NumPy swaps 8-byte items faster, as long as they fit in the cache.
        work = page if rows > _CACHE_ROWS else np.empty(page.shape, np.int64)
        for first in range(0, rows, _CACHE_ROWS):
            work[:, first : first + _CACHE_ROWS] = np.arange(first, min(rows, first + _CACHE_ROWS))
        page[...] = generator.permuted(work, axis=1, out=work)


class Orders:
    """Hands out windows of consecutive epochs, laid end to end, with one row for each seed."""

    def __init__(self, rows: int, window: int, padding: int, epochs: int, pool: Executor) -> None:
        self._rows, self._window, self._padding, self._epochs = rows, window, padding, epochs
        self._pool, self._lock = pool, threading.Lock()
        self._drawn: dict[tuple[int, tuple[int, ...]], Future[np.ndarray]] = {}

    def get(self, seeds: tuple[int, ...], first_epoch: int) -> np.ndarray:
        if len(seeds) > 1 and self._rows <= _PAGE_ROWS:
            # Many tiles keep all cores busy, and each uses its window up at once.
            return self._draw(seeds, first_epoch)
        ahead = 0 if len(seeds) > 1 else 1 if self._rows > _LONG_EPOCH_ROWS else 2
        last = min(self._epochs, first_epoch + ahead * self._window + 1)
        with self._lock:
            self._drawn = {key: x for key, x in self._drawn.items() if key[0] >= first_epoch}
            if is_first := (first_epoch, seeds) not in self._drawn:
                self._drawn[first_epoch, seeds] = Future()
            for epoch in range(first_epoch + self._window, last, self._window):
                if (epoch, seeds) not in self._drawn:
                    self._drawn[epoch, seeds] = self._pool.submit(self._draw, seeds, epoch)
            future = self._drawn[first_epoch, seeds]
        if is_first:  # This thread would only wait, so it draws while the pool draws ahead.
            try:
                future.set_result(self._draw(seeds, first_epoch))
            except BaseException as error:
                future.set_exception(error)
        return future.result()

    def _draw(self, seeds: tuple[int, ...], first_epoch: int) -> np.ndarray:
        used = min(self._window, self._epochs - first_epoch) * self._rows
        orders = aligned_empty((len(seeds), self._window * self._rows + self._padding), np.int32)
        # A block may reach past the last batch; those rows are gathered but not used.
        orders[:, used : used + self._padding] = 0
        first_with: dict[int, int] = {}
        for lane, seed in enumerate(seeds):
            if first_with.setdefault(seed, lane) == lane:
                draw(seed, first_epoch, orders[lane, :used].reshape(-1, self._rows))
            else:
                orders[lane, :used] = orders[first_with[seed], :used]
        return orders
