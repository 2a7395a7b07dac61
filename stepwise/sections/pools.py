"""The settings of pools, provider batches and prices."""

from __future__ import annotations

from stepwise.sections.base import Section


class PoolSettings(Section):
    """The fields that this feature adds to `Settings`."""
