"""What a run asks of the gateway, apart from sending a request. `graph/wiring.py` supplies the implementation."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, Protocol

from stepwise.calls.http_request import HttpRequest
from stepwise.calls.transport import Transport
from stepwise.settings.scopes import Scope
from stepwise.trace.served import Served


class ReadCache(Protocol):
    """One tenant's answers of one kind, kept across runs. A fault is a miss, which is None."""

    def get(self, key: bytes) -> Any: ...

    async def aget(self, key: bytes) -> Any: ...

    def put(self, key: bytes, value: Any, asked_at: float) -> str | None:
        """Store in the background, or give the reason why not. `asked_at` is in seconds since the epoch."""

    def outdate(self) -> None:
        """The source was written to, so no tenant may have what was read before now."""


class Gateway(Protocol):
    """The gateway under one set of settings. Any thread may use it."""

    def transport_for(self, url: str, scope: Scope, model: str | None = None) -> Transport | None:
        """What a POST to this URL goes through. None, the usual answer, leaves it to the client's own transport.

        With `model`, the answer for the run's last request may be used again. That does not suit a durable job.
        """

    def note_server(self, url: str, server: str | None) -> None:
        """Learn from the `Server` header of the reply to a POST that had no transport."""

    def allows(self, host: str | None, scope: Scope, model: str | None = None) -> bool:
        """Whether a run under `local_only` or `regions` may send to this host and port, for this model if known."""

    def reroutes(self, model: str, scope: Scope) -> tuple[str, ...]:
        """The endpoints to which a route would send a call for this model. Empty if none would take it."""

    def may_answer(self, model: str, scope: Scope) -> tuple[str, ...]:
        """The same, with the fallbacks in the route's `degrade` list."""

    def local_endpoint(self, host: str | None, model: str) -> str | None:
        """The endpoint that declares this model at this host to be local, if one does."""

    def gathers(self, scope: Scope, kind: str, name: str, host: str | None) -> bool:
        """Whether such a call, by its span's kind and name, is likely to wait in a pool to be sent with others."""

    def delays(self, scope: Scope) -> bool:
        """Whether a call that is in no pool may still take very long, for an off-peak period or on the flex tier."""

    @property
    def warms(self) -> bool:
        """Whether any call could go to a server for which `warm` does something."""

    def warm(self, request: HttpRequest, scope: Scope) -> Future[Served | None] | None:
        """Start evaluating the prompt of a request that a later one will extend, where that helps."""

    def read_cache(self, kind: str, scope: Scope) -> ReadCache | None:
        """The cache across runs, if the user asked for it."""
