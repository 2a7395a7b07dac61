"""`stepwise show`."""

import os

from stepwise import settings
from stepwise.cli.viewer.choosing import uncollected, warn
from stepwise.cli.viewer.exports import Exports
from stepwise.report.audit import audit
from stepwise.report.summary import summarise
from stepwise.report.terminal import render
from stepwise.report.text import console
from stepwise.trace import readers, store


@uncollected()
def show_command(run: str | None, as_json: bool, exports: Exports) -> None:
    home = settings.load().home
    loaded = readers.load_one(run, home)
    beside = readers.load(run, home) if loaded.trace.resumed and run and os.path.exists(run) else []
    paused = store.paused_before(loaded.trace, beside) or store.find_paused(home, loaded.trace)
    summary = summarise(loaded.trace, paused=paused, warnings=loaded.warnings, findings=audit([loaded.trace]))
    warn(summary.warnings)
    if as_json:
        print(summary.to_json())
    else:
        render(console(), summary)
    exports.write(loaded.trace, summary, run, home)
