"""`summary`: a table of a pytree's leaves."""

import dataclasses

from gdjax._problem.params import split
from gdjax._result.table import Printable, Table, count
from gdjax._types import PyTree


@dataclasses.dataclass(frozen=True, repr=False)
class Summary(Printable):
    """Prints as a table.

    Attributes:
        leaves: The name, shape, type and size of each array that is trained.
        total: The number of parameters.
    """

    leaves: list[tuple[str, tuple[int, ...], str, int]]
    total: int

    def _table(self) -> Table:
        rows = [(name, str(shape), dtype, f"{size:,}") for name, shape, dtype, size in self.leaves]
        caption = f"{count(self.total, 'parameter')} in {count(len(rows), 'array')}:"
        return Table(caption, ("leaf", "shape", "dtype", "size"), rows)


def summary(params: PyTree) -> Summary:
    """List the arrays of `params` that `minimize` would train.

    >>> import gdjax as gd
    >>> gd.summary(gd.models.init_linear(13))
    14 parameters in 2 arrays:
    leaf         shape  dtype    size
    params['b']  ()     float32  1
    params['w']  (13,)  float32  13
    """
    layout, arrays = split(params)
    leaves = [(n, x.shape, str(x.dtype), x.size) for n, x in zip(layout.names, arrays, strict=True)]
    return Summary(leaves, sum(array.size for array in arrays))
