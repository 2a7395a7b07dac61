"""Reads a file of job inputs, JSON Lines or CSV, a record at a time."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from stepwise.jobs.values import MAX_INPUT_BYTES
from stepwise.runtime.errors import StepwiseError

MAX_FILE_BYTES = 500_000_000
MAX_INPUTS = 1_000_000
_NAMED = 5  # bad lines
_TABLES = (".csv", ".tsv")
_THOUSANDS_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # the bytes that `surrogateescape` could not decode

_Record = tuple[int, Callable[[], Any]]  # a line's number, and a function that parses it


class InputFile:
    """A file that is read once to check every input, and again to queue them. Only a pipe is kept in memory.

    A CSV cell is text, unless its column is among `json_keys`. Of those, `integer_keys` hold whole numbers.
    `encoding` is what the file was found to be in.
    """

    def __init__(self, path: Path, json_keys: Collection[str], integer_keys: Collection[str] = ()) -> None:
        self._path, self._json_keys, self._is_table = path, json_keys, path.suffix.lower() in _TABLES
        self._integer_keys = integer_keys
        self._piped: bytes | None = None
        with self._reading(), path.open("rb") as file:
            if not path.is_file():
                self._piped = file.read(MAX_FILE_BYTES + 1)
            if max(len(self._piped or b""), path.stat().st_size) > MAX_FILE_BYTES:
                raise StepwiseError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Split it.")
            self.encoding: str = json.detect_encoding((self._piped or file.read(4))[:4])
        if self._is_table and self.encoding == "utf-8" and any(map(_NOT_UTF8.search, self._lines())):
            self.encoding = "cp1252"  # Excel's plain "CSV" on Windows, in the Americas and Western Europe
        self.count = sum(1 for _ in islice(self._records(), MAX_INPUTS + 1))
        if not self.count:
            form = (
                "a row of column names, and then a row for each" if self._is_table else "one JSON object on each line"
            )
            raise StepwiseError(f"{path} has no inputs. Write {form}.")
        if self.count > MAX_INPUTS:
            raise StepwiseError(f"{path} is over the limit of {MAX_INPUTS:,} inputs. Split it.")

    def values(self) -> Iterator[Any]:
        return (parse() for _, parse in self._records())

    def checked(self, check: Callable[[Any], object]) -> Iterator[Any]:
        """The values that parse and pass `check`. At the end, one error names the first few bad lines."""
        problems: list[tuple[int, str]] = []
        for number, parse in self._records():
            try:
                check(value := parse())
            except StepwiseError as error:
                problems.append((number, str(error)))
                if len(problems) > _NAMED:
                    break
            else:
                yield from () if problems else [value]
        if problems:
            (number, problem), others = problems[0], ", ".join(str(number) for number, _ in problems[1:_NAMED])
            more = f" Other bad lines: {others}{' and more' * (len(problems) > _NAMED)}." if others else ""
            raise StepwiseError(f"{self._path}, line {number}: {problem}{more} Nothing was queued.")

    def _records(self) -> Iterator[_Record]:
        if self._is_table:
            return self._rows()
        return ((number, partial(_line, line)) for number, line in enumerate(self._lines(), 1) if line.strip())

    def _rows(self) -> Iterator[_Record]:
        lines = self._lines()
        filled = ((skipped, line) for skipped, line in enumerate(lines) if line.strip())
        above, first = next(filled, (0, ""))  # how many lines come before the header
        declared = re.fullmatch(r'"?sep=(.)"?\s*', first)  # Excel's way to name the delimiter
        delimiter = declared[1] if declared else max(",;\t", key=re.sub(r'"[^"]*"', "", first).count)
        csv.field_size_limit(MAX_INPUT_BYTES)
        above, first = next(filled, (0, "")) if declared else (above, first)
        spaced = first.count(delimiter) == first.count(f"{delimiter} ") > 0  # as people type it
        reader = csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            header = [name.strip() for name in next(reader, [])]
            if twice := next((name for name in header if name and header.count(name) > 1), None):
                raise StepwiseError(f"{self._path} has two columns named {twice!r}. Rename one.")
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield above + reader.line_num, partial(self._row, header, cells, delimiter)
        except csv.Error as error:
            where = f"{self._path}, line {above + reader.line_num}"
            raise StepwiseError(f"{where}: This is not valid CSV: {error}.") from None

    def _row(self, header: list[str], cells: list[str], delimiter: str) -> dict[str, Any]:
        if any(cell and not name for name, cell in zip(header + [""] * len(cells), cells, strict=False)):
            raise StepwiseError(
                "A cell is in a column with no name. The first row must name every column, with no title above it, "
                "and text that holds a delimiter needs quotes."
            )
        _check_encoding("".join(cells))
        row: dict[str, Any] = {}
        for name, cell in zip(header, cells, strict=False):
            if name in self._json_keys and cell.strip():
                # Spreadsheets separate by semicolons where a comma is the decimal sign, and a point groups thousands.
                row[name] = _cell(name, cell.strip(), may_group=delimiter == ";" or name in self._integer_keys)
            elif name and name not in self._json_keys:
                row[name] = cell
        return row

    def _lines(self) -> Iterator[str]:
        with self._reading():
            data = self._path.open("rb") if self._piped is None else io.BytesIO(self._piped)
            with io.TextIOWrapper(data, self.encoding, errors="surrogateescape") as text:
                yield from text

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StepwiseError(f"{self._path} cannot be read: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise StepwiseError(f"{self._path} is not valid {self.encoding} text. Save it as UTF-8.") from error


def _check_encoding(text: str) -> None:
    if _NOT_UTF8.search(text):
        raise StepwiseError("This is not UTF-8 text. Save the file as UTF-8.")


def _line(line: str) -> Any:
    _check_encoding(line)
    try:
        return json.loads(line.lstrip("\ufeff").rstrip("\n"))  # files that were joined keep a BOM each
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        problem = "It nests too deeply, or has too long a number"
    raise StepwiseError(f"This is not valid JSON. {problem}. Write one whole JSON object on each line.")


def _cell(name: str, text: str, *, may_group: bool) -> Any:
    if may_group and _THOUSANDS_OR_DECIMAL.fullmatch(text):
        whole = text.replace(".", "")
        raise StepwiseError(f"The {text} in {name!r} could be thousands or a fraction. Write {whole} or {text}0.")
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)  # a spreadsheet writes TRUE
    except (ValueError, RecursionError):
        raise StepwiseError(
            f'The graph\'s {name!r} is not text, so its cell must be JSON, such as 1.5, true or ["a"].'
        ) from None
