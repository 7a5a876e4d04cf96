"""What the plots share: which runs to draw, their colours and labels, and sensible scales."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gdjax._problem.params import is_number, split
from gdjax._result.result import Result
from gdjax._result.status import Status
from gdjax._result.sweep import BULKY, Sweep
from gdjax._result.table import show

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEGEND_RUNS = 10
_DRAWN_RUNS = 256


class Line(NamedTuple):
    result: Result
    label: str
    colour: Any

    @property
    def wild(self) -> bool:
        """Whether it diverged or nearly did, so that it must not set the picture's scale."""
        losses = self.result.history["loss"].astype(float)
        overshot = losses.max() - losses[0] > 2 * (losses[0] - losses.min())
        return self.result.status == Status.diverged or bool(overshot)

    @property
    def look(self) -> dict[str, Any]:
        return {"color": self.colour, "zorder": 3 if self.wild else 4}


def axes(ax: Axes | None, projection: str | None = None) -> Any:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained").add_subplot(projection=projection)


def grid_columns(runs: Sweep) -> dict[str, np.ndarray]:
    """The grid's columns, without those that are the same for every run."""
    table = runs.table()
    names = list(table)[: list(table).index("loss")]
    varying = [name for name in names if len(set(table[name].tolist())) > 1]
    return {name: table[name] for name in varying or names[:1]}


def lines(runs: Result | Sweep, ax: Axes) -> list[Line]:
    """A colour for each run. Too many for a legend get a colour bar instead."""
    if isinstance(runs, Result):
        # The next colour, so that several results can share one picture.
        return [Line(runs, "", f"C{len({str(line.get_color()) for line in ax.lines} - {'0.6'})}")]
    if not isinstance(runs, Sweep):
        raise TypeError(f"Plots take a Result or a Sweep, but got {runs!r:.60}.")
    columns = grid_columns(runs)
    drawn = np.unique(np.linspace(0, len(runs) - 1, _DRAWN_RUNS).round().astype(int))
    colours: Any = [f"C{run}" for run in range(_LEGEND_RUNS)]
    if len(runs) > _LEGEND_RUNS:
        colours = _colour_bar(ax, columns, len(runs))
    if len(drawn) < len(runs):
        ax.set_title(f"{len(drawn)} of {len(runs):,} runs")

    def describe(name: str, cell: Any, run: int) -> str:
        by_position = name in BULKY and not is_number(runs[run].settings.get(name))
        return f"{name} #{cell}" if by_position else f"{name} = {brief(cell)}"

    def label(run: int) -> str:
        text = ", ".join(describe(name, column[run], run) for name, column in columns.items())
        return text + (" (diverged)" if runs[run].status == Status.diverged else "")

    return [Line(runs[run], label(run), colours[run]) for run in drawn]


def legend(ax: Axes, drawn: list[Line], *extras: Any) -> None:
    """`extras` are lines to explain, besides the runs."""
    handles = ax.get_legend_handles_labels()[0] if len(drawn) <= _LEGEND_RUNS else []
    if handles or extras:
        ax.legend(handles=[*handles, *extras], fontsize="small")


def key(label: str, **style: Any) -> Any:
    """A legend entry that explains a line style."""
    from matplotlib.lines import Line2D

    return Line2D([], [], color="0.3", label=label, **style)


def path(result: Result) -> tuple[list[str], np.ndarray]:
    """The names of a run's parameters, and their values with one row for each step."""
    if result.trajectory is None:
        raise ValueError("This plot needs the parameters at every step: pass trajectory=True.")
    layout, _ = split(result.params)
    names: list[str] = []
    columns: list[Any] = []
    for name, leaf in zip(layout.names, layout.select(result.trajectory), strict=True):
        for index in np.ndindex(leaf.shape[1:]):
            entry = name + (str(list(index)) if index else "")
            values = leaf[(slice(None), *index)]
            parts = (
                {".real": values.real, ".imag": values.imag}
                if np.iscomplexobj(leaf)
                else {"": values}
            )
            names += [entry + suffix for suffix in parts]
            columns += parts.values()
    return names, np.array(columns, float).T


def in_view(values: list[np.ndarray], drawn: list[Line]) -> np.ndarray:
    """The values to show: those of sound runs, and of a few wild runs while they are near."""
    sound = [x for x, line in zip(values, drawn, strict=True) if not line.wild]
    if not sound:
        return np.concatenate(values)
    shown = np.concatenate([*sound, *(x[:1] for x in values)])
    if len(drawn) > _LEGEND_RUNS:
        return shown
    low, high = np.nanmin(shown, axis=0), np.nanmax(shown, axis=0)
    everything = np.concatenate(values)
    near = np.abs(everything - (low + high) / 2) <= 2 * (high - low)
    return np.concatenate([shown, everything[near.reshape(len(near), -1).all(axis=1)]])


def until_gone(points: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """A path up to its first point out of view. The rest would scribble over the picture."""
    gone = ((points < visible.min(axis=0)) | (points > visible.max(axis=0))).any(axis=1)
    return points[: gone.argmax() + 1] if gone.any() else points


def wants_log(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    return bool(len(positive) and values.min() >= 0 and positive.max() > 20 * positive.min())


def limit_y(ax: Axes, values: np.ndarray) -> None:
    """Show these values, and let the rest run off the picture."""
    logarithmic = ax.get_yscale() == "log"
    values = values[np.isfinite(values) & ((values > 0) | (not logarithmic))].astype(float)
    if len(values) and values.max() > values.min():
        low, high = (
            np.log([values.min(), values.max()]) if logarithmic else (values.min(), values.max())
        )
        limits = np.array([low, high]) + np.array([-0.05, 0.05]) * (high - low)
        ax.set_ylim(*(np.exp(limits) if logarithmic else limits))


def brief(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float | np.floating) else show(value)


def _colour_bar(ax: Axes, columns: dict[str, np.ndarray], runs: int) -> np.ndarray:
    from matplotlib import cm, colors

    numeric = [name for name, column in columns.items() if column.dtype.kind in "iuf"]
    name = "learning_rate" if "learning_rate" in numeric else numeric[0] if numeric else "run"
    values = columns.get(name, np.arange(runs))
    scale = colors.LogNorm if wants_log(values) and values.min() > 0 else colors.Normalize
    mapping = cm.ScalarMappable(scale(values.min(), values.max()), "viridis")
    ax.figure.colorbar(mapping, ax=ax, label=name)
    return mapping.to_rgba(values)
