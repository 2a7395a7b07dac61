"""The settings of plugins."""

from __future__ import annotations

from stepwise.sections.base import Section


class PluginSettings(Section):
    """The fields that this feature adds to `Settings`."""
