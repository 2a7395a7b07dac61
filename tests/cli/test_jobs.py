"""`stepwise submit` and `stepwise jobs`, called in this process."""

import csv
import io
import json
import tracemalloc
from typing import TypedDict

import pytest
from langgraph.graph import StateGraph
from typer.testing import CliRunner

from stepwise import StepwiseError
from stepwise.cli.app import app
from stepwise.cli.jobs import inputs
from stepwise.cli.jobs.input_keys import InputKeys
from stepwise.jobs.client import open_queue
from stepwise.jobs.queue import JobLease, Queue
from stepwise.jobs.serialiser import Serialiser
from tests.jobs.support import target

GRAPH = target("instant")
CLEAN = '{"text": "caf\u00e9"}\n{"text": "one\u2028line"}\n'


def run(*arguments, code=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


@pytest.fixture
def submit(tmp_path):
    def submit(data, *options, **expected):
        (path := tmp_path / "inputs.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        return json.loads(run("submit", GRAPH, path, "--json", *options, **expected))

    return submit


def exported(*options):
    return [json.loads(line) for line in run("jobs", "export", *options).splitlines()]


def finish(id, result):
    Queue(open_queue()).finish(JobLease(id, 0), Serialiser().pack(result))


def test_a_file_reads_the_same_however_it_was_saved(submit):
    ids = submit(CLEAN, "--group", "g")["ids"]
    spaced = "\n \n" + CLEAN.replace("\n", "\n\n")
    for data in ("\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), spaced, CLEAN.strip(), CLEAN.encode("utf-16")):
        assert submit(data, "--group", "g") == {"group": "g", "queued": 0, "ids": ids}
    assert [job["input"]["text"] for job in exported()] == ["caf\u00e9", "one\u2028line"]
    assert submit(CLEAN + "{}", "--group", "g")["queued"] == 1


def test_a_bad_line_is_named_before_anything_is_queued(submit, monkeypatch):
    problems = {
        '{}\n\n{"text": }\n{}\n[': r"line 3: This is not valid JSON.*column 10.*Other bad lines: 5\. Nothing",
        '{}\r\n{"text": NaN}': r"line 2: .*input\['text'\] is nan",
        "{}\n[{}]": "line 2: The input is of type list",
        "[" * 100_000: "line 1: .*too deeply",
        b'{}\n{"text": "caf\xe9"}': "line 2: This is not UTF-8",
        "\n\n": "has no inputs",
        "{}\n" * 101: "limit of 100 inputs",
    }
    monkeypatch.setattr(inputs, "MAX_INPUTS", 100)
    for data, message in problems.items():
        with pytest.raises(StepwiseError, match=message):
            submit(data)
    assert not exported()


TABLE = 'text,out\n"caf\u00e9, ""noir""\nplease",[1]\n007,\n'


@pytest.mark.parametrize(
    "data",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("\n", "\r").encode("cp1252"),
        ("sep=;\n" + TABLE.replace(",o", ";o").replace(",[", ";[").replace("7,", "7;")).encode(),
        TABLE.replace(",o", "\to").replace(",[", "\t[").replace("7,", "7\t").encode("utf-16"),
        (TABLE.replace("out\n", " out ,\n") + ",,\n\n").encode(),
        b'out, text\n[1], "caf\xc3\xa9, ""noir""\nplease"\n, 007\n',
    ],
    ids=["plain", "bom", "windows", "semicolons", "unicode text", "empty rows and columns", "typed with spaces"],
)
def test_csv_reads_the_same_however_a_spreadsheet_saved_it(tmp_path, data):
    (path := tmp_path / "inputs.csv").write_bytes(data)
    run("submit", GRAPH, path)
    assert [job["input"] for job in exported()] == [{"text": 'caf\u00e9, "noir"\nplease', "out": [1]}, {"text": "007"}]


def test_a_bad_csv_row_is_named_before_anything_is_queued(tmp_path):
    problems = {
        "text\na\nb,c": "line 3: A cell is in a column with no name",
        "text,out\na,one": "line 2: The graph's 'out' is not text",
        'text\na\n"b': "line 3: This is not valid CSV",
        "\nsep=;\n\ntext\na\nb;c": "line 6: A cell is in a column with no name",
        'sep=;\ntext\na\n"b': "line 4: This is not valid CSV",
        "text,text\na,b": "two columns named 'text'",
        "text\n": "has no inputs",
    }
    for data, message in problems.items():
        (path := tmp_path / "inputs.csv").write_text(data)
        with pytest.raises(StepwiseError, match=message):
            run("submit", GRAPH, path)
    assert not exported()


class Order(TypedDict):
    count: int | None
    price: float


def test_a_point_that_may_group_thousands_is_not_guessed_at(tmp_path):
    keys = InputKeys(StateGraph(Order).add_node("a", print).set_entry_point("a").compile())

    def read(data):
        (path := tmp_path / "inputs.csv").write_text(data)
        return list(inputs.InputFile(path, keys.not_text, keys.integers).checked(len))

    assert read("count,price\n1250,1.250") == read("count;price\n1250;1.2500") == [{"count": 1250, "price": 1.25}]
    for data in ("count,price\n1.250,2", "count;price\n2;1.250"):
        with pytest.raises(StepwiseError, match=r"line 2: The 1\.250 in .* Write 1250 or 1\.2500\."):
            read(data)


def test_a_key_that_the_graph_lacks_is_warned_of(tmp_path):
    (path := tmp_path / "inputs.jsonl").write_text('{"Text": "a"}\n{"Text": "b", "file": ""}')
    warned = CliRunner().invoke(app, ["submit", GRAPH, str(path)]).stderr
    assert warned.count("warning") == 1 and "'Text', so that is ignored in 2 inputs. Did you mean 'text'?" in warned


def test_a_file_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "inputs.jsonl").write_text((json.dumps({"text": "x" * 10_000}) + "\n") * 1000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in inputs.InputFile(path, ()).checked(len)) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


def test_a_group_refuses_other_inputs(submit):
    submit(CLEAN, "--group", "g")
    with pytest.raises(StepwiseError, match="Input 1 of group g was submitted before"):
        submit('{"text": "new"}\n' + CLEAN, "--group", "g")
    assert len(exported()) == 2


def test_jobs_are_listed_cancelled_retried_and_removed(submit):
    first, second = submit(CLEAN, "--group", "g")["ids"]
    submit("{}")
    finish(first, {"out": "\x1b[31mred"})
    listing = run("jobs")
    assert "3 jobs: 2 queued, 1 done." in listing and f"stepwise worker {GRAPH}" in listing
    assert "\x1b" not in run("jobs", "inspect", first) and "red" in run("jobs", "inspect", first)
    with pytest.raises(StepwiseError, match="Say which jobs"):
        run("jobs", "cancel")
    assert "Cancelled: 1 of 2 jobs." in run("jobs", "cancel", "--group", "g")
    assert json.loads(run("jobs", "list", "--group", "g", "--json"))["counts"] == {"done": 1, "cancelled": 1}
    run("jobs", "retry", first, code=1)
    run("jobs", "retry", second)
    assert json.loads(run("jobs", "inspect", second, "--json"))["status"] == "queued"
    run("jobs", "remove", "--graph", GRAPH)
    assert [job["status"] for job in exported()] == ["queued", "queued"]


def test_waiting_ends_with_the_jobs_and_says_whether_all_are_done(submit):
    first, second = submit(CLEAN, "--group", "g")["ids"]
    finish(first, {})
    run("jobs", "cancel", second)
    submit(CLEAN, "--group", "g", "--wait", code=1)
    run("jobs", "retry", second)
    Queue(open_queue()).finish(JobLease(second, 2), Serialiser().pack({}))
    submit(CLEAN, "--group", "g", "--wait")


def test_exported_text_stays_text_in_a_spreadsheet(submit):
    risky = ["=1+1", "+1", "-2+3", "@SUM(A1)", " =cmd", "\t=1", "007", "1/2", "1e5", "TRUE", "'quoted"]
    plain = ['a, "b"\nc', "caf\u00e9", "3 apples"]
    ids = submit("\n".join(json.dumps({"text": text}) for text in risky + plain))["ids"]
    finish(ids[0], {"=key": -5, "out": ["=1"], "shown": "\x1b[2J"})
    text = run("jobs", "export", "--format", "csv")
    assert text[0] == "\ufeff"
    rows = list(csv.DictReader(io.StringIO(text[1:])))
    assert [row["input.text"] for row in rows] == [*(f"'{each}" for each in risky), *plain]
    assert [rows[0][f"result.{key}"] for key in ("=key", "out", "shown")] == ["-5", '["=1"]', "\\x1b[2J"]


def test_a_worker_needs_to_be_told_its_graphs():
    with pytest.raises(StepwiseError, match="only the graphs that you allow"):
        run("worker")
