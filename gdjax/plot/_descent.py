"""Iterates drawn on the loss itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from gdjax._analysis.landscape import Landscape
from gdjax._result.result import Result
from gdjax._result.sweep import Sweep
from gdjax._types import Function, PyTree
from gdjax.plot import _style as style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKED_STEPS = 100


def descent(
    loss: Function,
    runs: Result | Sweep,
    data: PyTree = None,
    surface: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Iterates on the loss's curve (one parameter), or on its contours or 3-D `surface` (two).

    It needs `trajectory=True`. `loss` and `data` are as for `minimize`.
    """
    first = runs[0] if isinstance(runs, Sweep) else runs
    if not isinstance(first, Result):
        raise TypeError(f"descent takes the loss, then a Result or a Sweep, but got {runs!r:.60}.")
    names, _ = style.path(first)
    if len(names) > 2 or (surface and len(names) == 1):
        raise ValueError(
            f"descent draws one or two parameters, and a surface needs two, but this run has "
            f"{len(names):,}. plot.trajectory draws any number."
        )
    ax = style.axes(ax, "3d" if surface else None)
    if surface and ax.name != "3d":
        raise ValueError("surface=True needs 3-D axes, as from add_subplot(projection='3d').")
    drawn = style.lines(runs, ax)
    paths = [style.path(line.result)[1] for line in drawn]
    visible = style.in_view(paths, drawn)
    low, high = visible.min(axis=0), visible.max(axis=0)
    # A direction that the runs never moved in still needs a width.
    margin = 0.25 * np.where(high > low, high - low, (high - low).max() or 1)
    low, high = low - margin, high + margin
    with jax.enable_x64(True):
        landscape = Landscape(loss, first.params, data)
        backdrop = _curve if len(names) == 1 else _surface if surface else _contours
        backdrop(ax, landscape, low, high)
        for line, points in zip(drawn, paths, strict=True):
            points = style.until_gone(points, np.array([low, high]))
            if surface:  # 3-D axes do not clip.
                points = points[((low <= points) & (points <= high)).all(axis=1)]
            heights = [landscape.values(points)] if backdrop is not _contours else []
            coordinates = [*points.T, *heights]
            marker = "o" if len(points) <= _MARKED_STEPS else None
            look = line.look | {"markersize": 4}
            ax.plot(*coordinates, marker=marker, linewidth=1.2, label=line.label or None, **look)
            ax.plot(*(x[:1] for x in coordinates), "s", markeredgecolor="black", **look)
    ax.set(xlabel=names[0], ylabel=names[1] if len(names) == 2 else "loss", xlim=(low[0], high[0]))
    style.legend(ax, drawn)
    return ax


def _curve(ax: Axes, landscape: Landscape, low: np.ndarray, high: np.ndarray) -> None:
    points = np.linspace(low - (high - low) / 4, high + (high - low) / 4, 300)
    values = landscape.values(points)
    ax.plot(points[:, 0], values, color="0.6")
    style.limit_y(ax, values[(low[0] <= points[:, 0]) & (points[:, 0] <= high[0])])


def _grid(landscape: Landscape, low: np.ndarray, high: np.ndarray) -> tuple[Any, Any, Any]:
    x, y = np.meshgrid(*np.linspace(low, high, 80).T)
    values = landscape.values(np.column_stack([x.ravel(), y.ravel()]))
    return x, y, np.ma.masked_invalid(values.reshape(x.shape))


def _contours(ax: Axes, landscape: Landscape, low: np.ndarray, high: np.ndarray) -> None:
    x, y, values = _grid(landscape, low, high)
    # Levels that enclose evenly growing radii show the bottom as well as the walls.
    levels = np.unique(np.quantile(values.compressed(), np.linspace(0.06, 0.98, 12) ** 2))
    contours = ax.contour(x, y, values, levels, colors="0.7", linewidths=0.8, linestyles="solid")
    ax.clabel(contours, levels[::2].tolist(), fmt="%.3g", fontsize="x-small")
    ax.set_ylim(low[1], high[1])


def _surface(ax: Any, landscape: Landscape, low: np.ndarray, high: np.ndarray) -> None:
    ax.plot_surface(*_grid(landscape, low, high), cmap="Greys", alpha=0.45, linewidth=0)
    ax.set_zlabel("loss", labelpad=10)
    ax.set_box_aspect(None, zoom=0.9)
