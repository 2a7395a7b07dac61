"""The settings of pools, provider batches and prices."""

from __future__ import annotations

from pydantic import Field

from stepwise.sections.base import Section


class Price(Section):
    """US dollars for a million tokens."""

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(0, ge=0, allow_inf_nan=False)
    cached: float | None = Field(None, ge=0, allow_inf_nan=False)  # None: as `input`
    batch_share: float = Field(0.5, ge=0, le=1)  # of the price, in a provider batch or on the flex tier


class PoolSettings(Section):
    """The fields that this feature adds to `Settings`."""

    prices: dict[str, Price] = Field(default_factory=dict)
