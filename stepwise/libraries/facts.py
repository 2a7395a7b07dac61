"""Teaches the scout what the `stepwise_knowledge` hook says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepwise.libraries import clients
from stepwise.plugins.hooks import Fact
from stepwise.scout import knowledge


def learn(facts: Mapping[str, Fact]) -> None:
    for name, fact in facts.items():
        _TEACH[fact](name)


_TEACH: dict[Fact, Any] = {
    "pure": knowledge.pure,
    "client": clients.builds,
    "harmless": knowledge.varies,
    "effect": lambda name: knowledge.effects(name, reason=f"{name.rstrip('.*')} has a side effect"),
}
