"""Words and numbers for the terminal. Whatever a user or a model wrote stays text."""

from __future__ import annotations

from rich.console import Console
from rich.text import Text

MAX_CHARACTERS = 500


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str, limit: int = MAX_CHARACTERS) -> str:
    """The text on one line, with escapes and other control characters spelt out."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
    return shown + ("..." if len(text) > limit else "")


def say(out: Console, text: str, *, style: str = "", indent: int = 0, wrap: bool = True) -> None:
    """Print a paragraph, wrapped to the terminal's width."""
    line = Text(encodable(out, printable(text, 4 * MAX_CHARACTERS)), style=style)
    for part in line.wrap(out, max(out.width - indent, 20)) if wrap else [line]:
        part.rstrip()
        out.print(Text(" " * indent) + part, soft_wrap=True)


def encodable(out: Console, text: str) -> str:
    return text.encode(out.encoding, "backslashreplace").decode(out.encoding)


def duration(ms: float) -> str:
    for unit, size, below in (("s", 1e3, 1e5), ("min", 6e4, 6e6), ("h", 3.6e6, float("inf"))):
        if 999.5 <= ms < below:
            return f"{ms / size:.2f} {unit}" if unit == "s" else f"{ms / size:.1f} {unit}"
    return f"{ms:.1f} ms" if 0 < ms < 10 else f"{ms:.0f} ms"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
