"""`check_grad`: compares `jax.grad` with a hand-derived gradient, or with finite differences."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._problem.landscape import Landscape
from gdjax._problem.options import function
from gdjax._problem.traced import refuse_transformations
from gdjax._table import Printable, Table
from gdjax._types import Function, PyTree

_STEPS = 10.0 ** np.arange(-2, -14, -1.5)
# A larger leaf is checked along this many random directions, which cover every entry between them.
_PROBES_PER_LEAF = 32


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
        """Above 1 where the two differ."""
        size = np.maximum(np.abs(self.automatic), np.abs(self.other))
        allowed = self.tolerance * size + self.noise + np.finfo(float).tiny
        return np.nan_to_num(
            np.abs(self.automatic - self.other) / allowed, nan=np.inf, posinf=np.inf
        )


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
    refuse_transformations("check_grad")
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
    # At a minimum the gradient is all rounding. See what a nudge of that size does to it.
    scale = np.maximum(np.abs(landscape.point), 1) * _signs(len(gradient))
    nudged = [landscape.gradient(landscape.point + k * 100 * precision * scale) for k in (1, 2)]
    change = np.nan_to_num(np.abs(nudged[1] - nudged[0]))
    noise = change + change.mean() + 100 * precision * np.abs(gradient).max()
    by_hand = landscape.flatten([leaf.conj() for leaf in leaves])
    return _Comparison(np.arange(len(gradient)), gradient, by_hand, noise, _tolerance(precision))


def _by_differences(landscape: Landscape) -> GradientReport:
    comparison, kinked = _differences(landscape, landscape.point)
    if not kinked:
        return _report(landscape, comparison, "finite differences")
    # On a kink, as ReLU has at zero, there is no one gradient to find.
    offset = np.random.default_rng(0).uniform(-1e-3, 1e-3, len(landscape.point))
    comparison, _ = _differences(landscape, landscape.point + offset)
    return _report(landscape, comparison, "finite differences (taken just beside a kink)")


def _differences(landscape: Landscape, point: np.ndarray) -> tuple[_Comparison, bool]:
    """Also says whether the worst difference comes with a kink."""
    gradient, value, precision = (
        landscape.gradient(point),
        landscape.value(point),
        landscape.precision,
    )
    signs, tolerance = _signs(len(point)), _tolerance(precision)

    def probe(entries: np.ndarray) -> tuple[float, float, float, float]:
        direction = np.zeros_like(point)
        direction[entries] = signs[entries] if len(entries) > 1 else 1
        best, previous = (np.nan, np.inf, 0.0), np.nan
        # The best step is the one that agrees most closely with the one before.
        for step in _STEPS * max(1, np.abs(point[entries]).max()):
            up, down = (landscape.value(point + side * step * direction) for side in (1, -1))
            slope = (up - down) / (2 * step)
            rounding = 4 * precision * max(abs(up), abs(down)) / step
            doubt = abs(slope - previous) + rounding
            if doubt < best[1]:
                best = slope, doubt, abs(up + down - 2 * value) / step
            if best[1] < rounding or best[1] < 0.01 * tolerance * abs(slope):
                break
            previous = slope
        return gradient @ direction, *best

    def compare(groups: list[np.ndarray]) -> tuple[_Comparison, np.ndarray]:
        automatic, slope, doubt, bend = np.array([probe(entries) for entries in groups]).T
        firsts = np.array([entries[0] for entries in groups])
        noise = 4 * doubt + 100 * precision * np.abs(gradient).max()
        return _Comparison(firsts, automatic, slope, noise, tolerance), bend

    groups = [group for entries in landscape.leaf_ranges for group in _cut(np.array(entries))]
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
    if factor and comparison._replace(automatic=factor * automatic).excess.max() <= 10:
        if np.isclose(factor, -1):
            message += " They differ only in sign."
        else:
            message += (
                f" They differ by a constant factor: jax.grad times {factor:.4g} gives {name}, "
                f"which times {1 / factor:.4g} gives jax.grad."
            )
    return GradientReport(False, error, message)


def _cut(entries: np.ndarray) -> list[np.ndarray]:
    return np.array_split(entries, min(len(entries), _PROBES_PER_LEAF)) if len(entries) else []


def _signs(size: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    # Of uneven size, so that two wrong entries do not cancel.
    return rng.choice([-1.0, 1.0], size) * rng.uniform(0.5, 1, size)


def _tolerance(precision: float) -> float:
    return max(1e-6, 1000 * precision)
