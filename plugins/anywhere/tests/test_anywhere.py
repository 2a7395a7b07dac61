"""Real agents of both frameworks, and a plain function, against a stand-in model that follows a script."""

import asyncio
import json

import agents
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema
from stepwise_anywhere import wrap

import stepwise
from plugins.anywhere.tests.frameworks import OpenAI, Pydantic, client
from stepwise.extend import listen
from tests.support import providers
from tests.support.answers import USAGE
from tests.support.learning import prompt_learner  # noqa: F401
from tests.support.server import URL, server
from tests.support.steps import llm, row, search, write
from tests.support.watching import GIVEN, on_loop


@pytest.fixture(autouse=True)
def script(monkeypatch):
    """The prompt "do a b" makes the model call the tool a, then b, and then answer."""

    def tool_calls(body):
        prompt = next(message["content"] for message in body["messages"] if message["role"] == "user")
        turn = sum(message["role"] == "tool" for message in body["messages"])
        function = {"name": (prompt.split()[turn + 1 :] or [None])[0], "arguments": '{"query": "tides"}'}
        return [{"index": 0, "id": f"call_{turn}", "type": "function", "function": function}] * bool(function["name"])

    monkeypatch.setattr(providers, "tool_calls", tool_calls)


@stepwise.read_only
def look(query: str) -> list[str]:
    return search(query)


def note(query: str) -> str:
    write("note")
    return "stored"


@pytest.fixture(params=[Pydantic(), OpenAI()], ids=["pydantic-ai", "openai-agents"])
def framework(request):
    return request.param


def both(make, run, **options):
    """The reads and writes of a wrapped run, and its trace. It must ask and answer as a plain run does."""
    outcomes = []
    for agent in (make(), wrap(make(), **options)):
        traffic = server.expect()
        with listen() as traces:
            answer = run(agent)
            answer = on_loop(answer) if asyncio.iscoroutine(answer) else answer
        outcomes.append((answer, traffic.keys("model"), traffic.notes))
    assert outcomes[0] == outcomes[1]
    (trace,) = traces
    return [request.label for request in traffic.log if request.kind != "model"], trace


@pytest.mark.parametrize("way", ["run", "stream", "run_sync"])
def test_a_run_is_traced_and_its_reads_are_merged_until_a_write(framework, way):
    def run(agent):
        return getattr(framework, way)(agent, "do look look note look")

    made, trace = both(lambda: framework.agent([look, note]), run)
    assert made == ["tides", "note", "tides"]
    assert (trace.graph, trace.status) == ("helper", "ok")
    tools = [(span.name, span.how) for span in trace.spans if span.kind == "tool"]
    assert tools == [("look", "direct"), ("look", "merged"), ("note", "direct"), ("look", "direct")]
    assert [span.input_tokens for span in trace.spans if span.kind == "model"] == [USAGE["input"]] * 5


def test_a_tool_is_a_side_effect_unless_it_is_declared(framework):
    def find(query: str) -> list[str]:
        return search(query)

    setup = lambda: framework.agent([find]), lambda agent: framework.run(agent, "do find find")
    assert both(*setup)[0] == ["tides", "tides"]
    assert both(*setup, read_only=["find"])[0] == ["tides"]


def test_a_tool_that_takes_the_context_is_merged_only_if_it_reads_just_the_users_object(framework):
    def run(agent):
        return framework.run(agent, "do own own nosy nosy", "acme")

    _, trace = both(lambda: framework.agent(framework.context_tools()), run)
    assert [span.how for span in trace.spans if span.kind == "tool"] == ["direct", "merged", "direct", "direct"]


def test_other_code_of_the_users_stops_merging_and_is_named(framework):
    def instruct(context, agent=None):
        return "Be brief."

    setup = lambda: framework.agent([look], instructions=instruct), lambda agent: framework.run(agent, "do look look")
    made, trace = both(*setup)
    (decision,) = trace.decisions
    assert made == ["tides", "tides"] and "test_anywhere.py:" in decision.site
    assert both(*setup, harmless=[json.loads(decision.fix.partition("=")[2][:-1])[0]])[0] == ["tides"]


class Prompts(dict):
    @classmethod
    def of_the_class(cls, context, agent=None):
        return server.traffic.notes.append("unseen") or "Be brief."

    def of_a_container(self, context, agent=None):
        return self.of_the_class(context)


@pytest.mark.parametrize("method", ["of_the_class", "of_a_container"])
def test_a_method_counts_whatever_it_is_bound_to(framework, method):
    def make():
        return framework.agent([look], instructions=getattr(Prompts(), method))

    made, trace = both(make, lambda agent: framework.run(agent, "do look look"))
    assert made == ["tides", "tides"] and f"Prompts.{method}" in trace.decisions[0].fix


def test_a_failed_read_is_made_again():
    @stepwise.read_only
    def flaky(query: str) -> str:
        raise ValueError(search(query))

    framework = OpenAI()
    made, _ = both(lambda: framework.agent([flaky]), lambda agent: framework.run(agent, "do flaky flaky"))
    assert made == ["tides", "tides"]


def test_a_handoff_stays_in_the_run_and_its_callback_is_found():
    framework = OpenAI()

    def make(**options):
        return framework.agent([look], handoffs=[agents.handoff(framework.agent([look], name="other"), **options)])

    def run(agent):
        return framework.run(agent, "do look transfer_to_other look")

    assert both(make, run)[0] == ["tides"]
    assert both(lambda: make(on_handoff=lambda context: server.traffic.notes.append("unseen")), run)[0] == ["tides"] * 2


def test_another_kind_of_toolset_is_traced_as_a_side_effect():
    class Notes(AbstractToolset):
        id = "notes"

        async def get_tools(self, context):
            definition, anything = pydantic_ai.ToolDefinition(name="store"), SchemaValidator(core_schema.any_schema())
            return {"store": ToolsetTool(toolset=self, tool_def=definition, max_retries=0, args_validator=anything)}

        async def call_tool(self, name, arguments, context, tool):
            return server.traffic.notes.append("unseen")

    framework = Pydantic()
    made, trace = both(
        lambda: framework.agent([look], toolsets=[Notes()]),
        lambda agent: framework.run(agent, "do look store look"),
        harmless=["Notes"],
    )
    assert made == ["tides", "tides"]
    assert [span.name for span in trace.spans if span.kind == "tool"] == ["look", "store", "look"]


def test_pydantic_ai_still_names_an_agent_after_its_variable():
    async def iterate():
        librarian = wrap(Pydantic().agent(name=None))
        async with librarian.iter("hello") as run:
            [node async for node in run]
        return librarian.name

    clerk = wrap(Pydantic().agent(name=None))
    with listen() as traces:
        assert clerk.run_stream_sync("hello").get_output().startswith("said")
        assert (clerk.name, on_loop(iterate())) == ("clerk", "librarian")
    assert [trace.status for trace in traces] == ["ok", "ok"]


@pytest.mark.parametrize("way", ["run", "stream"])
def test_each_frameworks_other_api_is_traced_with_its_tokens(framework, way):
    if isinstance(framework, OpenAI):
        agent = agents.Agent(name="helper", model=agents.OpenAIResponsesModel("gpt-test", client(f"{URL}/v1")))
    else:
        provider = AnthropicProvider(base_url=URL, api_key="the-callers-key")
        agent = pydantic_ai.Agent(AnthropicModel("claude-test", provider=provider))
    with listen() as traces:
        on_loop(getattr(framework, way)(wrap(agent), "hello"))
    assert [(span.kind, span.input_tokens) for span in traces[0].spans[1:]] == [("model", USAGE["input"])]


def test_an_error_passes_through_and_ends_the_run(framework):
    with listen() as traces, pytest.raises((openai.BadRequestError, pydantic_ai.ModelHTTPError)):
        on_loop(framework.run(wrap(framework.agent()), "broken"))
    assert traces[0].status == "error"


def test_an_agent_in_a_graphs_step_joins_its_run(framework):
    agent = wrap(framework.agent([look]))

    async def step(state):
        return {"a": await framework.run(agent, "do look look")}

    traffic = server.expect()
    with listen() as traces:
        on_loop(stepwise.wrap(row(step).compile()).ainvoke(GIVEN))
    assert [span.name for trace in traces for span in trace.spans if span.kind == "step"] == ["step1", "helper"]
    assert traffic.labels("read") == ["tides"]


def test_as_a_decorator_with_options():
    @wrap(mode="observe")
    def nothing():
        pass

    with listen() as traces:
        nothing()
    assert [(trace.graph, trace.mode) for trace in traces] == [("nothing", "observe")]


def test_a_method_that_takes_the_context_is_not_taken_for_one_that_ignores_it():
    class Tools:
        def nosy(self, context: pydantic_ai.RunContext[str], query: str) -> list[str]:
            return [*search(query), context.tool_call_id]

    framework, nosy = Pydantic(), stepwise.read_only(Tools().nosy)
    assert both(lambda: framework.agent([nosy]), lambda agent: framework.run(agent, "do nosy nosy"))[0] == ["tides"] * 2


@pytest.mark.parametrize("framework", [Pydantic(), OpenAI()], ids=["pydantic", "openai"])
def test_agents_that_a_function_asks_in_a_row_are_learnt(framework):
    agent = framework.agent()

    @wrap(learn=True)
    async def panel(topic):
        return [await framework.run(agent, f"{side}:{topic}") for side in ("x", "y", "z")]

    for topic in ("moons", "winds", "waves"):
        server.expect(unhurried=True)
        on_loop(panel(topic))
    traffic = server.expect(together="x:tides y:tides z:tides")
    answers = on_loop(panel("tides"))
    assert traffic.meetings[0].met and len(traffic.log) == 3
    assert answers == on_loop(panel.__wrapped__("tides"))


def test_what_is_neither_is_refused():
    with pytest.raises(stepwise.StepwiseError, match=r"not a CompiledStateGraph\. Give a graph to stepwise\.wrap"):
        wrap(row(print).compile())


def test_the_manuals_example():
    import stepwise_anywhere

    model = Pydantic().agent().model

    @stepwise_anywhere.wrap
    def brief(topic):
        return [llm.invoke(f"{side} {topic}").content for side in ("for", "against")]

    @stepwise.read_only
    def look(query: str) -> list[str]:
        return search(query)

    agent = stepwise_anywhere.wrap(pydantic_ai.Agent(model, tools=[look], name="helper"))
    traffic = server.expect(together="for against")
    brief("tides")
    agent.run_sync("do look look")
    assert traffic.meetings[0].met and traffic.labels("read") == ["tides"]
