import re
from pathlib import Path

import pytest
from langgraph.func import entrypoint, task
from rich.console import Console

import stepwise
from stepwise import plugins
from stepwise.report import advice
from stepwise.report.audit import audit
from stepwise.trace import recorder
from stepwise.trace.model import Needs
from stepwise.trace.outline import Answer, Question
from stepwise.trace.served import Served
from tests.analysis.traces import Run, after
from tests.report import planted
from tests.support.server import server
from tests.support.steps import ask, row, say

SLOW = {"slow": "a b c"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stepwise.toml").write_text("[prices.stand-in]\ninput = 2\noutput = 8\ncached = 0.2\n")
    return tmp_path


def recorded(make, runs=1, traffic=None, scope=None, **options):
    graph = stepwise.wrap(make().compile(), **options)
    with recorder.listen() as traces, stepwise.scope(**{"within": "30s"} if scope is None else scope):
        for number in range(runs):
            server.expect(**traffic or {})
            graph.invoke({"question": f"question {number}"})
    return traces


def line_at(site):
    file, line = site.rsplit(":", 1)
    return Path(file).read_text().splitlines()[int(line) - 1]


FAILING = {"failures": {"a": [500]}, **SLOW}
PLANTED = [
    ("independent-steps", planted.independent, {"mode": "observe", "traffic": SLOW}),
    ("held-calls", planted.held, {"traffic": SLOW}),
    ("repeated-read independent-steps", planted.repeated, {"mode": "observe", "traffic": SLOW}),
    ("repeated-read", planted.repeated_tool, {}),
    ("retries", planted.client_retries, {"traffic": FAILING}),
    ("retries", planted.step_retries, {"traffic": FAILING}),
    ("retries", planted.own_retries, {"traffic": FAILING}),
    ("fixed-decision", planted.fixed, {"runs": 20}),
    ("system-prompt", planted.long_system_prompt, {}),
    ("system-prompt cache-misses", planted.long_system_prompt, {"runs": 3}),
    ("growing-history", planted.growing, {}),
    ("unused-tools", planted.unused_tool, {"runs": 5}),
    ("changing-prefix", planted.changing_prefix, {"runs": 2}),
    ("far-away", planted.one_call, {"traffic": {"lag_s": 0.12}}),
    ("one-at-a-time", planted.one_call, {"runs": 3, "scope": {"latency": "background", "within": "1m"}}),
    ("one-at-a-time independent-steps", planted.single_embeddings, {"mode": "observe", "traffic": SLOW}),
    ("nobody-waits", planted.logged_inline, {}),
    ("nobody-waits", planted.summarised_inline, {}),
    ("no-budget", planted.clean, {"scope": {}}),
]


@pytest.mark.parametrize(("codes", "make", "how"), PLANTED, ids=[f"{c}-{m.__name__}" for c, m, _ in PLANTED])
def test_a_planted_fault_is_found_and_nothing_else(codes, make, how):
    # With no time from the server, a stall on a busy machine cannot pass for distance.
    found = audit(recorded(make, **how | {"traffic": {"lag_s": None} | how.get("traffic", {})}))
    assert {finding.code for finding in found} == set(codes.split())
    for finding in found:
        assert finding.evidence
        assert finding.fix
        assert re.search(r"(planted|steps)\.py:\d+$", finding.site)
        assert finding.code == "no-budget" or finding.saving_ms or finding.saving_usd


def test_single_embeddings_are_found_when_they_overlap_too():
    # Their saving is rightly none if the first happens to end last.
    [finding] = audit(recorded(planted.single_embeddings, traffic={"together": "a a a a a a", "lag_s": None}))
    assert finding.code == "one-at-a-time"
    assert finding.evidence.startswith("6 requests")


@pytest.mark.parametrize("mode", ["on", "observe"])
def test_a_clean_graph_has_no_finding(mode):
    assert audit(recorded(planted.clean, 21, {"lag_s": None}, mode=mode)) == []


def test_graphs_that_share_the_default_name_are_pointed_out():
    def said(traces):
        out = Console(record=True, width=200)
        advice.render(out, traces, audit(traces))
        return out.export_text()

    first, second = recorded(planted.clean, 2, scope={}), recorded(lambda: row(say("z")))
    assert "2 different graphs are called LangGraph" in said(first + second)
    assert "different graphs" not in said(first)
    assert '[budgets."LangGraph"]  # any unnamed graph' in said(first)


def test_what_stepwise_already_overlaps_or_merges_is_not_listed():
    assert audit(recorded(planted.independent, traffic={"together": "a b", "lag_s": None})) == []
    assert audit(recorded(planted.repeated, traffic={"lag_s": None})) == []


def test_a_write_made_twice_and_a_read_after_it_are_no_repeats():
    assert audit(recorded(planted.paid_twice, traffic={"lag_s": None})) == []


@pytest.mark.parametrize(
    ("request_line", "found"), [("POST api/search", 1), ("POST api/orders", 0), ("PUT api/query", 0)]
)
def test_a_post_is_a_read_only_at_a_search_service(request_line, found):
    run = Run()
    for start, repeats in ((0, None), (100, 2)):
        tool = run.add("tool", "t", run.step("tools", start, start + 100), start, start + 100, repeats=repeats)
        run.add("http", request_line, tool, start, start + 100)
    assert len(audit([run.trace])) == found


@pytest.mark.parametrize(("last", "codes"), [("user", ["held-calls"]), ("tool", [])])
def test_a_tool_is_not_to_be_moved_after_the_call_that_reports_it(last, codes):
    run = Run()
    run.add("tool", "pay", run.step("tools", 0, 100), 0, 100)
    outline = Question([(last, "done")]).outline()
    run.asking("agent", 100, 200, needs=Needs(since=3), needs_unheld=after(), held_at="app.py:3", outline=outline)
    assert [each.code for each in audit([run.trace])] == codes


def test_a_guard_is_neither_replaced_by_a_rule_nor_sent_to_the_background():
    assert audit(recorded(planted.guarded, traffic={"lag_s": None})) == []
    assert audit(recorded(planted.fixed, 20, {"lag_s": None}, gates=["step1"])) == []


def test_a_held_call_points_at_the_line_that_holds_it():
    (finding,) = audit(recorded(planted.held, traffic=SLOW | {"lag_s": None}))
    assert "/notes" in line_at(finding.site)


def far(**fields):
    run = Run(**fields.pop("run", {}))
    run.asking("reply", 0, 400, network_ms=210, host="far.example", **fields)
    return run.trace


def test_moving_closer_is_advised_only_where_a_person_waits_and_residency_allows(folder):
    assert [(each.code, each.saving_ms) for each in audit([far()])] == [("far-away", 200)]
    assert audit([far(run={"latency": "background"})]) == audit([far(latency="near_real_time")]) == []
    assert audit([far(regions=["eu"])]) == audit([far(regions=[])]) == []
    endpoint = '[endpoints.{}]\nkind = "openai"\nurl = "https://{}.example/v1"\nregion = "{}"\n'
    (folder / "stepwise.toml").write_text(endpoint.format("used", "far", "eu") + endpoint.format("ohio", "us", "us"))
    assert audit([far(regions=["eu"])]) == []
    (folder / "stepwise.toml").write_text(endpoint.format("paris", "near", "eu"))
    assert "paris" in audit([far(regions=["eu"])])[0].fix


def test_work_off_the_critical_path_saves_money_and_no_time():
    run = Run()
    run.asking("slow", 0, 500)
    quick = run.step("quick", 0, 300)
    run.add("model", "stand-in", quick, 0, 100, status="error", error="OutputParserException", input_tokens=1000)
    run.add("model", "stand-in", quick, 200, 300, input_tokens=1000)
    (finding,) = [each for each in audit([run.trace]) if each.code == "retries"]
    assert (finding.saving_ms, finding.saving_usd) == (0, pytest.approx(0.002))
    assert "200 ms in all" in finding.evidence


def test_a_saving_is_the_mean_over_all_runs_and_layers_come_in_order():
    traces = []
    for number in range(4):
        run = Run(within_ms=1e4)
        run.asking("small", 0, 100, retries=1, retry_ms=40, network_ms=120, host="far")
        run.asking("large", 100, 1000, retries=number == 0, retry_ms=800 * (number == 0))
        traces.append(run.trace)
    found = [(each.code, each.step, each.saving_ms) for each in audit(traces)]
    assert found == [("retries", "large", 200), ("retries", "small", 40), ("far-away", "small", 50)]


def test_a_system_prompts_tokens_are_a_share_of_those_that_the_provider_counted():
    run, question = Run(), Question([("system", "s" * 8000), ("user", "u" * 2000)])
    run.asking("reply", 0, 100, outline=question.outline(), input_tokens=1500)
    assert "About 1,200 tokens" in audit([run.trace])[0].evidence


def test_calls_that_queue_for_a_slot_are_not_told_to_overlap():
    run = Run()
    first = run.asking("one", 0, 200, needs=after())
    run.asking("two", 200, 300, needs=after())
    assert [each.code for each in audit([run.trace])] == ["independent-steps"]
    first.served = Served(held_ms=100)
    assert audit([run.trace]) == []


def test_a_poll_is_no_repeated_read():
    run = Run()
    step = run.step("wait", 0, 300)
    first = run.add("http", "GET jobs", step, 0, 100, site="app.py:3")
    run.add("http", "GET jobs", step, 200, 300, site="app.py:3", repeats=first.id)
    assert audit([run.trace]) == []


def test_a_guard_whose_answer_holds_the_next_call_is_waited_for():
    run = Run()
    guard = run.asking("moderate", 0, 100)
    run.trace.spans[0].gave = "nothing"
    reply = run.asking("reply", 100, 200, needs=after(guard))
    assert audit([run.trace]) == []
    reply.needs = None
    assert [each.code for each in audit([run.trace])] == ["nobody-waits"]


def test_what_a_workflow_returns_is_waited_for():
    @task
    def draft(question):
        return ask(f"a {question}")

    @entrypoint()
    def workflow(question):
        return ask(f"b {draft(question).result()}")

    server.expect(lag_s=None)
    with recorder.listen() as traces:
        stepwise.wrap(workflow).invoke("q")
    assert audit(traces) == []


def test_pooled_background_calls_are_not_one_at_a_time():
    run = Run(latency="background")
    for number in range(3):
        run.asking("label", number, number + 1, served=Served(pooled=3, tier="batch"))
    assert audit([run.trace]) == []


def test_another_tools_trace_is_audited_from_its_content_and_says_what_is_inferred():
    run = Run(mode="imported", source="OTLP")
    first = run.asking("summarise a", 0, 100)
    run.asking("summarise b", 100, 200, needs=Needs([], first.id))
    for start in (200, 250):
        step = run.step("find", start, start + 50)
        run.add("retrieval", "docs", step, start, start + 50, content={"input": "refunds", "output": "30 days"})
    independent, repeated = audit([run.trace])
    assert (independent.saving_ms, repeated.code, repeated.saving_ms) == (100, "repeated-read", 50)
    assert "inferred" in independent.evidence


def decided(pairs, *, content=False):
    traces = []
    for prompt, answer in pairs:
        run, question = Run(), Question([("user", prompt)])
        stored = question.content(Answer(answer)) if content else None
        run.asking("route", 0, 100, outline=question.outline(Answer(answer)), content=stored)
        traces.append(run.trace)
    return [each for each in audit(traces) if each.code == "fixed-decision"]


def cases(count, answer, text="Is this about billing? Case {}"):
    return [(text.format(number), answer) for number in range(count)]


def test_a_rule_comes_with_its_count_and_bound():
    (finding,) = decided(cases(300, "Yes."), content=True)
    assert "All 300 calls" in finding.evidence
    assert "under 1.0%" in finding.evidence
    assert 'answer = "Yes."' in finding.fix


def test_few_or_equal_inputs_or_one_dissent_make_no_rule():
    assert decided(cases(19, "yes")) == decided([("The same question", "yes")] * 50) == []
    assert (
        decided([*cases(30, "yes", "Is this about billing? Case {:02}"), ("Is this about billing? Case xx", "no")])
        == []
    )


def test_a_condition_picks_out_the_calls_that_agree():
    mixed = [(f"Pick a team for ticket {number:04}", f"team {number % 3}") for number in range(60)]
    (by_opening,) = decided([*mixed, *cases(40, "no", "Is the customer angry in ticket {:04}?")])
    assert "All 40 calls" in by_opening.evidence
    refunds = cases(60, "billing", "Pick a team for ticket {} refund")
    mixed = [(prompt + " about something", answer) for prompt, answer in mixed] + [(p[:-2], a) for p, a in mixed]
    assert decided(mixed + refunds) == []
    (by_word,) = decided(mixed + refunds, content=True)
    assert 'when.contains = "refund"' in by_word.fix


def keyed(pairs, key):
    for prompt, answer in pairs:
        run = Run()
        run.asking("route", 0, 100, outline=Question([("user", prompt)]).outline(Answer(answer)).keyed(key))
        yield run.trace


def test_answers_are_compared_within_each_process():
    (finding,) = audit([*keyed(cases(25, "yes"), b"one"), *keyed(cases(20, "yes"), b"two")])
    assert "All 25 calls" in finding.evidence
    assert audit([*keyed(cases(25, "yes"), b"one"), *keyed([*cases(1, "yes"), ("Other", "no")], b"two")]) == []


def test_runs_that_each_had_a_process_are_told_which_setting_compares_them():
    traces = [trace for pair in cases(25, "yes") for trace in keyed([pair], pair[0].encode())]
    (note,) = advice.notes(traces)
    assert "digest_key" in note
    assert audit(traces) == advice.notes([*keyed(cases(25, "yes"), b"one")]) == []


def test_a_credential_in_an_answer_is_not_printed():
    (finding,) = decided(cases(20, "sk-" + "a1" * 12), content=True)
    assert "sk-" not in finding.fix + finding.message
    assert "answer_digest" in finding.fix


def test_the_built_in_findings_arrive_by_the_plugins_hook():
    assert [each.code for each in plugins.findings([far()])] == ["far-away"]


def test_each_saving_says_whether_it_is_of_one_run_or_the_mean_of_many():
    def said(draw, *lengths):
        runs = [Run(mode="observe") for _ in lengths]
        for run, ms in zip(runs, lengths, strict=True):
            run.asking("a", 0, ms, needs=after())
            run.asking("b", ms, 2 * ms, needs=after())
        draw(out := Console(record=True, width=200), traces := [run.trace for run in runs], audit(traces))
        return out.export_text()

    assert "Saves about 100 ms in this run." in said(lambda out, _, found: advice.draw_first(out, found, 1), 100)
    assert "100 ms in this run" in said(advice.render, 100)
    assert "200 ms on average over 2 runs" in said(advice.render, 100, 300)


MODELS = """
from langchain_openai import ChatOpenAI
shared = ChatOpenAI().bind_tools([])
chain = prompt | ChatOpenAI() | save
heard = ChatOpenAI(callbacks=[keep])
"""


@pytest.mark.parametrize(
    ("body", "reported"),
    [
        ("shared.invoke(f'{state}')  # call", True),
        ("notes = (await shared.ainvoke([HumanMessage(str(state))])).content  # call", True),
        ("notes = shared.invoke(state)  # call\n    return lambda: notes", False),
        ("global notes\n    notes = shared.invoke(state)  # call", False),
        ("return shared.invoke(state)  # call", False),
        ("chain.invoke(state)  # call", False),
        ("heard.invoke(state)  # call", False),
        ("shared.invoke(state, config)  # call", False),
        ("shared.invoke(chain.invoke(state))  # call", False),
        ("if chain.invoke(state): shared.invoke(state)  # call", False),
        ("shared = chain\n    shared.invoke(state)  # call", False),
        ("try:\n        shared.invoke(state)  # call\n    except OSError:\n        return None", False),
    ],
)
def test_an_answer_that_is_thrown_away_in_a_step_is_reported_only_where_that_is_certain(folder, body, reported):
    (folder / "models.py").write_text(MODELS)
    source = f"from models import chain, heard, shared\nasync def step(state):\n    {body}\n"
    (file := folder / "app.py").write_text(source)
    run = Run()
    line = source[: source.index("# call")].count("\n") + 1
    call = run.asking("step", 0, 100, site=f"{file}:{line}")

    def found(ran_after_s):
        run.trace.started_at = file.stat().st_mtime + ran_after_s
        return [(each.site, each.saving_ms) for each in audit([run.trace]) if each.code == "unused-answer"]

    assert found(1) == [(call.site, 100)] * reported
    assert found(-1) == []  # the file was edited since
    call.first_token_ms = 10
    assert found(1) == []  # its tokens may have reached the caller
