"""A plain table that fits the terminal by shortening its column of names."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stepwise.report.text import encodable, fitted, printable

GAP = 2
MIN_NAME = 8


def draw(out: Console, head: Sequence[str], rows: Sequence[Sequence[str]], *, names: int = 0, words: int = 1) -> None:
    """The first `words` columns are text and the rest are numbers. `names` is the one that may be cut."""
    cells = [[encodable(out, printable(cell, 200)) for cell in row] for row in (head, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    over = sum(widths) + GAP * (len(widths) - 1) - out.width
    widths[names] = min(widths[names], max(MIN_NAME, widths[names] - over))
    for number, row in enumerate(cells):
        parts = (fitted(cell, widths[at]) if at < words else cell.rjust(widths[at]) for at, cell in enumerate(row))
        out.print(Text((" " * GAP).join(parts).rstrip(), style="" if number else "bold"), soft_wrap=True)
