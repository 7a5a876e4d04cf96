"""Losses against epochs, and parameters against steps."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from gdjax._result.result import Result
from gdjax._result.sweep import Sweep
from gdjax.plot import _style as style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKED_STEPS = 50
_DRAWN_PARAMETERS = 64


def history(runs: Result | Sweep, ax: Axes | None = None) -> Axes:
    """Training loss (solid) and validation loss (dashed) against epoch, or recorded step."""
    ax = style.axes(ax)
    drawn = style.lines(runs, ax)
    shared, is_sweep = bool(ax.lines), isinstance(runs, Sweep)
    validates = "validation_loss" in drawn[0].result.history
    by_step, curves = next(iter(drawn[0].result.history)) == "step", []
    for line in drawn:
        training, validation = (
            line.result.history["loss"],
            line.result.history.get("validation_loss"),
        )
        look = line.look | {"linewidth": 1 if len(drawn) > 10 else 1.5}
        time = line.result.history["step"] if by_step else np.arange(len(training))
        ax.plot(time, training.astype(float), label=line.label or "training", **look)
        if validation is not None:
            ax.plot(
                time,
                validation.astype(float),
                "--",
                label=None if is_sweep else "validation",
                **look,
            )
        curves.append(np.column_stack([x for x in (training, validation) if x is not None]).ravel())
    visible = style.in_view(curves, drawn)
    if style.wants_log(visible):
        ax.set_yscale("log")
    if any(line.wild for line in drawn) and not shared:
        style.limit_y(ax, visible)
    ax.set(xlabel="step" if by_step else "epoch", ylabel="loss")
    ax.xaxis.get_major_locator().set_params(integer=True)
    keys = [style.key("training"), style.key("validation", linestyle="--")]
    style.legend(ax, drawn, *(keys if is_sweep and validates else []))
    return ax


def trajectory(runs: Result | Sweep, ax: Axes | None = None) -> Axes:
    """The values of up to 64 parameters against step. It needs `trajectory=True`."""
    ax = style.axes(ax)
    drawn = style.lines(runs, ax)
    paths = [style.path(line.result) for line in drawn]
    names, is_sweep = paths[0][0], isinstance(runs, Sweep)
    chosen = np.unique(np.linspace(0, len(names) - 1, _DRAWN_PARAMETERS).round().astype(int))
    dashes = list(itertools.islice(itertools.cycle(["-", "--", ":", "-."]), len(chosen)))
    visible = style.in_view([values[:, chosen].ravel() for _, values in paths], drawn)
    for line, (_, values) in zip(drawn, paths, strict=True):
        marker = "." if len(values) <= _MARKED_STEPS else None
        values = values[: len(style.until_gone(values[:, chosen], visible))]
        for column, dash in zip(chosen, dashes, strict=True):
            if is_sweep:
                label = line.label if column == 0 else None
                ax.plot(values[:, column], dash, marker=marker, label=label, **line.look)
            else:
                ax.plot(values[:, column], marker=marker, label=names[column])
    if any(line.wild for line in drawn):
        style.limit_y(ax, visible)
    some = f" ({len(chosen)} of {len(names):,})" if len(chosen) < len(names) else ""
    ax.set(xlabel="step", ylabel="parameter value" + some)
    ax.xaxis.get_major_locator().set_params(integer=True)
    if is_sweep:
        pairs = zip(names, dashes, strict=True) if 1 < len(names) <= 4 else ()
        style.legend(ax, drawn, *(style.key(name, linestyle=dash) for name, dash in pairs))
    elif len(names) <= 10:
        style.legend(ax, drawn)
    return ax
