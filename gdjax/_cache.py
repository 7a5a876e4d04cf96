"""A bounded cache whose values are built from more than their keys."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable


class Cache[Value]:
    """Unlike `functools.lru_cache`, keeps only its keys and values, and so no user's data."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = build()
        with self._lock:
            value = self._values.setdefault(key, value)
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return value
