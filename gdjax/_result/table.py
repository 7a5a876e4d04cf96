"""Small tables that print in a terminal and in a notebook."""

import dataclasses
import functools
import html
from collections.abc import Sequence
from typing import Any

import numpy as np

_WIDEST_CELL = 48


def show(value: Any) -> str:
    """A value, briefly."""
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    if isinstance(value, functools.partial):
        keywords = ", ".join(f"{name}={show(item)}" for name, item in value.keywords.items())
        return f"{show(value.func)}({keywords})"
    if callable(value) and hasattr(value, "__qualname__"):
        # An optax schedule is a closure, best known by the function that made it.
        return (
            value.__qualname__.partition(".")[0] if value.__name__ == "schedule" else value.__name__
        )
    with np.printoptions(precision=6, threshold=8, edgeitems=2):
        text = " ".join(str(value).split())
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..."


@dataclasses.dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [line for line in (self.header, *self.rows) if line]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)
        return "\n".join([self.caption, *padded])

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head = f"<thead>{row('th', self.header)}</thead>" if self.header else ""
        body = "".join(row("td", cells) for cells in self.rows)
        return f"<p>{html.escape(self.caption)}</p><table>{head}<tbody>{body}</tbody></table>"


class Printable:
    """Prints as its `_table()`."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
