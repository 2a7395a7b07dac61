"""The arrows of real runs, against the dependencies that their code has."""

import threading
import time
from concurrent.futures import wait
from http.server import ThreadingHTTPServer

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from typing_extensions import TypedDict

import stepwise
from stepwise.analysis.tree import build_tree
from stepwise.cli.demo import server as demo_server
from stepwise.cli.demo.agent import SupportAgent
from stepwise.cli.demo.command import CASE
from stepwise.lookahead import governor, pauses
from stepwise.lookahead.plans import keeping
from stepwise.lookahead.scheduler import Scheduler
from stepwise.report import headline
from stepwise.report.html.dependencies import reduce
from stepwise.report.html.weights import weigh
from stepwise.report.summary import summarise
from stepwise.trace import recorder
from tests.support.steps import ask, decide, graph_of, llm, row, say
from tests.support.traffic import PATIENCE_S, scouts_are_idle
from tests.support.watching import watch

REAL = {
    "check_policy": "classify_intent review_account",
    "track_shipment": "find_order",
    "assess_risk": "review_account find_order",
    "recall_similar": "classify_intent",
    "choose_remedy": "check_policy track_shipment assess_risk",
    "choose_tone": "read_mood recall_similar",
    "check_escalation": "assess_risk read_mood",
    "write_reply": "choose_remedy choose_tone check_escalation",
}
ARROWS = {(source, target) for target, sources in REAL.items() for source in sources.split()}


def picture(trace):
    """The arrows, and the boxes whose dependencies are unknown."""
    tree = build_tree(trace)
    graph, _ = reduce(tree, weigh(tree))
    return {(one.name, other.name) for one, other in graph.edges}, {box.name for box in graph if box.unknown}


class HelpDesk(demo_server.DemoHandler):
    def _reply(self, body, delay_s):
        deadline = time.monotonic() + PATIENCE_S
        while self.server.patient and not scouts_are_idle() and time.monotonic() < deadline:
            time.sleep(0.002)
        self.server.answers += 1
        super()._reply(body, 0)


@pytest.fixture
def demo():
    """A function that runs the demo's agent once, and the server that answers it."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HelpDesk)
    server.patient, server.answers = False, 0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    graph = stepwise.wrap(SupportAgent(f"http://127.0.0.1:{server.server_port}").graph(), scout_budget_ms=10_000)

    def run():
        with recorder.listen() as traces:
            graph.invoke(dict(CASE))
        wait(list(keeping.building))
        return traces[0]

    yield run, server
    server.shutdown()
    server.server_close()


def delay_the_scout(monkeypatch, until):
    """It makes no pass until then, and the run does not wait for it."""
    look_ahead = Scheduler._look_ahead
    monkeypatch.setattr(Scheduler, "_look_ahead", lambda self: until() and look_ahead(self))
    monkeypatch.setattr(pauses.Pauses, "limit_s", lambda *arguments: 0)


@pytest.mark.parametrize("answers", [7, 1000], ids=["late", "never"])
def test_the_demos_arrows_are_its_real_ones_with_the_scout_delayed(demo, monkeypatch, answers):
    run, server = demo
    delay_the_scout(monkeypatch, lambda: server.answers >= answers)
    assert picture(run()) == (ARROWS, set())


def test_the_demos_arrows_are_its_real_ones_under_the_scout_and_under_a_kept_plan(demo):
    run, server = demo
    server.patient = True
    traces = [run(), run(), run()]
    while "planned" not in {decision.code for decision in traces[-1].decisions} and len(traces) < 8:
        traces.append(run())
    assert "planned" in {decision.code for decision in traces[-1].decisions}
    assert [picture(trace) for trace in traces] == [(ARROWS, set())] * len(traces)


def test_a_run_that_was_shed_has_unknown_dependencies_and_no_chain(demo, monkeypatch):
    monkeypatch.setattr(governor.GOVERNOR, "allows", lambda costs, **how: False)
    trace = demo[0]()
    arrows, unknown = picture(trace)
    assert (arrows, unknown >= set(REAL)) == (set(), True)
    summary = summarise(trace)
    assert next(figure.value for figure in headline.figures(summary) if figure.label == "floor") == "unknown"
    assert headline.sentences(summary)[-1].endswith(
        "unknown: the process was short of CPU, so this run did not call ahead."
    )


Fifty = TypedDict("Fifty", dict.fromkeys(["question", "all", *map(str, range(50))], str), total=False)


def test_fifty_independent_steps_are_no_chain(monkeypatch):
    def slow(key):
        def step(state):
            time.sleep(0.006)
            return {key: state["question"]}

        return step

    delay_the_scout(monkeypatch, lambda: False)
    last = lambda state: {"all": ask("all " + state["3"] + state["40"])}  # noqa: E731
    graph = stepwise.wrap(row(*(slow(str(number)) for number in range(50)), last, schema=Fifty).compile())
    (trace,) = watch(graph, "invoke", {"question": "q"}).traces
    assert picture(trace) == ({("step4", "step51"), ("step41", "step51")}, set())


def test_a_branch_is_a_dependency_and_a_state_that_is_handed_on_is_unknown(monkeypatch):
    def choose(state):
        return {"b": decide("b")({"question": state["question"]})["b"]}

    delay_the_scout(monkeypatch, lambda: False)
    steps = {"first": lambda s: {"a": ask("a " + s["question"])}, "chosen": lambda s: {"c": ask("c " + s["question"])}}
    builder = graph_of("START first choose, chosen last", **steps, choose=choose, last=say("d"))
    builder.add_conditional_edges("choose", lambda state: "chosen" if state["b"] else "__end__")
    (trace,) = watch(stepwise.wrap(builder.compile()), "invoke").traces
    assert picture(trace) == ({("choose", "chosen")}, {"last"})


def test_an_agents_turns_are_a_chain():
    @tool
    def find(topic: str) -> str:
        """It only computes."""
        return topic

    agent = stepwise.wrap(create_agent(llm, [find]))
    (trace,) = watch(agent, "invoke", {"messages": ["agent hello"]}, unhurried=True).traces
    arrows, unknown = picture(trace)
    arrows.discard(("model", "model"))  # drawn too if the tool was too quick to be critical
    assert (arrows, unknown) == ({("model", "tools: find"), ("tools: find", "model")}, set())
