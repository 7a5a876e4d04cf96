"""A function's slope along one direction by central differences, with the doubt in it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# A loss can have features at any scale, so the steps go down until they no longer move the point.
_RATIO = 3.7
_STEPS = 0.1 / _RATIO ** np.arange(42)
_DOUBTS = 2  # A slope may be off by so many times its doubt.


class Estimate(NamedTuple):
    slope: float
    error: float  # the most that it may be off
    bend: float  # the jump in the slope, as at a kink


def estimate_slope(
    value_at: Callable[[np.ndarray], float],
    point: np.ndarray,
    value: float,
    direction: np.ndarray,
    expected: float,
    precision: float,
    tolerance: float,
) -> Estimate:
    """No one rule finds the right step: a large one jumps over a narrow peak, and a small one sees
    the stairs that a solver's tolerance leaves. Neither gives the `expected` slope by chance, so
    of the slopes that hold steady over several steps, the one closest to it counts.
    """
    size = np.abs(point[direction != 0]).max()
    slopes: list[float] = []
    bulges: list[float] = []
    estimates, smooth = [Estimate(np.nan, np.inf, 0.0)], []
    for step in _STEPS * max(1, size):
        if np.count_nonzero(direction) == 1:
            step = (size + step) - size  # what is really added, after rounding
        if (point + step * direction == point).all():
            break
        up, down = (value_at(point + side * step * direction) for side in (1, -1))
        slopes.append((up - down) / (2 * step))
        bulges.append(up + down - 2 * value)
        rounding = 4 * precision * max(abs(up), abs(down)) / step
        # Two noisy slopes can agree by chance, and three seldom do.
        doubt = np.ptp(slopes[-3:]) + rounding if len(slopes) >= 3 else np.inf
        if not np.isfinite(doubt):
            continue
        # A bulge that does not shrink with the square of the step is a kink or a narrow peak.
        roughness = abs(bulges[-1] - bulges[-2] / _RATIO**2)
        estimates.append(found := Estimate(slopes[-1], _DOUBTS * doubt, roughness / step))
        if not any([expected, *slopes, *bulges]):
            return found
        if roughness <= 1e-3 * abs(value):
            smooth.append(found)
            is_precise = found.error < 10 * tolerance * abs(found.slope)
            if is_precise and abs(found.slope - expected) <= found.error:
                return found
    steady = _plateaus(smooth, 0.01) or _plateaus(estimates, 0.5)[:1]
    if steady:
        return min(steady, key=lambda found: abs(found.slope - expected))
    return min(estimates, key=lambda found: found.error)


def _plateaus(estimates: list[Estimate], relative_error: float) -> list[Estimate]:
    """Of those within this error, the best for each slope that differs from the others."""
    good = [found for found in estimates if found.error < relative_error * abs(found.slope)]
    best: list[Estimate] = []
    for found in sorted(good, key=lambda found: found.error / abs(found.slope)):
        if all(abs(found.slope - other.slope) > found.error + other.error for other in best):
            best.append(found)
    return best
