"""The settings of durable jobs."""

from __future__ import annotations

from stepwise.sections.base import Section


class JobSettings(Section):
    """The fields that this feature adds to `Settings`."""
