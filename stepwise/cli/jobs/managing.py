"""`stepwise jobs`. A retry, cancellation or removal that changes nothing exits with 1.

A job that is retried keeps its original time allowance.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Literal

from stepwise.cli.jobs.spreadsheet import print_csv
from stepwise.jobs import views
from stepwise.jobs.client import open_queue
from stepwise.jobs.queue import Queue
from stepwise.jobs.tables import ENDED
from stepwise.report.text import console, counted, printable, say
from stepwise.runtime.errors import StepwiseError

_CHANGES = {
    "retry": ("Queued again", "Only a failed or cancelled job can be retried."),
    "cancel": ("Cancelled", "A job that has ended cannot be cancelled."),
    "remove": ("Removed", "Only a job that has ended can be removed, so cancel it first."),
}


def tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


class Selection:
    """The jobs that a command's arguments name."""

    def __init__(self, ids: Sequence[str], graph: str | None, group: str | None, status: str | None) -> None:
        self._database, self._named = open_queue(), bool(ids or graph or group or status)
        self._graph = graph
        self._where = views.selected(self._database, ids=ids, graph=graph, group=group, status=status)

    def show(self, limit: int, as_json: bool) -> None:
        counts = views.counts(self._database, self._where)
        jobs = views.latest(self._database, self._where, limit, self._graph)
        if as_json:
            print(json.dumps({"counts": counts, "jobs": jobs}, indent=2))
            return
        out = console()
        for job in jobs:
            status = "done, late" if job["late"] else job["status"]
            line = f"{job['id']}  {status:<10}  {job['submitted']}  {job['graph']}  {job['group'] or ''}"
            say(out, line, wrap=False)
            if job["status"] == "failed":
                say(out, printable(job["error"], 200), indent=2)
        say(out, f"{counted(sum(counts.values()), 'job')}: {tally(counts)}." if counts else "No jobs.", style="bold")
        for graph in sorted({job["graph"] for job in jobs if job["status"] not in ENDED}):
            if advice := views.missing_worker(self._database, graph):
                say(out, advice, wrap=False)

    def inspect(self, as_json: bool) -> None:
        [job] = views.records(self._database, self._where, self._graph)
        job["waits_for"] = views.awaited(self._database, job["id"])
        if as_json:
            print(json.dumps(job, indent=2))
            return
        out = console()
        for name, value in job.items():
            if value or (name == "result" and job["status"] == "done"):
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                say(out, f"{name:<10} {text}", wrap=False)
        if job["status"] not in ENDED and (advice := views.missing_worker(self._database, job["graph"])):
            say(out, advice, wrap=False)

    def change(self, verb: Literal["retry", "cancel", "remove"]) -> int:
        if not self._named:
            raise StepwiseError(f"Say which jobs to {verb}: give their ids, --graph, --group or --status.")
        matched = sum(views.counts(self._database, self._where).values())
        changed, (past, limit) = len(getattr(Queue(self._database), verb)(self._where)), _CHANGES[verb]
        say(console(), f"{past}: {changed:,} of {counted(matched, 'job')}. {limit * (changed < matched)}")
        return int(not changed)

    def export(self, *, as_csv: bool) -> None:
        if as_csv:
            print_csv(lambda: views.records(self._database, self._where, self._graph))
            return
        for job in views.records(self._database, self._where, self._graph):
            print(json.dumps(job))
