"""`stepwise submit`."""

from __future__ import annotations

import json
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from stepwise.cli.jobs.input_keys import InputKeys
from stepwise.cli.jobs.inputs import InputFile
from stepwise.cli.jobs.managing import tally
from stepwise.jobs import views
from stepwise.jobs.client import open_queue
from stepwise.jobs.submission import KeyedInput, Submission, imported
from stepwise.jobs.tables import ENDED
from stepwise.report.text import console, counted, say
from stepwise.runtime.errors import StepwiseError

POLL_S = 0.5
INTERRUPTED = 130


def submit_command(
    target: str, path: Path, within: str | None, group: str | None, wait: bool | None, as_json: bool
) -> int:
    group = secrets.token_hex(4) if group is None else group
    if not re.fullmatch(r"\w[\w.:/@-]{0,99}", group):
        raise StepwiseError("A group's name has up to 100 letters, digits and . : / @ _ -, as in 'reviews-2026-03'.")
    submission, err = Submission(target, within, group), console(stderr=True)
    file = _checked_file(path, submission, InputKeys(imported(target)[1]), group)
    try:
        with _bar(err, transient=True, disable=not err.is_terminal) as bar:
            task = bar.add_task("queueing", total=file.count)
            ids = submission.send(_keyed(file.values(), group), lambda count: bar.advance(task, count))
    except KeyboardInterrupt:
        say(err, f"Some jobs may be queued. To queue the rest, submit again with --group {group}", wrap=False)
        return INTERRUPTED
    out, earlier = err if as_json else console(), len(ids) - submission.added
    also = f" {earlier:,} had been queued before." if earlier else ""
    say(out, f"Queued {counted(submission.added, 'job')} in group {group}.{also}", wrap=False)
    if as_json:
        print(json.dumps({"group": group, "queued": submission.added, "ids": ids}), flush=True)
    if advice := views.missing_worker(open_queue(), submission.graph):
        say(err, advice, wrap=False)
    status = _follow(out, err, submission.graph, group) if (err.is_terminal if wait is None else wait) else 0
    say(out, f"For the results: stepwise jobs export --group {group}", wrap=False)
    return status


def _checked_file(path: Path, submission: Submission, keys: InputKeys, group: str) -> InputFile:
    """Read the whole file once, so that nothing is queued unless all of it can be."""

    def check(value: Any) -> None:
        submission.check(value)
        keys.note(value)

    file = InputFile(path, keys.not_text, keys.integers)
    submission.check_repeats(_keyed(file.checked(check), group))
    guessed = [f"{path} is not UTF-8, and was read as Windows-1252. If that is wrong, cancel the jobs."]
    for warning in guessed * (file.encoding == "cp1252") + keys.warnings():
        say(console(stderr=True), f"warning: {warning}", wrap=False)
    return file


def _keyed(values: Iterable[Any], group: str) -> Iterator[KeyedInput]:
    return ((value, f"group {group} {number}") for number, value in enumerate(values))


def _follow(out: Console, err: Console, graph: str, group: str) -> int:
    database = open_queue()
    where = views.selected(database, graph=graph, group=group)
    try:
        with _bar(err) as bar:
            task = bar.add_task("")
            while True:
                counts = views.counts(database, where)
                total, ended = sum(counts.values()), sum(counts.get(status, 0) for status in ENDED)
                bar.update(task, total=total, completed=ended, description=tally(counts))
                if ended == total:
                    break
                time.sleep(POLL_S)
    except KeyboardInterrupt:
        say(out, f"The jobs go on. To stop them: stepwise jobs cancel --group {group}", wrap=False)
        return INTERRUPTED
    if "failed" in counts:
        say(out, f"For the errors: stepwise jobs list --group {group} --status failed", wrap=False)
    return int(counts.get("done", 0) < total)


def _bar(err: Console, **options: Any) -> Progress:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    return Progress(*columns, console=err, **options)
