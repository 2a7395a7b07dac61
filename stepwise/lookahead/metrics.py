"""The governor's figures, as OpenTelemetry metrics. They cost nothing until the app has a meter provider."""

from __future__ import annotations

from functools import cache

from opentelemetry import metrics
from opentelemetry.metrics import Observation

from stepwise.lookahead.governor import GOVERNOR


@cache
def install() -> None:
    meter = metrics.get_meter("stepwise")
    load = "The share of the process's CPU that the runs in progress would need without calling ahead"
    meter.create_observable_gauge("stepwise.lookahead.load", [lambda _: [Observation(GOVERNOR.load())]], "1", load)
    for name, field, unit, description in (
        ("cpu", "spent_s", "s", "CPU time spent on predicting calls"),
        ("saved", "saved_s", "s", "Time that runs did not have to wait, estimated"),
        ("shed", "shed", "{run}", "Runs whose look-ahead the governor shed"),
    ):
        callback = lambda _, field=field: [Observation(getattr(GOVERNOR, field))]  # noqa: E731
        meter.create_observable_counter(f"stepwise.lookahead.{name}", [callback], unit, description)
