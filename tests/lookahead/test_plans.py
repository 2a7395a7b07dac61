"""Later runs follow a kept plan and make no pass, and never follow one after something that it assumed has changed."""

import datetime
import os
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from functools import lru_cache
from unittest import mock

import pytest
import requests
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import MessagesState
from langgraph.runtime import Runtime

import stepwise
from stepwise.calls.execute import Execution
from stepwise.lookahead.governor import GOVERNOR, Costs
from stepwise.lookahead.plans.following import Follower
from stepwise.lookahead.simulate.passes import Simulator
from tests.support.harness import check_requests, each, two_ways
from tests.support.steps import aask, ask, chat, graph_of, library, llm, look, row, say, search, search_url, write
from tests.support.twelve import twelve_steps
from tests.support.watching import GIVEN, watch

pytestmark = pytest.mark.usefixtures("declared_searches")
THIS = sys.modules[__name__]
GREETING, AUDITED = "hello", False


@pytest.fixture
def passes(monkeypatch):
    """One item for each pass that the scout begins over a real run."""
    begun, evaluator = [], Simulator.evaluator
    monkeypatch.setattr(Simulator, "evaluator", lambda *given: (begun.append(1), evaluator(*given))[1])
    return begun


def question(text):
    return GIVEN | {"question": text}


def taught(make, way="invoke", given=question, config=lambda text: None, call=lambda text: None):
    """Two runs, after which there is a plan. `make` gives the wrapped graph for a run."""
    for text in "first", "second":
        assert watch(make(), way, given(text), config(text), call=call(text), unhurried=True).error is None


def planned(builder, way="invoke", **lesson):
    graph = stepwise.wrap(builder.compile())
    taught(lambda: graph, way, **lesson)
    return graph


def check_as_plain(builder, graph, way="invoke", given=None, config=None, call=None, **controls):
    given = given or question("third")
    plain = watch(builder.compile(), way, given, config, call=call, failures=controls.get("failures"))
    seen = watch(graph, way, given, config, call=call, **controls)
    assert (seen.results, repr(seen.error), seen.traffic.notes) == (
        plain.results,
        repr(plain.error),
        plain.traffic.notes,
    )
    check_requests(plain.traffic, seen.traffic, 0)
    assert all(meeting.met for meeting in seen.traffic.meetings)
    return seen


def test_a_plan_is_soon_made_again_when_one_input_after_another_turns_out_to_vary(passes):
    graph = stepwise.wrap(row(say("a"), say("b")).compile())
    for text, item in ["11", "11", "21", "32"]:
        watch(graph, "invoke", question(text) | {"c": item}, unhurried=True)
    passes.clear()
    assert watch(graph, "invoke", question("4") | {"c": "3"}, together="a b").traffic.meetings[0].met
    assert not passes


def test_twelve_steps_overlap_with_no_pass(way, passes):
    graph = planned(twelve_steps(), way)
    passes.clear()
    waves = ["intent tone", "account orders billing policy history", "refund risk recap", "reply audit"]
    seen = check_as_plain(twelve_steps(), graph, way, together=waves)
    assert not passes
    by_id = {span.id: span for span in seen.traces[0].spans}
    needed = [[by_id[number].kind for number in span.needs.after] for span in seen.spans("model")]
    assert needed[:2] == [["http"]] * 2 and all("http" in kinds for kinds in needed)


def awaiting(key):
    async def step(state):
        return {key: await aask(f"{key} {state['question']}")}

    return step


@pytest.mark.parametrize(("way", "step"), [("invoke", say), ("ainvoke", awaiting)])
def test_the_real_runs_call_has_a_head_start_on_a_wide_plan(way, step, passes, monkeypatch):
    labels = "abcdef"
    builder = row(*map(step, labels))
    graph, fill_in, filled = planned(builder, way), Follower._fill_in, []

    def noting(follower, call):
        filled.append({frame.name for frame in traceback.extract_stack()} & {"superstep_began", "call_began"})
        fill_in(follower, call)

    monkeypatch.setattr(Follower, "_fill_in", noting)
    passes.clear()
    seen = check_as_plain(builder, graph, way, together=" ".join(labels))
    assert {decision.code for decision in seen.traces[0].decisions} == {"early", "planned"}
    assert [(span.needs.after, span.unsure) for span in seen.spans("model")] == [([], False)] * 6
    assert filled == [{"superstep_began"}, *[set()] * 5] and not passes


def test_the_scout_takes_over_at_once_if_the_plan_is_left_after_that_head_start():
    def lists_items(state):
        lines = []
        for number, item in enumerate(state["items"]):
            lines.append(f"{number}. {item}")
        return {"b": ask(f"b {lines}")}

    builder = row(say("a"), lists_items, *map(say, "cdef"))
    graph = planned(builder, given=lambda text: {"question": text, "items": [text]})
    too_many_for_a_formula = {"question": "third", "items": [*map(str, range(300))]}
    check_as_plain(builder, graph, given=too_many_for_a_formula, together="a b c d e f")


def test_an_answer_that_is_copied_but_has_not_ended_is_left_for_later(monkeypatch):
    builder = row(say("a"), say("b"), say("c", "a"))
    graph, record_end, filled = planned(builder), Execution._record_end, threading.Event()

    def in_turn(execution, error):
        """The early call stops between the two, until the plan has gone on from the real run's answer."""
        if execution.entry.early and not filled.is_set():
            copied.set()
            assert filled.wait(30)
        elif not filled.is_set():
            assert copied.wait(30)
        record_end(execution, error)

    copied, fill = threading.Event(), Follower._fill

    def noted(follower, **which):
        fill(follower, **which)
        if copied.is_set():
            filled.set()

    monkeypatch.setattr(Execution, "_record_end", in_turn)
    monkeypatch.setattr(Follower, "_fill", noted)
    check_as_plain(builder, graph, together="a b")


PROMPT = ChatPromptTemplate([("user", "{label} on {topic}")])
CHAIN = PROMPT | llm | StrOutputParser()


def joined(documents):
    return "\n".join(document.page_content for document in documents if document.page_content)


def a_chain(state):
    return {"b": CHAIN.invoke({"label": "b", "topic": state["question"].upper()})}


def a_helper_on_documents(state):
    return {"b": ask(f"b {joined(library.invoke('find ' + state['question']))}")}


def a_loop_that_builds_text(state):
    text = "b"
    for number, hit in enumerate(search(f"find {state['question']}")):
        text += f" {number}: {hit}"
    return {"b": ask(text)}


def unpacking(state):
    head, *rest = ask(f"find {state['question']}").split()
    return {"b": ask(f"b {head} {len(rest)}")}


def a_status_check(state):
    reply = requests.get(search_url(f"find {state['question']}"))
    reply.raise_for_status()
    return {"b": ask(f"b {reply.json()}")}


def a_check_of_the_input(state):
    if not state["question"].strip():
        raise ValueError("no question")
    return {"b": ask(f"b {state['question']}")}


def a_model_built_in_the_step(state):
    return {"b": chat().invoke(f"b {state['question']}").content}


def a_batch(state):
    return {"b": [one.content for one in llm.batch([f"b {state['question']} {item}" for item in state["items"]])]}


@each(
    "step",
    a_chain, a_helper_on_documents, a_loop_that_builds_text, unpacking, a_status_check, a_check_of_the_input,
    a_model_built_in_the_step, a_batch,
)  # fmt: skip
def test_a_kind_of_step_needs_no_pass(step, passes):
    builder = row(say("a"), step, say("c", "b"))
    graph = planned(builder)
    passes.clear()
    check_as_plain(builder, graph, together="a c")
    assert not passes


def test_a_reducer_and_a_subgraph_need_no_pass(passes):
    def logs(key):
        return lambda state: {"log": [ask(f"{key} {state['question']}")]}

    builder = row(logs("a"), row(logs("b")).compile(), say("c"), lambda state: {"d": ask(f"d {state['log']}")})
    graph = planned(builder)
    passes.clear()
    check_as_plain(builder, graph, together="a b c")
    assert not passes


class Chat(MessagesState):
    a: str
    b: str


def test_messages_that_differ_in_each_run_need_no_pass(passes):
    def asks(key):
        return lambda state: {key: llm.invoke([("system", key), *state["messages"]]).content}

    def given(text):
        return {"messages": [("user", text)] * len(text)}

    builder = row(asks("a"), asks("b"), schema=Chat)
    graph = planned(builder, given=given)
    passes.clear()
    check_as_plain(builder, graph, given=given("another"), together="a b")
    assert not passes


def test_the_scout_takes_over_at_a_branch_and_each_side_gets_a_plan(passes):
    builder = graph_of("START first, left more", first=say("a"), left=say("b"), more=say("c"), right=say("d"))
    builder.add_conditional_edges("first", lambda state: "left" if state["a"] else "right", ["left", "right"])
    graph = planned(builder)
    taught(lambda: graph)
    passes.clear()
    check_as_plain(builder, graph, together="b c")
    assert not passes


def test_each_side_of_a_branch_on_the_input_has_a_plan(passes):
    def helps(state):
        if state["question"].startswith("/"):
            return {"b": ask(f"b command {state['question']}")}
        return {"b": ask(f"b {state['question']}")}

    builder = row(say("a"), helps)
    graph = planned(builder)
    for command in "/help", "/stop":
        check_as_plain(builder, graph, given=question(command), together="a b")
    passes.clear()
    for text in "/quit", "third":
        check_as_plain(builder, graph, given=question(text), together="a b")
    assert not passes


def built_for(name):
    model = chat()

    async def first(state):
        return {"a": await aask(f"a {state['question']}")}

    async def second(state):
        return {"b": (await model.ainvoke(f"b {name} {state['question']}")).content}

    return row(first, second)


def test_a_graph_that_is_built_for_each_run_shares_its_plan(passes):
    taught(lambda: stepwise.wrap(built_for("ann").compile()), "ainvoke")
    passes.clear()
    check_as_plain(built_for("ann"), stepwise.wrap(built_for("ann").compile()), "ainvoke", together="a b")
    assert not passes


def test_but_not_with_one_that_holds_other_objects():
    @dataclass
    class Account:
        name: str

    def build(account):
        return row(say("a"), lambda state: {"b": ask(f"b {account.name}")})

    taught(lambda: stepwise.wrap(build(Account("ann")).compile()))
    check_as_plain(build(Account("bob")), stepwise.wrap(build(Account("bob")).compile()), together="a b")


# What a plan assumed


class Voice:
    tone = "warm"

    def phrase(self):
        return "plain"


voice, settings, model = Voice(), {"style": {"length": "short"}}, chat()
template = ChatPromptTemplate([("user", "in {language}")])
cached = lru_cache(lambda: GREETING)


def helper(suffix="!"):
    return "ask" + suffix


def other_helper(suffix="!"):
    return "tell" + suffix


def everything(state):
    if AUDITED:
        write("note audit")
    parts = GREETING, voice.tone, voice.phrase(), settings["style"]["length"], helper(), os.getenv("PLAN_REGION")
    return {"b": model.invoke(f"b {parts} {template.format(language='Greek')} {datetime.date.today()}").content}


CHANGES = {
    "a global": lambda patch: patch.setattr(THIS, "GREETING", "bye"),
    "a flag that adds an effect": lambda patch: patch.setattr(THIS, "AUDITED", True),
    "a nested item": lambda patch: patch.setitem(settings["style"], "length", "long"),
    "a class's attribute": lambda patch: patch.setattr(Voice, "tone", "cold"),
    "an instance's attribute": lambda patch: patch.setitem(vars(voice), "tone", "cold"),
    "a method": lambda patch: patch.setattr(Voice, "phrase", lambda self: "fancy"),
    "a mock": lambda patch: patch.setattr(THIS, "helper", mock.Mock(return_value="mocked")),
    "a function's code": lambda patch: patch.setattr(helper, "__code__", other_helper.__code__),
    "a function's default": lambda patch: patch.setattr(helper, "__defaults__", ("?",)),
    "the environment": lambda patch: patch.setenv("PLAN_REGION", "eu"),
    "a model's parameter": lambda patch: patch.setattr(model, "temperature", 0.5),
    "a prompt's text": lambda patch: patch.setattr(template.messages[0].prompt, "template", "not in {language}"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_is_not_followed_after_a_change_of(change, monkeypatch, passes):
    builder = row(say("a"), everything, say("c"))
    graph = planned(builder)
    passes.clear()
    check_as_plain(builder, graph, together="a b c")
    assert not passes
    CHANGES[change](monkeypatch)
    seen = check_as_plain(builder, graph, linger="a")
    assert passes
    assert not seen.traffic.notes or seen.traffic.in_turn(["note", "c"])


def test_nor_on_another_day(monkeypatch, passes):
    """A zone further east is in tomorrow already, or one further west still in yesterday."""
    builder = row(say("a"), everything)
    graph = planned(builder)
    today = datetime.date.today()
    with mock.patch.dict(os.environ, TZ="<+14>-14" if time.gmtime().tm_hour >= 11 else "<-12>+12"):
        time.tzset()
    try:
        assert datetime.date.today() != today
        check_as_plain(builder, graph, together="a b")
    finally:
        time.tzset()


def test_nor_after_a_closure_changes():
    name = "ann"
    builder = row(say("a"), lambda state: {"b": ask(f"b {name}")})
    graph = planned(builder)
    name = "bob"
    check_as_plain(builder, graph, together="a b")


def test_nor_after_a_cache_is_filled_anew(monkeypatch):
    builder = row(say("a"), lambda state: {"b": ask(f"b {cached()}")})
    graph = planned(builder)
    monkeypatch.setattr(THIS, "GREETING", "bye")
    cached.cache_clear()
    check_as_plain(builder, graph, together="a b")


def test_nor_after_a_file_is_edited(tmp_path):
    (path := tmp_path / "prompt.txt").write_text("be kind")
    builder = row(say("a"), lambda state: {"b": ask(f"b {path.read_text()}")})
    graph = planned(builder)
    path.write_text("be rude")
    check_as_plain(builder, graph, together="a b")


class Role:
    pass


ADMIN, GUEST = Role(), Role()
NOTES, TRUSTED = {ADMIN: "secret", GUEST: "public"}, (ADMIN,)
note_for = lru_cache(lambda role: NOTES[role])


def by_key(role):
    return NOTES[role]


def by_identity(role):
    return "secret" if role is ADMIN else "public"


def by_membership(role):
    return "secret" if role in TRUSTED else "public"


def by_a_cache(role):
    return note_for(role)


@each("tell", by_key, by_identity, by_membership, by_a_cache)
@pytest.mark.parametrize(("first", "then"), [(ADMIN, GUEST), (GUEST, ADMIN)], ids=["from", "to"])
@pytest.mark.parametrize("source", ["config", "closure"])
def test_objects_that_differ_only_by_identity_are_told_apart(tell, first, then, source):
    def by_config(state, config: RunnableConfig):
        return {"b": ask(f"b {tell(config['configurable']['role'])}")}

    def build(role):
        return row(say("a"), by_config if source == "config" else lambda state: {"b": ask(f"b {tell(role)}")})

    def config(role):
        return {"configurable": {"role": role} if source == "config" else {}}

    taught(lambda: stepwise.wrap(build(first).compile()), config=lambda text: config(first))
    check_as_plain(build(then), stepwise.wrap(build(then).compile()), config=config(then), linger="a")


@pytest.mark.parametrize("field", ["description", "name", "__doc__"])
def test_nor_after_a_tool_is_edited(field):
    def find(query: str) -> str:
        """Find something."""

    given = find if field == "__doc__" else tool(find)
    builder = row(say("a"), lambda state: {"b": llm.bind_tools([given]).invoke(f"b {state['question']}").content})
    graph = planned(builder)
    setattr(given, field, "seek")
    check_as_plain(builder, graph, together="a b")


def by_config(state, config: RunnableConfig):
    return {"b": ask(f"b {config['configurable']['team']}")}


def by_context(state, runtime: Runtime):
    return {"b": ask(f"b {runtime.context['team']}")}


@each("step", by_config, by_context)
@pytest.mark.parametrize("varied", [False, True])
def test_a_run_never_gets_another_runs_config(step, varied, passes):
    def config(text):
        return {"configurable": {"team": text if varied else "red", "thread_id": text}}

    builder = row(say("a"), step)
    graph = planned(
        builder, config=config, call=lambda text: {"context": config(text)["configurable"] | {"thread_id": 0}}
    )
    passes.clear()
    given = {"team": "blue", "thread_id": "third"}
    check_as_plain(
        builder, graph, config={"configurable": given}, call={"context": given | {"thread_id": 0}}, together="a b"
    )
    assert bool(passes) is not varied


@two_ways
def test_a_check_that_fails_holds_the_calls_behind_it(way):
    builder = row(say("a"), a_status_check, say("c"))
    seen = check_as_plain(builder, planned(builder, way), way, failures={"find": [403]}, linger="a find")
    assert sorted(seen.traffic.labels()) == ["a", "find"]


def test_so_does_a_check_of_the_input():
    builder = row(say("a"), a_check_of_the_input, say("c"))
    seen = check_as_plain(builder, planned(builder), given=question(" "), linger="a")
    assert seen.traffic.labels() == ["a"]


@pytest.mark.parametrize("call", [{"interrupt_before": ["step2"]}, {}], ids=["a breakpoint", "the recursion limit"])
def test_a_run_that_stops_sooner_sends_no_more(call):
    builder = row(say("a"), say("b"), say("c"))
    config = None if call else {"recursion_limit": 1}
    assert "c" not in check_as_plain(builder, planned(builder), config=config, call=call, linger="a").traffic.labels()


@pytest.mark.parametrize(("demand", "early"), [(0.0, True), (0.06, False)])
def test_in_a_surge_a_plan_is_followed_at_once_unless_the_process_is_busy(passes, monkeypatch, demand, early):
    monkeypatch.setattr("stepwise.lookahead.governor.SURGE_CORES", 2)
    builder = row(say("a", "question"), say("b", "question"))
    graph = planned(builder)
    check_as_plain(builder, graph, together="a b")
    for _ in range(10):
        GOVERNOR.enter(Costs(demand=demand, plain_cpu_s=200))
    passes.clear()
    seen = check_as_plain(builder, graph, **{"together": "a b"} if early else {"linger": "a"})
    assert GOVERNOR.surging() and not passes and seen.traffic.in_turn(["a", "b"]) is not early


def test_a_plan_that_is_shed_keeps_its_reads_fresh_and_starts_no_more(passes, monkeypatch):
    builder = row(say("a", "question"), say("b", "a"), look("c"), look("d", "b"), say("e", "a"))
    graph, fill_in, shed = planned(builder), Follower._fill_in, []
    monkeypatch.setattr(Follower, "_fill_in", lambda self, one: (fill_in(self, one), shed.append(one.call.step)))
    monkeypatch.setattr(GOVERNOR, "allows", lambda *args, **named: len(shed) < 2)
    monkeypatch.setattr(GOVERNOR, "surging", lambda: len(shed) >= 2)
    graph.channels.record.planned = True
    passes.clear()
    seen = check_as_plain(builder, graph, together="a c")
    assert seen.traffic.in_turn(["a", "b", "d", "e"]) and not passes and len(shed) < 5


def test_a_plan_does_not_guess_at_what_langgraph_adds_to_the_config():
    def step(state, config):
        asked = state["question"]
        return {"b": ask("b " + (asked if asked != "third" else config["configurable"].get("checkpoint_ns", "no")[:4]))}

    builder = row(say("a"), step)
    check_as_plain(builder, planned(builder), linger="a")
