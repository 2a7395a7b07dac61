"""A recording: one run's input, and the reply to each of its HTTP requests. `docs/storage.md` gives the format.

A request is kept only as a digest, taken once its credentials are masked, so a run under another key still matches.
"""

from __future__ import annotations

import base64
import codecs
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from stepwise.runtime import files
from stepwise.runtime.errors import StepwiseError
from stepwise.runtime.secrets import MASK, is_secret_field, masked, names_a_secret

VERSION = 1
MAX_FILE_BYTES = 256_000_000
Milliseconds = Annotated[float, Field(ge=0, le=3_600_000)]
_FRAMING = ("content-length", "transfer-encoding", "connection", "keep-alive")


def _check_key_variable(name: str) -> str:
    """A replay sets these, so a file may name no other variable."""
    if not (name.isidentifier() and names_a_secret(name)):
        raise ValueError("it is not the name of a key's variable")
    return name


KeyVariable = Annotated[str, AfterValidator(_check_key_variable)]


@dataclass
class Exchange:
    """One request and its reply. Times are from when the request was sent."""

    method: str
    host: str
    step: str | None  # None outside any step, as while the app is imported
    path_digest: str
    digest: str  # of its path, query and body
    status: int = 0  # 0 if no reply came
    reason: str = ""
    headers: list[tuple[str, str]] = field(default_factory=list)
    headers_ms: Milliseconds = 0.0
    parts: list[tuple[Milliseconds, str]] = field(default_factory=list)  # of the body, as they came
    encoding: Literal["utf-8", "base64"] = "utf-8"
    error: tuple[str, str] | None = None  # the class and the text of what ended it, such as a timeout

    def keep(self, parts: list[tuple[float, bytes]]) -> None:
        """Take the body, as text if it is that. A character may be split between two parts."""
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            self.parts = [(ms, decoder.decode(data)) for ms, data in parts]
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            self.parts, self.encoding = [(ms, base64.b64encode(data).decode()) for ms, data in parts], "base64"

    def body(self) -> Iterator[tuple[float, bytes]]:
        return ((ms, part.encode() if self.encoding == "utf-8" else base64.b64decode(part)) for ms, part in self.parts)

    def reply_headers(self) -> list[tuple[str, str]]:
        """The headers for a replay. Masking may have changed the body's length."""
        kept = [(name, value) for name, value in self.headers if name.lower() not in _FRAMING]
        stated = [(name, value) for name, value in self.headers if name.lower() == "content-length"]
        length = str(sum(len(data) for _, data in self.body()))
        return kept + [(name, value if self.method == "HEAD" else length) for name, value in stated]

    def head(self) -> bytes:
        """The status line and the headers of a reply that ends when its connection closes."""
        lines = [f"{name}: {value}" for name, value in (*self.reply_headers(), ("Connection", "close"))]
        return "\r\n".join([f"HTTP/1.1 {self.status} {self.reason}", *lines, "", ""]).encode("latin-1", "replace")


@dataclass
class Recording:
    version: Literal[1]
    target: str  # the graph, as the command named it
    input: Any
    config: dict[str, Any] = field(default_factory=dict)
    context: dict[str, Any] | None = None
    use_async: bool = False
    key_variables: list[KeyVariable] = field(
        default_factory=list
    )  # the names of the environment variables that held keys
    exchanges: list[Exchange] = field(default_factory=list)
    stream: bool = False  # the caller took the tokens as they came


ADAPTER = TypeAdapter(Recording)


def load(path: Path) -> Recording:
    again = "Make it again with `stepwise compare --record`."
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise StepwiseError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes for a recording.")
        given = json.loads(path.read_bytes())
        if isinstance(given, dict) and type(version := given.get("version")) is int and version > VERSION:
            raise StepwiseError(
                f"{path} is in recording format {version}, and this stepwise reads {VERSION}. Upgrade stepwise-agents."
            )
        recording = ADAPTER.validate_python(given)
        for exchange in recording.exchanges:
            list(exchange.body())
    except OSError as error:
        raise StepwiseError(f"{path} cannot be read: {error.strerror}.") from error
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise StepwiseError(f"{path} is not a recording ({where}: {error.errors()[0]['msg']}). {again}") from None
    except (ValueError, RecursionError) as error:
        raise StepwiseError(f"{path} is damaged, or is not JSON. {again}") from error
    return recording


def save(path: Path, recording: Recording, secrets: tuple[str, ...]) -> None:
    """Write it without `secrets`, and without anything else that has the shape or the place of a credential."""
    given = _scrubbed(
        [recording.input, recording.config, recording.context], secrets := _with_fields(recording, secrets)
    )
    exchanges = [_without_credentials(each, secrets) for each in recording.exchanges]
    clean = replace(recording, input=given[0], config=given[1], context=given[2], exchanges=exchanges)
    try:
        with open(path, "w", encoding="utf-8", opener=files.opener) as file:
            json.dump(ADAPTER.dump_python(clean, exclude_defaults=True), file, indent=1)
            file.write("\n")
    except OSError as error:
        raise StepwiseError(f"{path} cannot be written: {error.strerror}.") from error


def secrets_in(value: Any) -> Iterator[str]:
    """The texts in a JSON value whose fields are named like a credential. Short ones would mask ordinary words."""
    for name, item in value.items() if isinstance(value, dict) else enumerate(value if type(value) is list else ()):
        if isinstance(item, str) and len(item) >= 8 and is_secret_field(str(name)):
            yield item
        yield from secrets_in(item)


def _with_fields(recording: Recording, secrets: tuple[str, ...]) -> tuple[str, ...]:
    """A reply may echo a credential of the input, or one that another reply gave. Longer ones are masked first."""
    found = {*secrets, *secrets_in([recording.input, recording.config, recording.context])}
    for exchange in recording.exchanges:
        with suppress(ValueError, RecursionError):
            found.update(secrets_in(json.loads(b"".join(data for _, data in exchange.body()))))
    return tuple(sorted(found, key=len, reverse=True))


def _scrubbed(value: Any, secrets: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        hidden = {name: MASK for name, item in value.items() if is_secret_field(name) and isinstance(item, str)}
        return {name: _scrubbed(item, secrets) for name, item in value.items()} | hidden
    if isinstance(value, list):
        return [_scrubbed(item, secrets) for item in value]
    return masked(value, secrets) if isinstance(value, str) else value


def _without_credentials(exchange: Exchange, secrets: tuple[str, ...]) -> Exchange:
    if any(name.lower() == "content-encoding" and value != "identity" for name, value in exchange.headers):
        raise StepwiseError(
            f"{exchange.host} compressed a reply though it was asked not to, so that cannot be searched for "
            "credentials, and the recording is not saved. Compare without --record."
        )
    headers = [(name, masked(value, secrets)) for name, value in exchange.headers if not is_secret_field(name)]
    error = exchange.error and (exchange.error[0], masked(exchange.error[1], secrets))
    clean = replace(exchange, headers=headers, error=error, reason=masked(exchange.reason, secrets))
    codec = "utf-8" if exchange.encoding == "utf-8" else "latin-1"
    whole = b"".join(data for _, data in exchange.body()).decode(codec)
    if (hidden := masked(whole, secrets)) != whole:  # a credential may span two parts, so they become one
        clean.encoding = "utf-8"
        clean.keep([(exchange.parts[-1][0], hidden.encode(codec))])
    return clean
