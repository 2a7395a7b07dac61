"""What the sections of the settings share."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from stepwise.scopes import DURATION


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def _duration(value: str) -> str:
    if not re.fullmatch(DURATION, value):
        raise ValueError("write a number and ms, s, m, h or d, as in '6h'")
    return value


Duration = Annotated[str, AfterValidator(_duration)]  # `scopes.seconds` reads one
