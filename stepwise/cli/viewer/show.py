"""`stepwise show`."""

import gc
import os
from pathlib import Path

from stepwise import settings
from stepwise.report.summary import summarise
from stepwise.report.terminal import render
from stepwise.report.text import console, say
from stepwise.trace import store
from stepwise.trace.format import read


def show_command(run: str | None, as_json: bool) -> None:
    gc.disable()  # a large trace is many live objects, and scanning them takes a third of the time
    try:
        _show(run, as_json)
    finally:
        gc.enable()


def _show(run: str | None, as_json: bool) -> None:
    home = settings.load().home
    if run and os.path.exists(run):
        *earlier, loaded = read(Path(run))
        if earlier:
            loaded.warnings.append(f"{run} holds {len(earlier) + 1:,} runs, and this is the last.")
        paused = store.paused_before(loaded.trace, earlier) or store.find_paused(home, loaded.trace)
    else:
        loaded = store.find(home, run)
        paused = store.find_paused(home, loaded.trace)
    summary = summarise(loaded.trace, paused=paused, warnings=loaded.warnings)
    for warning in summary.warnings:
        say(console(stderr=True), f"warning: {warning}", wrap=False)
    if as_json:
        print(summary.to_json())
    else:
        render(console(), summary)
