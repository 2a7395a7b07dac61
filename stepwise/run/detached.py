"""What is left of a confined step in a thread that outlives its run, or in a forked child: its restrictions.

Calls there are checked and routed as the step's were. They are not traced, and nothing goes early or is merged.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from stepwise.calls.context import CallContext, WireWatcher
from stepwise.calls.gateway import Gateway
from stepwise.calls.handle import RunHandle
from stepwise.calls.spec import CallSpec
from stepwise.calls.table import CallTable, Entry
from stepwise.runtime.sync_async import Pause
from stepwise.settings import scopes
from stepwise.settings.options import Settings
from stepwise.settings.scopes import Scope
from stepwise.trace.model import Span
from stepwise.trace.recorder import Recorder


class _NoRun:
    loop: asyncio.AbstractEventLoop | None = None
    wants_answers = False
    watcher: WireWatcher | None = None

    def __init__(self, settings: Settings, payer: RunHandle) -> None:
        self.table, self.task = CallTable(), RunHandle(attended=True, payer=payer.payer or payer)
        self.recorder = Recorder("", settings.model_copy(update={"store_traces": False, "otel_spans": False}))

    def answered(self, entry: Entry) -> None:
        """No scout is waiting."""

    def fault(self, error: Exception) -> None:
        """There is no speed to lose."""


@dataclass
class _Own:
    entry: Entry
    own = first = True
    pause: Pause | None = None


class Detached:
    max_concurrency: int | None = None
    has_handlers = wants_keys = wants_frames = traces_briefly = False
    only_timed = True

    def __init__(
        self, name: str, settings: Settings, scope: Scope, gateway_for: Callable[[Settings], Gateway], payer: RunHandle
    ) -> None:
        self.name, self.settings, self.scope, self._gateway_for = name, settings, scope, gateway_for
        self.run = _NoRun(settings, payer)

    @property
    def gateway(self) -> Gateway:
        return self._gateway_for(self.settings)

    def scope_now(self) -> Scope:
        return scopes.current.get().inside(self.scope)

    def detached(self) -> Detached:
        return Detached(self.name, self.settings, self.scope_now(), self._gateway_for, self.run.task)

    def open(self, request: CallSpec, parent: Span | None) -> Span:
        return self.run.recorder.open(request.kind, request.name, parent)

    def arrive(self, request: CallSpec, span: Span, context: CallContext, earlier: object) -> _Own:
        request.shared = False
        return _Own(Entry(request, 0, span.start_ms, early=False))

    def queued(self, ms: float) -> None:
        """Nothing is traced."""

    def note(self, request: CallSpec, span: Span, value: object) -> None:
        """Nothing is traced."""
