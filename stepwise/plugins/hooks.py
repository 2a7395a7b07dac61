"""The hooks, and the records that cross them. The records are public, through `stepwise.extend`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from stepwise.runtime.errors import StepwiseError
from stepwise.settings.routes import Endpoint

Fact = Literal["pure", "client", "harmless", "effect"]


@dataclass(frozen=True, kw_only=True)
class Call:
    """What one call of a tapped function does."""

    kind: Literal["model", "embedding", "retrieval", "tool"]
    name: str
    effect: Literal["none", "write", "unknown"] = "unknown"  # unknown: it may run the user's code
    key: object = None  # all the data that decides the answer. Without it the call is never early or merged
    holds: tuple[object, ...] = ()  # the objects that decide it too, by their identity
    url: str | None = None  # None: it stays in this process, or nobody knows where it goes
    code: object = None  # the user's function that it runs, whose declaration takes the place of `effect`
    keep: Callable[[Any], bool] | None = None  # whether another caller may have this answer
    measure: Callable[[Any, Any], None] | None = None  # fills in the `Span` from the answer


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that the user could change."""

    code: str
    message: str
    fix: str | None = None
    step: str | None = None
    site: str | None = None  # the user's file:line
    saving_ms: float | None = None  # an estimate, off the critical path of one run
    saving_usd: float | None = None  # likewise for one run
    evidence: str | None = None  # what in the traces shows it
    layer: Literal["steps", "context", "distance", "other"] = "other"  # an audit lists them in this order
    graph: str | None = None
    runs: int | None = None  # how many runs its savings are the mean of


class EndpointError(StepwiseError):
    """An endpoint refused a call or could not be reached. The HTTP status decides whether it is tried again."""

    def __init__(self, message: str, *, status: int = 502, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status, self.retry_after_s = status, retry_after_s


class EndpointKind(Protocol):
    """Answers requests in OpenAI's chat format. It runs on an event loop that it must not block, and never retries."""

    async def complete(self, endpoint: Endpoint, request: dict[str, Any]) -> dict[str, Any]:
        """A `chat.completion`."""

    def stream(self, endpoint: Endpoint, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """Each `chat.completion.chunk`."""


class Hooks(Protocol):
    """A plugin is a module with functions of these names. `Trace` lies above this package, so it is `Any` here."""

    def stepwise_taps(self) -> Mapping[str, Callable[[], None]]:
        """By module name, what puts taps on a library. It is called once the app has imported that module."""

    def stepwise_knowledge(self) -> Mapping[str, Fact]:
        """By qualified name, what a function or class does, for the scout."""

    def stepwise_endpoint_kinds(self) -> Mapping[str, EndpointKind]:
        """By name, the values that an endpoint's `kind` may take."""

    def stepwise_trace_readers(self) -> Mapping[str, Callable[[Path], Iterable[Any] | None]]:
        """By format name, what gives the traces in a file, or None if the file is of another format."""

    def stepwise_findings(self, traces: Sequence[Any]) -> Iterable[Finding]:
        """What an audit should say of these runs."""
