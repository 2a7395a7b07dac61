"""All that a plugin may import. `docs/plugins.md` describes it, and it keeps working in later releases."""

from __future__ import annotations

from stepwise.plugins.hooks import EndpointError, EndpointKind, Fact, Finding
from stepwise.sections.routes import Endpoint
from stepwise.trace.model import Span, Trace

__all__ = ["Endpoint", "EndpointError", "EndpointKind", "Fact", "Finding", "Span", "Trace"]
