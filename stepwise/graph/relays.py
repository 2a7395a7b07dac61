"""The relay that a run's model calls go through: each layer has one concern, and wraps the next."""

from __future__ import annotations

from stepwise.calls.relay import Relay
from stepwise.pooling.power import Metering
from stepwise.pooling.relay import Pooling
from stepwise.serving.relay import Serving
from stepwise.settings import Settings


def relay_for(settings: Settings) -> Relay:
    relay: Relay = Pooling(settings, Metering(settings, Serving(settings)))
    if settings.rules and settings.mode == "on":
        from stepwise.rules.relay import Rules  # it needs the wire formats, which most runs never load

        relay = Rules(relay, settings)
    return relay
