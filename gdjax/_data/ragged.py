"""Pads data sets of different lengths to a few sizes, so that a few programs serve them all."""

import collections
from collections.abc import Hashable, Sequence

import numpy as np

from gdjax._data import sparse
from gdjax._data.source import Source

# Data sets share a size as long as padding leaves them with at most so many times their rows.
_MOST_GROWTH = 3


def padded(sources: Sequence[Source]) -> list[Source]:
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for number, source in enumerate(sources):
        alike[source.row_key].append(number)
    result = list(sources)
    for numbers in alike.values():
        numbers.sort(key=lambda number: -sources[number].rows)
        while numbers:
            rows = np.array([sources[number].rows for number in numbers])
            count = np.sum(rows[0] * np.arange(1, len(rows) + 1) <= _MOST_GROWTH * rows.cumsum())
            group, numbers = numbers[:count], numbers[count:]
            for number in group if rows[count - 1] < rows[0] else ():
                result[number] = _pad(sources[number], int(rows[0]))
    return result


def _pad(source: Source, rows: int) -> Source:
    """With its own rows: a loss may not be finite on zeros, and NaN would pass through a mask."""
    position = np.arange(rows)
    order = position % source.rows
    matrices = {leaf: matrix[order] for leaf, matrix in source.matrices.items()}
    arrays = [
        sparse.spans(matrices[leaf]) if leaf in matrices else np.asarray(array[:])[order]
        for leaf, array in enumerate(source.arrays)
    ]
    return source._replace(arrays=[*arrays, position < source.rows], matrices=matrices)
