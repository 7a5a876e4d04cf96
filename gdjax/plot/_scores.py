"""A sweep's final scores against its grid."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gdjax._result.status import Status
from gdjax._result.sweep import Sweep
from gdjax.plot import _style as style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BEST: dict[str, Any] = {
    "marker": "*",
    "s": 220,
    "color": "gold",
    "edgecolors": "black",
    "zorder": 5,
}
_DIVERGED: dict[str, Any] = {"marker": "x", "color": "C3", "label": "diverged"}
_PRUNED: dict[str, Any] = {"marker": "o", "s": 14, "color": "0.7", "label": "pruned"}
_TICKS = 6


def sweep(runs: Sweep, ax: Axes | None = None) -> Axes:
    """The final score against the grid's axis, or a heat map for two, with the best run marked.

    The score is the validation loss if there is one. With three axes or more, it is drawn
    against the learning rate.
    """
    if not isinstance(runs, Sweep):
        raise TypeError(f"plot.sweep takes a Sweep, but got {runs!r:.60}.")
    ax = style.axes(ax)
    columns = style.grid_columns(runs)
    names = sorted(columns, key=lambda name: name != "learning_rate")
    scores = runs.loss if runs.validation_loss is None else runs.validation_loss
    title = "final loss" if runs.validation_loss is None else "final validation loss"
    diverged, pruned = runs.status == Status.diverged, runs.status == Status.pruned
    sound = ~(diverged | pruned) & np.isfinite(scores)
    if len(names) == 2:
        x, y = (_positions(a, columns[n]) for a, n in zip((ax.xaxis, ax.yaxis), names, strict=True))
        _heat_map(ax, x, y, np.where(sound, scores, np.nan), title)
        ax.set_ylabel(names[1])
        if diverged.any():
            ax.scatter(x[diverged], y[diverged], **_DIVERGED)
    else:
        x, y = _along(ax, columns[names[0]]), scores
        order = np.flatnonzero(sound)[np.argsort(x[sound], kind="stable")]
        joined = len(names) == 1 and columns[names[0]].dtype.kind == "f"
        ax.plot(x[order], y[order], ".-" if joined else "o")
        # A run may have been pruned on its way to diverging.
        shown = sound | (pruned & (scores <= _most(scores[~diverged])))
        ax.set(ylabel=title, yscale="log" if style.wants_log(scores[shown]) else "linear")
        if (pruned & ~shown).any():
            style.limit_y(ax, scores[shown])
        if diverged.any():  # Along the top edge: their scores are off the scale.
            top = np.full(diverged.sum(), 0.97)
            ax.plot(x[diverged], top, linestyle="", transform=ax.get_xaxis_transform(), **_DIVERGED)
    if pruned.any():
        ax.scatter(x[pruned], y[pruned], **_PRUNED)
    if sound.any() and not runs._incomparable:
        best = np.flatnonzero(sound)[scores[sound].argmin()]
        ax.scatter(x[best], y[best], label=f"best: {scores[best]:.4g}", **_BEST)
    ax.set_xlabel(names[0])
    if ax.get_legend_handles_labels()[0]:
        above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3, "frameon": False}
        ax.legend(fontsize="small", **(above if len(names) == 2 else {}))
    return ax


def _along(ax: Axes, column: np.ndarray) -> np.ndarray:
    if column.dtype.kind not in "iuf":
        return _positions(ax.xaxis, column)
    if column.min() > 0 and style.wants_log(column):
        ax.set_xscale("log")
    return column


def _positions(axis: Any, column: np.ndarray) -> np.ndarray:
    """Number a column's distinct values, and label the axis with them."""
    values = list(dict.fromkeys(column.tolist()))
    values = sorted(values) if column.dtype.kind in "iuf" else values
    ticks = range(0, len(values), -(-len(values) // _TICKS))
    axis.set_ticks(ticks, [style.brief(values[tick]) for tick in ticks])
    position = {value: number for number, value in enumerate(values)}
    return np.array([position[value] for value in column.tolist()])


def _heat_map(ax: Axes, x: np.ndarray, y: np.ndarray, scores: np.ndarray, title: str) -> None:
    cells = np.full((y.max() + 1, x.max() + 1), np.nan)
    cells[y, x] = scores
    # The worst few share one colour, which leaves the others to tell good from better.
    top = _most(scores) if len(scores) > 10 else np.inf
    capped = np.minimum(cells, top)
    norm = "log" if style.wants_log(capped) and np.nanmin(scores) > 0 else None
    image = ax.imshow(
        capped, "viridis_r", norm, origin="lower", aspect="auto", interpolation="nearest"
    )
    ax.figure.colorbar(
        image, ax=ax, label=title, extend="max" if (cells > top).any() else "neither"
    )


def _most(scores: np.ndarray) -> float:
    """A score that nine in ten do not exceed."""
    finite = scores[np.isfinite(scores)]
    return np.quantile(finite, 0.9, method="higher") if len(finite) else np.inf
