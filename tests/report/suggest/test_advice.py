"""Suggestions from traces built by hand, the rule on what is offered, and the edits to stepwise.toml."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import typer

from stepwise import StepwiseError
from stepwise.cli.app import app
from stepwise.report.audit import audit
from stepwise.report.audit.graph_runs import MAX_REPLAYS
from stepwise.report.suggest import suggest
from stepwise.report.suggest.accepting import accept
from stepwise.report.suggest.suggestion import Suggestion
from stepwise.settings import options
from stepwise.trace import rehearsals, store
from stepwise.trace.decisions import offers
from stepwise.trace.decisions.learner import WOULD_LEARN
from stepwise.trace.decisions.scout import HTTP_UNDECLARED, OUT_OF_TIME
from stepwise.trace.model import Needs
from stepwise.trace.outline import Outline
from stepwise.trace.served import Served
from tests.analysis.traces import Run, observed

PRICES = "GET https://shop.example.com/prices/*"
TOKENS = {"input_tokens": 1000, "output_tokens": 100}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def advice(*runs, **settings):
    return suggest([replace(run.trace, id=f"{number:08}") for number, run in enumerate(runs)], options.load(**settings))


def shopping():
    """A model call (200 ms), and then two requests (100 ms each) that need nothing of it."""
    run = Run()
    run.asking("think", 0, 200)
    step = run.step("price", 200, 400)
    for start in (200, 300):
        run.add("http", "GET shop.example.com/prices/*", step, start, start + 100, pattern=PRICES)
    return run


@pytest.fixture
def rehearsed(home):
    """The kept sample of format 1, as the rehearsal of `shopping`."""
    (home / "rehearsals").mkdir()
    file = home / "rehearsals" / f"{rehearsals.RunShape(shopping().trace).name}.v1.json"
    return Path(shutil.copy(Path(__file__).with_name("rehearsal-1.json"), file))


def test_the_saving_is_that_of_a_replay(rehearsed):
    (found,) = advice(shopping(), shopping()).suggestions
    assert (found.value, found.saving_ms) == (PRICES, 200)
    assert advice(shopping(), read_only=["GET https://shop.example.com/*"]).suggestions == []
    rehearsed.write_text("{")
    found = advice(shopping())
    assert found.suggestions == [] and "could not be tried" in found.notes[0]


def test_the_saving_allows_for_the_scouts_own_time(rehearsed, home):
    shape = rehearsals.RunShape(shopping().trace)
    rehearsals.save(home, shape, replace(rehearsals.load(home, shape), step_ms=130))
    assert [each.saving_ms for each in advice(shopping()).suggestions] == [170]


def test_a_run_made_by_compare_is_not_traffic(rehearsed):
    compared = shopping()
    compared.trace.measured_saving_ms, compared.trace.speculate = 0.0, True
    found = advice(shopping(), shopping(), compared)
    assert (found.runs, found.notes) == (2, [found.notes[0]]) and "`stepwise compare`" in found.notes[0]
    assert "2 of 2 runs" in found.suggestions[0].evidence


def test_nothing_is_promised_from_runs_that_the_scout_could_not_observe_to_their_end(rehearsed):
    run = shopping()
    run.trace.mode, run.trace.scout_ms = "observe", 500
    assert advice(run).suggestions
    run.trace.decisions.append(OUT_OF_TIME.at("price"))
    assert advice(run).suggestions == [] and "is unknown" in advice(run).notes[0]


def test_a_guess_is_not_credited_with_what_went_early_without_one_in_any_run(home):
    late, early = Run(), Run()
    for run in (late, early):
        first = run.asking("one", 0, 100)
    second = late.asking("two", 100, 200)
    early.asking("two", 100, 101, (1, 101), how="early", needs=Needs())
    shape = rehearsals.RunShape(late.trace)
    variants = [
        rehearsals.Variant([], guessing, shape.stored({second.id: Needs([] if guessing else [first.id])}))
        for guessing in (False, True)
    ]
    rehearsals.save(home, shape, rehearsals.Rehearsal(1, "", [], variants))
    assert [each.id for each in advice(late, late).suggestions] == ["speculate"]
    assert advice(late, late, early).suggestions == []


def test_nor_with_what_observe_mode_found_could_go_without_one_in_any_sampled_run(home):
    unsampled, sampled, held = (Run(mode="observe") for _ in range(3))
    for run in (unsampled, sampled, held):
        first, second = run.asking("one", 0, 100), run.asking("two", 100, 200)
    sampled.trace.scout_ms, sampled.trace.spans[-1].needs = 5, Needs()
    held.trace.scout_ms, held.trace.spans[-1].needs = 5, Needs([], since=second.parent)
    shape = rehearsals.RunShape(sampled.trace)
    plain = rehearsals.Variant([], False, shape.stored({second.id: Needs([first.id])}))
    guessing = rehearsals.Variant([], True, shape.stored({second.id: Needs()}))
    rehearsals.save(home, shape, rehearsals.Rehearsal(1, "", [], [plain, guessing]))
    assert [each.id for each in advice(held, unsampled).suggestions] == ["speculate"]
    found = advice(sampled, held, *[unsampled] * MAX_REPLAYS)
    assert found.suggestions == [] and "alone saves 100 ms" in found.notes[0]


def test_a_pattern_answers_for_every_request_that_it_would_match(rehearsed):
    other = Run(graph="another")
    other.add("http", "GET", other.step("stop", 0, 10), 0, 10, pattern="GET https://shop.example.com/prices/*/reset")
    found = advice(shopping(), other)
    assert found.suggestions == [] and "/reset, which it matches, names an action" in str(found.withheld)


@pytest.mark.parametrize(
    ("name", "acts"),
    [
        ("app.issue_refund", True),
        ("app.Mailer.sendMail", True),
        ("app.get_or_create_user", True),
        ("GET https://api.example.com/bot/sendMessage?*", True),
        ("app.get_refund_policy", False),
        ("payments.settings", False),
        ("GET https://pay.example.com/orders/*", False),
    ],
)
def test_a_name_that_says_it_acts(name, acts):
    assert offers.names_an_action(name) == acts


@pytest.mark.parametrize("call", [{}, {"status": "error", "error": "ValidationError"}])
def test_speculate_is_withheld_once_a_guard_has_stopped_a_run(call):
    (found,) = advice(observed(), observed()).suggestions
    assert (found.id, found.saving_ms) == ("speculate", 100)
    stopped = Run(status="error", started_at=0)
    stopped.add("model", "m", stopped.step("left", 0, 100, status="error"), 0, 100, **call)
    found = advice(*[observed()] * 9, stopped)
    assert (found.suggestions, found.withheld[0].subject) == ([], "speculate")


def through(*steps, gate=None):
    run = Run()
    for number, name in enumerate(steps):
        step = run.step(name, 100 * number, 100 * number + 100, guard=name == gate)
        run.add("model", "m", step, step.start_ms, step.end_ms)
    return run


@pytest.mark.parametrize(
    ("short", "long", "gate", "withheld"),
    [
        ("guard", "guard classify reply", None, True),
        ("guard", "guard classify reply", "guard", False),
        ("agent", "agent search agent", None, False),
        ("classify reply", "classify reply title", None, False),
    ],
    ids=["a guard", "a gate", "a loop", "an optional last step"],
)
def test_or_has_routed_one_to_its_end(short, long, gate, withheld):
    found = advice(*(through(*steps.split(), gate=gate) for steps in (long, short, long)))
    assert ["`gates`" in each.reason for each in found.withheld] == [True] * withheld


@pytest.mark.parametrize("met", [True, False])
def test_a_guess_is_not_taken_to_pass_a_request_that_the_rehearsal_never_met(home, met):
    run = Run()
    request = run.add("http", "GET", run.step("price", 0, 100), 0, 100, pattern=PRICES)
    answer = run.asking("think", 100, 300)
    shape = rehearsals.RunShape(run.trace)
    needs = shape.stored({span.id: Needs([]) for span in [answer, *[request] * met]})
    rehearsals.save(home, shape, rehearsals.Rehearsal(1, "", [], [rehearsals.Variant([], True, needs)]))
    assert [each.id for each in advice(run, run).suggestions] == ["speculate"] * met


def test_a_guess_that_needs_a_reply_is_offered_only_with_that_request(home):
    run = Run()
    step = run.step("price", 0, 200)
    first = run.add("http", "GET", step, 0, 100, pattern=PRICES)
    second = run.add("http", "GET", step, 100, 200, pattern="GET https://shop.example.com/stock/*")
    answer = run.asking("think", 200, 400)
    shape = rehearsals.RunShape(run.trace)
    needs = shape.stored({first.id: Needs([]), second.id: Needs([]), answer.id: Needs([first.id])})
    rehearsals.save(home, shape, rehearsals.Rehearsal(1, "", [], [rehearsals.Variant([], True, needs)]))
    assert [(each.value, each.saving_ms) for each in advice(run, run).chosen(["speculate"])] == [
        (PRICES, 100),
        (True, 100),
    ]


def test_a_refusal_to_accept_speculate_says_that_the_latest_run_used_it():
    tried = observed()
    tried.trace.speculate = True
    with pytest.raises(StepwiseError, match="add `speculate = true`"):
        advice(observed(), tried).chosen(["speculate"])


def test_the_fix_for_a_shared_line_has_each_of_its_patterns_that_may_be_offered():
    run, orders = Run(), "GET https://shop.example.com/orders/*"
    step = run.step("load", 0, 100)
    for pattern in (orders, PRICES, "GET https://shop.example.com/refund/*"):
        run.add("http", "GET", step, 0, 100, pattern=pattern, site="app.py:1")
    run.trace.decisions.append(replace(HTTP_UNDECLARED.filled(method="GET").at("load"), site="app.py:1"))
    (shown,) = offers.Vetoes([run.trace]).decisions(run.trace)
    assert f'read_only=["{orders}", "{PRICES}"]' in shown.fix


@pytest.mark.parametrize(("wrong", "offered"), [(0, [("learn", "right", 250)]), (2, [])])
def test_learn_is_offered_for_a_step_whose_requests_were_learnt_right(wrong, offered):
    run = observed()
    run.trace.decisions.append(WOULD_LEARN.filled(step="right", right=3, wrong=wrong, saving_ms=250).at("right"))
    assert [(each.setting, each.value, each.saving_ms) for each in advice(run).suggestions] == offered


@pytest.mark.parametrize(
    ("method", "resumed", "named"), [("GET", False, True), ("POST", False, False), ("GET", True, False)]
)
def test_a_tool_is_named_only_if_it_neither_wrote_nor_waited_for_approval(method, resumed, named):
    run = Run(resumed=resumed)
    run.asking("model", 0, 100)
    step = run.step("tools", 100, 300)
    for start, repeats in ((100, None), (200, 4)):
        tool = run.add("tool", "order_status", step, start, start + 100, repeats=repeats)
        run.add("http", f"{method} shop.example.com/query", tool, start, start + 100)
    (repeated,) = (finding for finding in audit([run.trace]) if finding.code == "repeated-read")
    assert ("order_status" in str(advice(run).notes), "read_only" in repeated.fix) == (named, named)


@pytest.mark.parametrize(("called", "named"), [(["order_status"], True), ([], False)])
def test_and_only_if_a_model_asks_for_it(called, named):
    run = Run()
    run.add("model", "m", run.step("model", 0, 100), 0, 100, outline=Outline(called=called))
    tool = run.add("tool", "order_status", run.step("tools", 100, 300), 100, 300)
    run.add("http", "GET shop.example.com/query", tool, 100, 300)
    assert ("order_status" in str(advice(run).notes)) == named


def test_a_route_is_offered_only_to_an_endpoint_seen_to_serve_the_same_model_faster():
    def run(model):
        made = Run()
        made.asking("title", 0, 500, host="far.example.com", **TOKENS)
        made.asking("draft", 500, 600, served=Served(endpoint="near", model=model), **TOKENS)
        return made

    endpoints = {"near": {"kind": "openai", "url": "http://127.0.0.1:1/v1"}}
    (found,) = advice(*[run("m")] * 3, endpoints=endpoints).suggestions
    assert (found.value, found.saving_ms) == ({"steps": ["title"], "models": ["m"], "interactive": ["near"]}, 400)
    accept([found])
    assert advice(*[run("m")] * 3, endpoints=endpoints).suggestions == []
    options.FILE.unlink()
    assert advice(*[run("smaller")] * 3, endpoints=endpoints).suggestions == []


@pytest.mark.parametrize(("apart_s", "fields", "offered"), [(0.01, {}, 1), (0.5, {}, 0), (0.01, {"thread": "t"}, 0)])
def test_the_background_class_is_offered_for_runs_that_come_in_bulk(apart_s, fields, offered):
    runs = [Run(started_at=1.76e9 + number * apart_s, **fields) for number in range(12)]
    for run in runs:
        run.asking("label", 0, 100, host="api.openai.com", provider="openai", **TOKENS).name = "gpt-4o-mini"
    found = advice(*runs).suggestions
    assert [each.saving_usd for each in found] == [pytest.approx((1000 * 0.15 + 100 * 0.6) / 2e6)] * offered
    accept(found)
    assert ("g" in options.load().graphs) == bool(offered)


def offer(setting, value):
    return Suggestion(setting=setting, value=value, graph="g", saving_ms=1, evidence="", risk="")


@pytest.mark.parametrize(
    "saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["unix", "windows"]
)
def test_accepting_keeps_all_else_in_the_file(saved):
    before = '# Ours\nread_only = [\n  "app.rows",  # checked\n]\nlearn = false\n\n[graphs.g]  # Größe\nwithin = "5s"\n'
    options.FILE.write_bytes(saved(before).encode())
    latency = {"g": {"latency": "background"}}
    accept([offer("read_only", PRICES), offer("speculate", True), offer("learn", "a"), offer("graphs", latency)])
    settings, after = options.load(), options.FILE.read_bytes().decode()
    assert (settings.read_only, settings.speculate, settings.learn) == (("app.rows", PRICES), True, ("a",))
    assert settings.graphs["g"].terms.keys() == {"latency", "within"}
    assert all(saved(line).lstrip("\ufeff") in after for line in before.splitlines(True) if "learn" not in line)
    assert after == saved(after.lstrip("\ufeff").replace("\r\n", "\n"))


def test_accepting_extends_names_in_one_string_and_warns_of_a_variable(monkeypatch):
    options.FILE.write_text('harmless = "app.a, app.b"')
    monkeypatch.setenv("STEPWISE_HARMLESS", "app.d")
    assert "STEPWISE_HARMLESS is set" in accept([offer("harmless", "app.c")])[0]
    monkeypatch.delenv("STEPWISE_HARMLESS")
    assert options.load().harmless == ("app.a", "app.b", "app.c")


@pytest.fixture
def stored(rehearsed):
    store.save(shopping().trace, options.load())
    assert store.flush(60)


@pytest.mark.parametrize(
    ("terminal", "answer", "declared"), [(True, True, (PRICES,)), (True, False, ()), (False, True, ())]
)
def test_only_a_person_at_a_terminal_is_asked(stored, monkeypatch, capsys, terminal, answer, declared):
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: terminal)
    monkeypatch.setattr(typer, "confirm", lambda question: answer)
    app(["suggest"], standalone_mode=False)
    assert options.load().read_only == declared
    assert "200 ms" in capsys.readouterr().out


def test_an_unknown_id_changes_nothing(stored):
    with pytest.raises(StepwiseError, match="These are: read_only-"):
        app(["suggest", "--accept", "speculate"], standalone_mode=False)
    assert not options.FILE.exists()
