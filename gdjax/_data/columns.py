"""Reads one array of data as users hold it, and names the entry that cannot be used."""

import dataclasses
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype

from gdjax._devices import aligned


@dataclasses.dataclass(frozen=True)
class Label:
    """What a message calls an array and its columns."""

    name: str
    columns: tuple[Any, ...] | None = None

    def column(self, index: tuple[Any, ...]) -> str:
        if not index:
            return self.name
        position = int(index[0]) if len(index) == 1 else tuple(map(int, index))
        shown = self.columns[index[0]] if self.columns else position
        return f"{self.name}, column {shown!r}"


def column_names(source: Any) -> tuple[Any, ...] | None:
    for attribute in ("column_names", "columns"):  # A pyarrow Table's `columns` are its arrays.
        if hasattr(type(source), attribute):
            return tuple(getattr(source, attribute))
    return None


def is_sparse(node: Any) -> bool:
    """SciPy's or JAX's."""
    return hasattr(type(node), "tocsr") or hasattr(type(node), "nse")


def is_on_disk(array: Any) -> bool:
    """Whether it reads rows on demand, as a memory map or an h5py data set does."""
    if isinstance(array, np.ndarray):
        return isinstance(array, np.memmap) and array.filename is not None
    indexable = hasattr(array, "shape") and hasattr(array, "__getitem__")
    is_table = hasattr(array, "to_numpy") or is_sparse(array)
    in_memory = isinstance(array, jax.Array | np.generic) or is_table
    dtype = getattr(array, "dtype", None)
    return indexable and not in_memory and isinstance(dtype, np.dtype) and dtype.kind in "biufc"


def to_array(source: Any, name: str) -> Any:
    """A numeric array, not copied where it already is one. Missing values become NaN."""
    if (type(source) is np.ndarray and source.dtype.kind in "biufc") or isinstance(
        source, jax.Array
    ):
        return source
    _refuse_wrong_kind(source, name)
    if is_on_disk(source):
        return source
    if isinstance(source, np.ma.MaskedArray) and np.ma.is_masked(source):
        return source.astype(np.result_type(source.dtype, np.float32)).filled(np.nan)
    if columns := _unlike_columns(source):
        # As a whole they would be read as Python objects, one at a time.
        pairs = zip(column_names(source) or (), columns, strict=True)
        return np.array([to_array(x, f"{name}, column {title!r}") for title, x in pairs]).T
    is_nullable = hasattr(type(source), "hasnans") and not isinstance(source.dtype, np.dtype)
    if is_nullable and source.dtype.kind in "biuf" and source.hasnans:
        return source.to_numpy(float, na_value=np.nan)
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths: pad them to one.") from error
    if array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.floating):
        return array
    return _from_objects(source, array, Label(name, column_names(source)))


def _refuse_wrong_kind(source: Any, name: str) -> None:
    if any(hasattr(source, attribute) for attribute in ("shape", "__array__", "to_numpy")):
        return
    if isinstance(source, str | bytes | os.PathLike):
        advice = "To train on a file, read it first, as with pandas.read_csv or numpy.load."
    elif isinstance(source, Mapping):
        advice = "Pass dict(...) of it, or a tuple of its arrays."
    elif isinstance(source, Set):
        advice = "A set has no order: pass an array."
    elif isinstance(source, Sequence | numbers.Number):
        return
    elif isinstance(source, Iterable):
        advice = (
            "An iterable of batches can be only the whole of the argument data or "
            "validation_data, and not a part of it or of a grid. Join several with zip."
        )
    elif callable(source):
        advice = "Call it, and pass the arrays or the iterable of batches that it gives."
    else:
        advice = (
            "A loader needs __iter__, or pass (loader[i] for i in range(len(loader))). A data set "
            "of single rows needs a loader that batches them."
        )
    raise TypeError(
        f"{name} must be an array or a table, but got a {type(source).__name__} "
        f"({source!r:.60}). {advice}"
    )


def _unlike_columns(source: Any) -> list[Any]:
    """The columns of a table, unless they are all of one NumPy type."""
    if hasattr(type(source), "column_names"):
        return source.columns
    if not (hasattr(source, "iloc") and source.ndim == 2):
        return []
    dtypes = set(source.dtypes)
    is_plain = len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype)
    return [] if is_plain else [column for _, column in source.items()]


def _from_objects(source: Any, array: np.ndarray, label: Label) -> np.ndarray:
    if isinstance(source, list):  # NumPy turns every entry into text if one is.
        array = np.array(source, dtype=object)
    if array.dtype == object:
        # pandas is not imported, so its missing value is known by name.
        missing = [type(value).__name__ == "NAType" for value in array.flat]
        array = np.where(np.reshape(missing, array.shape), np.array(None), array)
    for index, value in np.ndenumerate(array):
        usable = isinstance(value, numbers.Number | np.bool_ | None)
        if array.dtype != object or not usable:
            kind = "text" if isinstance(value, str | bytes) else f"a {type(value).__name__}"
            row = f" in row {index[0]}" if index else ""
            raise TypeError(
                f"{label.column(index[1:])} holds {kind} ({str(value)!r:.40}{row}), but data must "
                "be numbers. Drop it or encode it: pandas.get_dummies for categories, the time "
                "since a start for dates."
            )
    integral = all(isinstance(value, numbers.Integral) for value in array.flat)
    return array.astype(int if integral else float)


def device_dtype(array: Any) -> np.dtype:
    dtype = array.dtype
    return dtype if isinstance(array, jax.Array) else canonicalize_dtype(native(dtype))


def native(dtype: np.dtype) -> np.dtype:
    """In this machine's byte order, which is the only one that JAX reads."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def cast(stack: np.ndarray, label: Callable[[int], Label], dtype: Any = None) -> np.ndarray:
    """Convert (data sets, rows, ...) to the type that JAX computes in, unless values overflow."""
    dtype = dtype or device_dtype(stack)
    if dtype.kind in "iu" and dtype.itemsize < stack.dtype.itemsize and stack.size:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if stack.min() < low or stack.max() > high:
            lost = (stack < low) | (stack > high)
            raise _cast_error(stack, lost.any(axis=1), label, f"does not fit in {dtype}")
    try:
        return aligned(stack, dtype)
    except FloatingPointError:
        lost = np.isfinite(stack) & (np.abs(stack) > np.finfo(dtype).max)
        raise _cast_error(stack, lost.any(axis=1), label, f"does not fit in {dtype}") from None


def refuse_too_fine(stack: np.ndarray, label: Callable[[int], Label]) -> None:
    """For (data sets, rows, ...) that will be used as floats."""
    is_wide = stack.dtype.itemsize > 4 if stack.dtype.kind == "f" else stack.dtype.kind in "iu"
    if is_wide and not jax.config.jax_enable_x64 and (lost := _too_fine(stack)).any():
        raise _cast_error(
            stack, lost, label, "varies too little for its size to survive in float32"
        )


def _too_fine(array: np.ndarray) -> np.ndarray:
    """Which columns float32 would round by more than a thousandth of their range."""
    tolerance = 1e-3

    def extent(values: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.fmin.reduce(values, axis), np.fmax.reduce(values, axis)
        low, high = low.astype(float), high.astype(float)
        return high - low, np.maximum(np.abs(low), np.abs(high))

    with np.errstate(all="ignore"):
        # A column that varies enough within a few rows varies enough in all, so few are read whole.
        spread, size = extent(array[:, :: max(1, array.shape[1] // 16)], 1)
        lost = ~(spread * tolerance >= size * np.finfo(np.float32).eps)
        suspects = np.moveaxis(array, 1, -1)[lost]
        spread, size = extent(suspects, -1)
        error = np.fmax.reduce(np.abs(suspects - suspects.astype(np.float32)), -1)
        # A constant column may carry float64's own rounding noise.
        varies = spread > 16 * size * np.finfo(np.float64).eps
        lost[lost] = varies & np.isfinite(error) & (error > spread * tolerance)
    return lost


def _cast_error(
    array: np.ndarray, lost: np.ndarray, label: Callable[[int], Label], fault: str
) -> ValueError:
    dataset, *column = np.argwhere(lost)[0].tolist()
    values = np.moveaxis(array[dataset], 0, -1)[tuple(column)]
    return ValueError(
        f"{label(dataset).column(tuple(column))} runs from {np.nanmin(values)} to "
        f"{np.nanmax(values)}, which {fault}, the type JAX computes in. Centre and scale it "
        "(subtract its mean, divide by its standard deviation), or enable 64 bits with "
        "jax.config.update('jax_enable_x64', True)."
    )
