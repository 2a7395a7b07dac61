"""The one rule for what stepwise may advise a user to declare: nothing seen to write, and nothing behind an approval.

A declaration lets code run early, twice or out of order, so wrong advice costs a refund that is sent twice. Every
command that prints a fix asks here. Doubt withholds the advice: the user can still declare what they know.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Protocol

from stepwise.settings import patterns
from stepwise.trace.decisions.scout import HTTP_UNDECLARED
from stepwise.trace.model import Decision, Span, Trace

READING_METHODS = ("GET", "HEAD")
_DECLARED = re.compile(r'\b(?:read_only|harmless)=\["([^"]+)"\]')
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SQL_WRITE = re.compile(
    r"\s*((insert|merge|replace|upsert)\s+(or\s+\w+\s+)?into|delete\s+from|update\s+\S+\s+set|truncate\s+table"
    r"|(create|drop|alter)\s+(\w+\s+)?(table|index|view))\b",
    re.IGNORECASE,
)
_READING_VERBS = frozenset("get fetch find list load look lookup read search query check count show".split())  # noqa: SIM905
_ACTING_VERBS = frozenset(
    "ack add apply approve book buy cancel charge claim commit confirm consume create debit delete "  # noqa: SIM905
    "deploy dequeue dispatch enqueue execute grant increment insert issue login logout mark next "
    "notify pay persist place pop post publish purchase push put refund register reject remove "
    "reserve reset revoke save schedule send set submit subscribe transfer trigger unsubscribe "
    "update upload upsert withdraw write".split()
)


class Cause(Protocol):
    """An obstacle or a decision."""

    @property
    def code(self) -> str: ...

    @property
    def step(self) -> str: ...

    @property
    def fix(self) -> str | None: ...


def declared_by(fix: str | None) -> str | None:
    """The function or request pattern that a fix declares."""
    found = _DECLARED.search(fix or "")
    return found[1] if found else None


def names_an_action(name: str) -> bool:
    """Whether a function's name, or a part of a request's path, says that it acts: `issue_refund`, not `get_refund`."""
    is_request = patterns.is_request_pattern(name)
    for part in name.partition("://")[2].split("/")[1:] if is_request else [name.rpartition(".")[2]]:
        words = [word.lower() for word in _WORD.findall(part)]
        only_reads = words and words[0] in _READING_VERBS and not {"and", "or"} & set(words)
        if not only_reads and _ACTING_VERBS.intersection(words):
            return True
    return False


@lru_cache(maxsize=256)
def writes_sql(function: ast.AST | None) -> bool:
    """Whether a function's own source commits, or holds a statement that changes a database."""
    return function is not None and any(
        node.attr == "commit" if isinstance(node, ast.Attribute) else _SQL_WRITE.match(str(node.value))
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute | ast.Constant)
    )


def is_write(cause: Cause) -> bool:
    """Whether the scout found a write. Of all side effects, only a request that may be a read has a fix."""
    return cause.code in ("effect", "stateful-request") and cause.fix is None


def is_approval(cause: Cause) -> bool:
    return cause.code in ("interrupt", "gate")


def steps_ruled_out(causes: Iterable[Cause]) -> set[str]:
    """Of one pass's obstacles, in order: the steps that write, and those from the first approval on."""
    steps, behind_an_approval = set(), False
    for cause in causes:
        behind_an_approval |= is_approval(cause)
        if behind_an_approval or is_write(cause):
            steps.add(cause.step)
    return steps


def vetted(decisions: Iterable[Decision], ruled_out: set[str]) -> list[Decision]:
    """The scout's decisions, without the fixes that declare code of these steps, or code whose name says it acts."""
    decisions = list(decisions)
    names = {declared_by(each.fix) for each in decisions if each.step in ruled_out and each.code != "handler"}
    return [
        replace(each, fix=None)
        if (name := declared_by(each.fix)) and (name in names or names_an_action(name) or _is_whole_step(name, each))
        else each
        for each in decisions
    ]


def _is_whole_step(name: str, decision: Decision) -> bool:
    """Declaring it would hide the step's own calls. `suggest` offers it where a replay shows a gain all the same."""
    return decision.code == "not-understood" and name.rpartition(".")[2] in (decision.step, "<lambda>")


class Vetoes:
    """What recorded runs rule out. It belongs to one thread.

    Fields:
        _writes: by step, and by tool, a write that was seen in it.
        _open: the steps, the tools, and the requests by pattern, that some run reached with no approval before them.
        _approved: those that some run reached after one.
        _requests: every undeclared request, by pattern.
        _functions: the steps in which each function of a fix was met.
    """

    def __init__(self, traces: Iterable[Trace]) -> None:
        self._writes: dict[str, str] = {}
        self._open: set[str] = set()
        self._approved: set[str] = set()
        self._requests: set[str] = set()
        self._functions: dict[str, set[str]] = {}
        for trace in traces:
            self._learn(trace)

    def _learn(self, trace: Trace) -> None:
        gates = {each.step for each in trace.decisions if is_approval(each)}
        for each in trace.decisions:
            if is_write(each):
                self._writes.setdefault(each.step, each.reason)
            elif (name := declared_by(each.fix)) and each.code != "handler":  # a handler is no step's own code
                self._functions.setdefault(name, set()).add(each.step)
        behind_an_approval = trace.resumed
        for span, step, tool in _with_owners(trace):
            behind_an_approval |= span.kind == "step" and (span.name in gates or span.status == "paused")
            (self._approved if behind_an_approval else self._open).update({span.pattern or step, tool})
            self._requests.update([span.pattern] if span.pattern else [])
            if _wrote(span):
                self._writes = dict.fromkeys((step, tool), f"it sent {span.name}") | self._writes

    def of_step(self, step: str) -> str | None:
        """Why none of a step's code may be declared, or None."""
        if step in self._writes:
            return f"the step {step} was seen to write: {self._writes[step]}"
        return f"the step {step} stands behind an approval" if step in self._approved - self._open else None

    def of_function(self, name: str, steps: Iterable[str] = ()) -> str | None:
        if names_an_action(name):
            return "its name says that it acts"
        return next(filter(None, map(self.of_step, sorted({*steps, *self._functions.get(name, ())}))), None)

    def of_call(self, span: Span) -> str | None:
        """Why the request, tool or retriever of a span may not be declared, or None."""
        if span.pattern:
            return self.of_request(span.pattern)
        if _wrote(span) or _tool(span) in self._writes:
            return "it was seen to write"
        return (
            "it stands behind an approval"
            if _tool(span) in self._approved - self._open
            else self.of_function(span.name)
        )

    def of_request(self, pattern: str) -> str | None:
        """Why a pattern may not be declared, or None. It answers for every request that it would match."""
        if not pattern.startswith(READING_METHODS):
            return "its method may write"
        if "://*/" in pattern:
            return "its host is not written in the source"
        for other in sorted({pattern, *self._requests}):
            if other == pattern or patterns.first_match((pattern,), *other.split(" ", 1)):
                whose = "it" if other == pattern else f"{other}, which it matches,"
                if names_an_action(other):
                    return f"{whose} names an action"
                if other in self._approved - self._open:
                    return f"{whose} stands behind an approval"
        return None

    def decisions(self, trace: Trace) -> list[Decision]:
        """A run's decisions as they may be shown. A request's fix gets every pattern that its line sent."""
        requests: dict[str | None, set[str]] = {}
        for span in trace.spans:
            if span.pattern:
                requests.setdefault(span.site, set()).add(span.pattern)
        return [self._shown(each, requests.get(each.site, ())) for each in trace.decisions]

    def declaration_of(self, requests: Iterable[str]) -> str | None:
        """The line that declares those of these patterns that may be offered, or None if there is none."""
        allowed = '", "'.join(sorted(pattern for pattern in requests if not self.of_request(pattern)))
        template = HTTP_UNDECLARED.fix or ""
        return template.replace(declared_by(template) or "", allowed) if allowed else None

    def _shown(self, decision: Decision, sent: Iterable[str]) -> Decision:
        if (name := declared_by(decision.fix)) is None or decision.fix is None:
            return decision
        if decision.fix != HTTP_UNDECLARED.fix:
            return replace(decision, fix=None) if self.of_function(name) else decision
        return replace(decision, fix=self.declaration_of(sent))


def _with_owners(trace: Trace) -> Iterator[tuple[Span, str, str]]:
    """Each span that the real run asked for, with its innermost step and tool. Outside a tool, both are the step."""
    owners: dict[int | None, tuple[str, str]] = {}
    for span in trace.spans:
        step, tool = (span.name, span.name) if span.kind == "step" else owners.get(span.parent, ("", ""))
        owners[span.id] = step, _tool(span) if span.kind in ("tool", "retrieval") else tool
        if span.how != "wasted":
            yield span, *owners[span.id]


def _tool(span: Span) -> str:
    return f"the tool {span.name}"  # a step may have the same name


def asks_a_model(span: Span) -> bool:
    """A client that was bound to its method before `wrap` is seen only as HTTP."""
    return span.kind == "model" or span.name.endswith(("/chat/completions", "/v1/embeddings"))


def _wrote(span: Span) -> bool:
    """A known read is no write, whatever its method. One that never went early cannot be told from a write."""
    if span.kind != "http" or asks_a_model(span):
        return False
    may_read = span.name.startswith(READING_METHODS) and not names_an_action(span.pattern or "")
    return not (may_read or span.needs or span.how != "direct")
