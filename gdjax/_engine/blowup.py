"""Tells a loss that blew up, but stayed finite, from one that is only noisy."""

import numpy as np

# How many of the latest losses show a trend.
TAIL = 9


def blew_up(
    start: np.ndarray, peak: np.ndarray, tail: np.ndarray, scale: np.ndarray, noisy: bool
) -> np.ndarray:
    """Judge runs that ended above their start. When in doubt, a run did not blow up.

    Args:
        start: The first loss of each run.
        peak: The highest loss before the last.
        tail: The last `TAIL` losses along the first axis, NaN where a run has fewer.
        scale: The loss of a model that knows nothing. A start at the optimum gives no scale.
        noisy: Whether mini-batches or random keys disturb the losses.
    """
    with np.errstate(all="ignore"):
        tail = tail.astype(float)
        end = tail[-1]
        rise, scale = end - start, np.fmax(np.abs(start), np.abs(scale))
        increments = np.diff(tail, axis=0)
        growing = (increments[1:] > increments[:-1]) & (increments[:-1] > 0) & (end > peak)
        # Too large a step multiplies the error by the same factor each time.
        factors = increments[1:] / increments[:-1]
        steady = growing.all(axis=0) & (factors.max(axis=0) < 1.02 * factors.min(axis=0))
        runaway = growing[-3:].all(axis=0) & (rise > scale) | (steady & (not noisy))
        # Adaptive optimizers overshoot most at first; a blow-up is worst at the end.
        scale = np.fmax(scale, 1)
        climbing = (end > 2 * peak) & (peak - start > scale)
        return runaway | (climbing & (rise > 1e4 * scale)) | (rise > 1e8 * scale)
