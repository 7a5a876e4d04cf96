"""The order of the rows in each epoch: drawn on the host, ahead of the compiled loop."""

import threading
from concurrent.futures import Executor, Future

import numpy as np

from gdjax._problem.memory import aligned_empty

# Short epochs are drawn a page at a time, as making a generator costs more than shuffling them.
# Changing this changes every seed's orders.
_PAGE_ROWS = 2**14


def page_epochs(rows: int) -> int:
    return max(1, _PAGE_ROWS // rows)


def draw(seed: int, first_epoch: int, out: np.ndarray) -> None:
    """Fill `out`, one epoch in each row. `first_epoch` starts a page."""
    epochs, rows = out.shape
    per_page = page_epochs(rows)
    for done in range(0, epochs, per_page):
        page = out[done : done + per_page]
        generator = np.random.default_rng([seed, (first_epoch + done) // per_page])
        # NumPy shuffles 8-byte items fastest.
        ordered = np.tile(np.arange(rows, dtype=np.int64), (len(page), 1))
        page[...] = generator.permuted(ordered, axis=1, out=ordered)


class Orders:
    """Hands out windows of consecutive epochs, and draws the next while one is in use."""

    def __init__(self, rows: int, window: int, padding: int, epochs: int, pool: Executor) -> None:
        self._rows, self._window, self._epochs, self._pool = rows, window, epochs, pool
        self._length = window * rows + padding
        self._shared: dict[tuple[int, int], Future[np.ndarray]] = {}
        self._lock = threading.Lock()

    def shared(self, seed: int, first_epoch: int) -> np.ndarray:
        """The window for runs that all have one seed."""
        wanted = [(seed, first_epoch + ahead * self._window) for ahead in range(3)]
        with self._lock:
            for key in wanted:
                if key not in self._shared and key[1] < self._epochs:
                    self._shared[key] = self._pool.submit(self.stacked, np.array([seed]), key[1])
            for key in [key for key in self._shared if key[1] < first_epoch - self._window]:
                del self._shared[key]
            future = self._shared[wanted[0]]
        return future.result()[0]

    def stacked(self, seeds: np.ndarray, first_epoch: int) -> np.ndarray:
        """One window for each seed."""
        epochs = min(self._window, self._epochs - first_epoch)
        used = epochs * self._rows
        orders = aligned_empty((len(seeds), self._length), np.int32)
        # A block may reach past the last batch; those rows are gathered but not used.
        orders[:, used : used + self._length - self._window * self._rows] = 0
        drawn: dict[int, np.ndarray] = {}
        for seed, order in zip(seeds.tolist(), orders, strict=True):
            if seed in drawn:
                order[:used] = drawn[seed]
            else:
                drawn[seed] = order[:used]
                draw(seed, first_epoch, drawn[seed].reshape(epochs, self._rows))
        return orders
