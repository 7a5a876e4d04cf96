"""`check_grad`: compares `jax.grad` with a hand-derived gradient, or with finite differences."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._analysis.differences import estimate_slope
from gdjax._analysis.landscape import Landscape
from gdjax._problem.arguments import function
from gdjax._result.table import Printable, Table
from gdjax._tracing import jax_settings
from gdjax._types import Function, PyTree

# A larger leaf is checked along about this many random directions, which cover all its entries.
_PROBES_PER_LEAF = 32
_LOOSEST = 0.02  # the relative error allowed to 16-bit gradients
_NOTHING = 1e-13  # relative to the largest entry, in float64


@dataclasses.dataclass(frozen=True, repr=False)
class GradientReport(Printable):
    """Truthy when the gradients agree.

    Attributes:
        max_error: The largest difference, relative to the size of the gradient.
        message: Names the worst entry, and a constant factor or sign between the two.
    """

    agree: bool
    max_error: float
    message: str

    def __bool__(self) -> bool:
        return self.agree

    def _table(self) -> Table:
        return Table(self.message, (), ())


class _Comparison(NamedTuple):
    """Slopes along entries of the parameters, or along directions that start at those entries."""

    entries: np.ndarray
    automatic: np.ndarray
    other: np.ndarray
    noise: np.ndarray  # what rounding alone could explain
    tolerance: float
    focus: int | None = None  # the probe to report, if not the one that differs most

    @property
    def excess(self) -> np.ndarray:
        return _excess(self.automatic, self.other, self.noise, tolerance=self.tolerance)


def _excess(automatic: Any, other: Any, noise: Any, *, tolerance: float) -> np.ndarray:
    """Above 1 where the two differ."""
    allowed = tolerance * np.maximum(np.abs(automatic), np.abs(other)) + noise
    excess = np.abs(automatic - other) / (allowed + np.finfo(float).tiny)
    return np.nan_to_num(excess, nan=np.inf, posinf=np.inf)


@jax_settings.for_call("check_grad")
def check_grad(
    loss: Function, params: PyTree, data: PyTree = None, *, against: Function | None = None
) -> GradientReport:
    """Check the gradient of `loss` at `params`, in float64 whatever JAX's setting.

    >>> import gdjax as gd
    >>> bool(gd.check_grad(lambda x: x**2, 3.0, against=lambda x: 2 * x))
    True

    Args:
        loss: As for `minimize`. It is given all the data at once.
        params: The point to check at.
        data: As for `minimize`.
        against: A hand-derived gradient, called like the loss, that returns a pytree like
            `params`. Without one, `jax.grad` is compared with finite differences.
    """
    if against is not None:
        function("against", against)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        landscape = Landscape(loss, params, data)
        value, gradient = landscape.value(landscape.point), landscape.gradient(landscape.point)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            landscape.refuse_bad_data("gradient" if np.isfinite(value) else "loss")
            entry = int(np.isfinite(gradient).argmin())
            what = f"jax.grad is {gradient[entry]} at {landscape.name(entry)}"
            return GradientReport(
                False, np.inf, f"{what if np.isfinite(value) else f'The loss is {value}'}."
            )
        if against:
            return _report(landscape, _by_hand(landscape, gradient, against), "`against`")
        return _by_differences(landscape)


def _by_hand(landscape: Landscape, gradient: np.ndarray, against: Function) -> _Comparison:
    layout, arguments = landscape.layout, landscape.arguments
    tree = against(*arguments)
    try:
        leaves = [np.asarray(leaf) for leaf in layout.select(tree)]
    except (TypeError, ValueError) as error:
        raise ValueError(f"against must return a pytree like params: {error}") from None
    for name, leaf, like in zip(layout.names, leaves, layout.select(arguments[0]), strict=True):
        if leaf.shape != like.shape or leaf.dtype == object:
            raise ValueError(
                f"against must give shape {like.shape} for {name}, but gave {leaf!r:.60}."
            )
    units = [float(jnp.finfo(x.dtype).eps) for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact)]
    precision = max([landscape.precision, *units])
    by_hand = landscape.flatten([leaf.conj() for leaf in leaves])
    noise = _rounding(landscape, landscape.point, gradient, precision)
    tolerance = _tolerance(precision)
    comparison = _Comparison(np.arange(len(noise)), gradient, by_hand, noise, tolerance)
    excess, largest = comparison.excess, np.abs(gradient).max()
    for entry in np.argsort(-excess)[: np.sum(excess > 1)]:
        size = _size_nearby(landscape, entry)
        if size < _NOTHING * largest:  # The entry is always zero, so it has no scale of its own.
            size = largest
        noise[entry] += min(100 * precision, _LOOSEST) * size
        if _excess(gradient[entry], by_hand[entry], noise[entry], tolerance=tolerance) > 1:
            return comparison._replace(focus=int(entry))
    return comparison


def _rounding(
    landscape: Landscape, point: np.ndarray, gradient: np.ndarray, precision: float
) -> np.ndarray:
    """What rounding the parameters does to each entry of the gradient. At a minimum it is all."""
    nudges = min(8 * precision, _LOOSEST / 4) * point * _signs(4 * len(point)).reshape(4, -1)
    nudged = [landscape.gradient(point + nudge) for nudge in nudges]
    return np.nan_to_num(np.ptp(nudged, axis=0) + np.abs(nudged[0] - gradient))


def _size_nearby(landscape: Landscape, entry: int) -> float:
    """An entry of the gradient may be a sum whose terms cancel. A step aside shows their size."""
    point, value = landscape.point.copy(), landscape.value(landscape.point)
    for step in 10.0 ** -np.arange(20) * max(1, abs(point[entry])):
        point[entry] = landscape.point[entry] + step
        if abs(landscape.value(point) - value) <= abs(value):
            break
    return float(np.nan_to_num(abs(landscape.gradient(point)[entry])))


def _by_differences(landscape: Landscape) -> GradientReport:
    if landscape.precision > np.finfo(np.float32).eps:
        raise ValueError(
            "The loss casts to 16 bits, which is too coarse for finite differences. Check it "
            "without the cast, or give a gradient as `against`."
        )
    comparison, kinked = _differences(landscape, landscape.point)
    if not kinked:
        return _report(landscape, comparison, "finite differences")
    # On a kink, as ReLU has at zero, there is no one gradient to find.
    scale = np.where(landscape.point == 0, 1, np.minimum(np.abs(landscape.point), 1))
    offset = np.random.default_rng(0).uniform(-1e-3, 1e-3, len(scale)) * scale
    comparison, _ = _differences(landscape, landscape.point + offset)
    return _report(landscape, comparison, "finite differences (taken just beside a kink)")


def _differences(landscape: Landscape, point: np.ndarray) -> tuple[_Comparison, bool]:
    """Also says whether the worst difference comes with a kink."""
    gradient, precision = landscape.gradient(point), landscape.precision
    signs, tolerance = _signs(len(point)), _tolerance(precision)
    value, rounding = landscape.value(point), _rounding(landscape, point, gradient, precision)

    def probe(entries: np.ndarray) -> tuple[float, float, float, float]:
        direction = np.zeros_like(point)
        direction[entries] = signs[entries] if len(entries) > 1 else 1
        automatic = gradient @ direction
        found = estimate_slope(
            landscape.value, point, value, direction, automatic, precision, tolerance
        )
        return automatic, found.slope, found.error + rounding @ np.abs(direction), found.bend

    def compare(groups: list[np.ndarray]) -> tuple[_Comparison, np.ndarray]:
        automatic, slope, noise, bend = np.array([probe(entries) for entries in groups]).T
        firsts = np.array([entries[0] for entries in groups])
        return _Comparison(firsts, automatic, slope, noise, tolerance), bend

    groups = [group for leaf in landscape.leaf_ranges for group in _of_like_size(leaf, gradient)]
    comparison, bend = compare(groups)
    worst = comparison.excess.argmax()
    kinked = bend[worst] > 0.1 * abs(comparison.automatic[worst] - comparison.other[worst])
    if comparison.excess[worst] <= 1:
        return comparison, False
    # Close in on one entry, and keep the other probes to tell a constant factor.
    closer, group = comparison, groups[worst]
    while len(group) > 1:
        closer, _ = compare(parts := _cut(group))
        group = parts[closer.excess.argmax()]
    if closer is not comparison and closer.excess.max() > 1:
        pick = closer.excess.argmax()
        for field, finer in zip(comparison[:4], closer[:4], strict=True):
            field[worst] = finer[pick]
        comparison = comparison._replace(focus=int(worst))
    return comparison, bool(kinked)


def _report(landscape: Landscape, comparison: _Comparison, name: str) -> GradientReport:
    entries, automatic, other, noise, tolerance, focus = comparison
    worst = comparison.excess.argmax() if focus is None else focus
    sizes, errors = np.maximum(np.abs(automatic), np.abs(other)), np.abs(automatic - other)
    place = landscape.name(entries[worst])
    if comparison.excess[worst] <= 1:
        error = float(
            (errors / np.maximum(sizes.max() + np.finfo(float).tiny, noise / tolerance)).max()
        )
        return GradientReport(
            True, error, f"jax.grad agrees with {name}, to a relative error of {error:.1e}."
        )
    error = float(np.nan_to_num(errors[worst] / sizes[worst], nan=np.inf))
    message = (
        f"jax.grad and {name} differ, most at {place}: {automatic[worst]:.6g} against "
        f"{other[worst]:.6g}, a relative error of {error:.1e}."
    )
    factor = other[worst] / automatic[worst]
    is_factor = factor and abs(factor - 1) > 1e-3
    if is_factor and comparison._replace(automatic=factor * automatic).excess.max() <= 10:
        if np.isclose(factor, -1):
            message += " They differ only in sign."
        else:
            message += (
                f" They differ by a constant factor: jax.grad times {factor:.4g} gives {name}, "
                f"which times {1 / factor:.4g} gives jax.grad."
            )
    return GradientReport(False, error, message)


def _of_like_size(leaf: range, gradient: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of a leaf's entries. A large slope would hide a mistake in a small one beside it."""
    sizes: np.ndarray = np.abs(gradient)
    for group in _cut(leaf.start + sizes[leaf].argsort(kind="stable")):
        # In two steps, as mypy takes half a minute over nested NumPy calls.
        exponents: np.ndarray = np.log10(sizes[group])
        decades = np.floor(exponents)
        yield from np.split(group, np.flatnonzero(decades[1:] != decades[:-1]) + 1)


def _cut(entries: np.ndarray) -> list[np.ndarray]:
    return np.array_split(entries, min(len(entries), _PROBES_PER_LEAF)) if len(entries) else []


def _signs(size: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    # Of uneven size, so that two wrong entries do not cancel.
    return rng.choice([-1.0, 1.0], size) * rng.uniform(0.5, 1, size)


def _tolerance(precision: float) -> float:
    return min(max(1e-5, 1000 * precision), _LOOSEST)
