"""Collects one run's spans, and takes the user's data out of them. Nothing here does I/O or raises into the run.

What can wait, such as outlining prompts, is done for many spans at once. Code that runs once after each wait for the
network finds nothing in the processor's caches, and costs several times as much as it does in a loop.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from stepwise.runtime import clock
from stepwise.runtime.errors import warn_once
from stepwise.runtime.secrets import environment_secrets, scrub, scrub_label
from stepwise.settings.options import Settings
from stepwise.trace import digests, literals, otel, store
from stepwise.trace.model import Decision, Kind, Span, Status, Trace
from stepwise.trace.outline import Answer, Outliner, Question

T = TypeVar("T")
MAX_SPANS = 100_000
MAX_DECISIONS = 200
MAX_WAITING_PROMPTS = 16
_ATTRIBUTE = re.compile(r"(?:(?<=attribute )|(?<=setting ))(['\"])(.*)\1")

_listeners: dict[object, list[Trace]] = {}
_withholding: set[object] = set()  # the listeners that store traces themselves


@contextmanager
def listen(*, stored: bool = True) -> Iterator[list[Trace]]:
    """Collect every trace that finishes in this process, on any thread, until the block ends.

    Without `stored`, none of them goes to the store.
    """
    key = object()
    _listeners[key] = []
    _withholding.update(() if stored else [key])
    try:
        yield _listeners[key]
    finally:
        del _listeners[key]
        _withholding.discard(key)


class Recorder:
    """One run's trace. Callers fill in a span's fields between `open` and `close`.

    Any thread may call it. `_lock` guards the numbering of spans, `_prompts`, the decisions and `_finished`. A span
    belongs to whoever opened it. After `finish`, the trace belongs to the store's thread.
    """

    def __init__(self, graph_name: str, settings: Settings) -> None:
        # Not `random`, whose sequence belongs to the user.
        run_id = os.urandom(8).hex()
        self.trace = Trace(run_id, graph_name, clock.wall(), settings.mode, speculate=settings.speculate)
        self._zero = time.perf_counter()
        self._settings = settings
        self._lock = threading.RLock()
        self._count = 0
        self._open: dict[int, Span] = {}  # by id, until they are closed
        self._clean: dict[int, object] = {}  # by span id, the content that is known to be scrubbed
        self._hosts: dict[str, str] = {}  # each one's name in the trace
        self._prompts: list[tuple[Span, Question, Answer | None]] = []  # those that are yet to be outlined
        self._outliner = Outliner()
        self._decided: set[Decision] = set()
        self._finished = False
        self._mirror = _guarded(otel.mirror, self.trace, settings)

    def now(self) -> float:
        """Milliseconds since the run began."""
        return (time.perf_counter() - self._zero) * 1000

    def backdate(self, began: float) -> None:
        """Count from an earlier moment, by `perf_counter`, such as before the run's checkpoint was loaded."""
        lead_s, self._zero = self._zero - began, began
        self.trace.started_at -= lead_s
        if self._mirror is not None:
            self._mirror.epoch_ns -= int(lead_s * 1e9)

    def open(self, kind: Kind, name: str, parent: Span | None) -> Span:
        """A new span. Past the cap, or after `finish`, it is still usable but goes nowhere."""
        now = (time.perf_counter() - self._zero) * 1000
        if kind != "step":
            name = _guarded(self._label, name) or kind
        with self._lock:
            self._count += 1
            span = Span(self._count, parent.id if parent else None, kind, name, now, now, now, None)
            if self._finished:
                return span
            if span.id > MAX_SPANS:
                self.trace.dropped_spans += 1
            else:
                self.trace.spans.append(span)
                self._open[span.id] = span
        return span

    def enter(self, span: Span) -> object:
        """Make the span current, so that the user's own spans nest under it. Give the result to `leave`."""
        if self._mirror is None or span.id not in self._open:
            return None
        return _guarded(self._mirror.enter, span)

    def leave(self, token: object) -> None:
        if token is not None and self._mirror is not None:
            _guarded(self._mirror.leave, token)

    def close(self, span: Span) -> None:
        """Export a span whose fields are final. Closing it again does nothing."""
        if self._open.pop(span.id, None) is None:
            return
        if span.content is not None or (span.host is not None and self._hosts.get(span.host) != span.host):
            _guarded(self._scrub, span)
        if self._mirror is not None:
            _guarded(self._mirror.close, span)

    def outline(self, span: Span, question: Question, answer: Answer | None) -> None:
        """Give a model call's span its outline, by the time that the run ends."""
        with self._lock:
            if len(self._prompts) >= MAX_WAITING_PROMPTS:  # first, since this span has not got its content yet
                _guarded(self._outline_prompts)
            if span.id in self._open:
                self._prompts.append((span, question, answer))

    def decide(self, decision: Decision) -> None:
        with self._lock:
            if self._finished or decision in self._decided or len(self._decided) >= MAX_DECISIONS:
                return
            self._decided.add(decision)
            _guarded(self._keep, decision)

    def finish(self, status: Status, error: str | None = None) -> None:
        """End the run and hand its trace over. Only the first call counts."""
        with self._lock:
            if self._finished:
                return
            self._finished = True
        self.trace.total_ms, self.trace.status, self.trace.error = self.now(), status, error
        for span in reversed(self._open.copy().values()):
            self._cancel(span)
        _guarded(self._outline_prompts)
        for span in self.trace.spans:
            if span.content is not None and span.content is not self._clean.get(span.id):
                _guarded(self._scrub, span)
        self.trace.decisions = _guarded(self._without_hidden_hosts, self.trace.decisions) or []
        for traces in _listeners.copy().values():
            traces.append(self.trace)
        if self._mirror is not None:
            _guarded(self._mirror.finish)
        if not _withholding:
            _guarded(store.save, self.trace, self._settings)

    def _cancel(self, span: Span) -> None:
        span.status = "cancelled"
        if span.end_ms <= span.start_ms:
            span.end_ms = self.trace.total_ms
        if span.asked_ms is not None and span.got_ms is None:
            span.got_ms = self.trace.total_ms
        self.close(span)

    @cached_property
    def _secrets(self) -> tuple[str, ...]:
        return environment_secrets()

    def _label(self, text: str) -> str:
        return scrub_label(text, self._secrets)

    def _keep(self, decision: Decision) -> None:
        """Scrub a decision and add it. It may quote the user's source, keys included, or a name given to `getattr`."""
        reason = self._label(decision.reason)
        if decision.code == "not-understood" and not self._settings.store_content:
            file = (decision.site or "").rpartition(":")[0]
            reason = _ATTRIBUTE.sub(lambda name: name[0] if literals.in_source(f".{name[2]}", file) else "'*'", reason)
        fix = decision.fix and self._label(decision.fix)
        unchanged = reason == decision.reason and fix == decision.fix
        self.trace.decisions.append(decision if unchanged else replace(decision, reason=reason, fix=fix))

    def _without_hidden_hosts(self, decisions: list[Decision]) -> list[Decision]:
        hidden = {host: name for host, name in self._hosts.items() if name != host}
        if not hidden:
            return decisions

        def hide(text: str) -> str:
            return re.sub(r"[\w.:\[\]-]*[\w\]]", lambda word: hidden.get(word[0], word[0]), text)

        return [replace(each, reason=hide(each.reason), fix=each.fix and hide(each.fix)) for each in decisions]

    def _scrub(self, span: Span) -> None:
        content, host = span.content, span.host
        span.content = span.host = None  # a fault below must lose them, not leak them
        host = host and host.rpartition("@")[2]
        if content is not None and self._settings.store_content:
            self._clean[span.id] = span.content = scrub(content, self._secrets)
        span.host = self._host_name(host, span) if host and not self._settings.store_content else host

    def _outline_prompts(self) -> None:
        prompts, self._prompts = self._prompts, []
        for span, question, answer in prompts:
            outline = self._outliner.outline(question, answer)
            holds_text = self._settings.store_content and span.content is not None  # an inner graph's may not
            span.outline = outline if holds_text else outline.keyed(digests.text_key(self._settings))

    def _host_name(self, host: str, span: Span) -> str:
        if host not in self._hosts:
            self._hosts[host] = literals.host_name(host, self._configured_urls(), self._files(span))
        return self._hosts[host]

    def _configured_urls(self) -> Iterator[str]:
        yield from (endpoint.url for endpoint in self._settings.endpoints.values())
        yield from (pattern.rpartition(" ")[2] for pattern in self._settings.read_only if "://" in pattern)

    def _files(self, span: Span) -> Iterator[str]:
        """Where a model's client may have been built. An HTTP request's host must be in the code that sends it."""
        sites = (span.site, *self.trace.drawn.values()) if span.kind != "http" else ()
        yield from {site.rpartition(":")[0] for site in sites if site}


def _guarded(action: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return action(*arguments)
    except Exception as error:
        warn_once("tracing fault", f"Tracing failed ({type(error).__name__}), so traces may be incomplete.")
        return None
