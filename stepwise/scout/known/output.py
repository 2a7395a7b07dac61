"""Printing, logging, tracing and progress bars: effects that no call depends on."""

from __future__ import annotations

import sys
from typing import Any

from stepwise.scout import calling, operators
from stepwise.scout.knowledge import add, effects, knows, under
from stepwise.scout.known.files import Buffer
from stepwise.scout.reader import Reader
from stepwise.scout.values import MISSING, Builtin, Context, NotUnderstood, Unknown


class Display(Context):
    """A logger, a progress bar or a span. Whatever is done with it only shows things."""

    def __init__(self, elements: Any = MISSING) -> None:
        super().__init__()
        self.elements = elements

    def attribute(self, reader: Reader, name: str) -> Any:
        if name in ("__iter__", "__enter__", "__exit__", "__aenter__", "__aexit__"):
            return super().attribute(reader, name)
        return Builtin(lambda r, *args, **kwargs: _display(r, None, list(args), kwargs))

    def do_iter(self, reader: Reader) -> Any:
        if self.elements is MISSING:
            raise NotUnderstood("going through a display")
        return self.elements


def _show(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    r.found.shows = True
    receiver = "." in getattr(function, "__qualname__", "")
    for value in args[receiver:]:
        if not r.heap.is_plain(value):
            operators.text(r, value)  # its `__str__` may do anything


def _display(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Display:
    r.found.shows = True
    return Display()


def shows(*names: str) -> None:
    add(_show, *names)


def displays(*names: str) -> None:
    add(_display, *names)


_LEVELS = "debug info warning warn error exception critical log"
shows(*under("logging", _LEVELS), *under("logging.Logger", _LEVELS), *under("logging.LoggerAdapter", _LEVELS))
shows(
    "pprint.pprint",
    "pprint.pp",
    "_warnings.warn",
    "traceback.print_exc",
    "rich.print",
    "click.utils.echo",
    "click.termui.secho",
)
displays("logging.getLogger", "logging.Logger.getChild", "loguru.*", "structlog.*", "rich.*", "tqdm.*")
effects(
    "tqdm.contrib.*",
    "tqdm.asyncio.tqdm_asyncio.gather",
    "tqdm.asyncio.tqdm_asyncio.as_completed",
    reason="tqdm runs code here",
)
displays("opentelemetry.trace.*", "opentelemetry.sdk.trace.*", "langsmith.run_helpers.trace")
displays(
    "logging.basicConfig", "logging.Logger.setLevel", *under("warnings", "catch_warnings simplefilter filterwarnings")
)
knows("logging.Logger.isEnabledFor")(lambda r, logger, level: Unknown(bool))


def _stream(value: Any) -> None:
    if not any(value is stream for stream in (None, sys.stdout, sys.stderr)):
        raise NotUnderstood("writing to a file")


@knows("builtins.print")
def _print(r: Reader, *values: Any, file: Any = None, **options: Any) -> None:
    if type(file) is Buffer:
        texts = [operators.text(r, value) for value in values]
        line = calling.method(r, options.get("sep", " "), "join", texts)
        file.do_write(r, operators.binary(r, "add", line, options.get("end", "\n")))
        return
    _stream(file)
    r.found.personal = True
    _show(r, None, list(values), {})


@knows(*(f"_io.{cls}.{name}" for cls in ("TextIOWrapper", "StringIO", "_IOBase") for name in ("write", "flush")))
def _write(r: Reader, file: Any, *text: Any) -> Any:
    _stream(file)
    r.found.shows = True
    return Unknown(int)


@knows("tqdm.std.tqdm", "tqdm.auto.tqdm", "tqdm.asyncio.tqdm_asyncio", "rich.progress.track")
def _progress(r: Reader, iterable: Any = MISSING, *args: Any, **options: Any) -> Display:
    r.found.shows = True
    return Display(iterable)


@knows("rich.console.Console.input", "rich.prompt.PromptBase.ask")
def _prompt(r: Reader, *args: Any, **options: Any) -> Unknown:
    r.block("interrupt", "it waits for a person")
    return r.effect("interrupt", "it waits for a person")
