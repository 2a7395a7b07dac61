"""The settings of rules and budgets."""

from __future__ import annotations

from stepwise.sections.base import Section


class AdviceSettings(Section):
    """The fields that this feature adds to `Settings`."""
