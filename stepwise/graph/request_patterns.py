"""Gives `explain` the pattern that would declare each GET that the scout meets. A run gets its own from the real call.

As in a trace, a pattern keeps only what the source spells out, so an example's values become `*`.
"""

from __future__ import annotations

import linecache
import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.runtime.secrets import scrub_path
from stepwise.trace import literals
from stepwise.trace.decisions.offers import Vetoes
from stepwise.trace.decisions.scout import HTTP_UNDECLARED
from stepwise.trace.model import Decision


class RequestPatterns:
    """By the `file:line` that sends them, the patterns of undeclared GETs whose URLs were known. For one thread."""

    def __init__(self) -> None:
        self._by_site: dict[str | None, set[str]] = {}

    def note(self, r: RunEvaluator, url: Any) -> None:
        if type(url) is not str or not url.lower().startswith(("http://", "https://")):
            return
        try:
            parts = urlsplit(url)
        except ValueError:
            return
        files = {frame.file for frame in r.location.frames if frame.users}
        host = literals.host_name(parts.netloc.rpartition("@")[2].lower(), files=files)
        path = "/".join(
            segment if not segment or any(_spells(segment, file) for file in files) else literals.HIDDEN
            for segment in parts.path.split("/")
        )
        pattern = literals.request_pattern(f"GET {host}{scrub_path(path)}", url)
        self._by_site.setdefault(r.location.site and str(r.location.site), set()).add(pattern)

    def filled_in(self, decision: Decision) -> Decision:
        """The decision with its line's patterns in its fix, or with no fix if there is none that may be offered."""
        if decision.fix != HTTP_UNDECLARED.fix:
            return decision
        return replace(decision, fix=Vetoes([]).declaration_of(self._by_site.get(decision.site, ())))


def _spells(segment: str, file: str) -> bool:
    """Whether the file has this as a whole segment of a path."""
    written = re.compile(f"/{re.escape(segment)}(?![\\w.-])")
    return any(map(written.search, linecache.getlines(file)))
