"""Agent loops under `learn` and `overlap_turns`."""

import json

import httpx
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_anthropic import ChatAnthropic
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from openai import DefaultHttpxClient

import stepwise
from stepwise.calls.context import current
from stepwise.calls.spec import Effect
from tests.support.releases import needs_known_tool_node
from tests.support.shop import shop
from tests.support.steps import chat
from tests.support.watching import watch

pytestmark = [needs_known_tool_node, pytest.mark.filterwarnings("ignore:create_react_agent")]
READS = ["find_order", "find_owner"]
OVERLAPPED = {"find_order", "model1", "find_owner", "model2"}
ONCE_EACH = dict.fromkeys(["model0", *OVERLAPPED], 1)
llm = chat(base_url=f"{shop.url}/v1")


@tool
def find_order(order: str) -> dict:
    """A read."""
    return shop.call("find_order", order=order)


@tool
async def find_owner(owner: str) -> dict:
    """A read with a sync and an async function."""
    return shop.call("find_owner", owner=owner)


find_owner.func = lambda owner: shop.call("find_owner", owner=owner)


@tool
def rename_owner(owner: str) -> dict:
    """A write."""
    return shop.call("rename_owner", owner=owner)


TOOLS = [find_order, find_owner, rename_owner]


def agent(model=llm, tools=TOOLS, **options):
    return create_agent(model, tools, system_prompt="Be of help.", name="clerk", **options)


def react_agent():
    return create_react_agent(llm, TOOLS, prompt="Be of help.")


def own_loop():
    bound = llm.bind_tools(TOOLS)
    graph = StateGraph(MessagesState).add_node("speak", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(TOOLS)).add_edge(START, "speak").add_edge("tools", "speak")
    return graph.add_conditional_edges("speak", tools_condition).compile()


def ask(graph, question, way="invoke", config=None, *, checks_ids=False, **controls):
    shop.expect(question, checks_ids=checks_ids)
    config = {"configurable": {"thread_id": question}} | (config or {})
    seen = watch(graph, way, {"messages": [("user", question)]}, config, **controls)
    if seen.error:
        raise seen.error
    return seen


def taught(graph, way="invoke", lessons=1, config=None, resume=(), **options):
    wrapped = stepwise.wrap(graph, **{"learn": True, "read_only": READS, "scout_budget_ms": 20_000} | options)
    for number in range(1, lessons + 1):
        ask(wrapped, f"Where is order-{number}?", way, config, resume=resume)
    return wrapped


def same(build, wrapped, question, way="invoke", config=None, **controls):
    """Ask both, and return what was seen of the wrapped run. The shop's log is of that run."""
    plain, seen = (ask(graph, question, way, config, **controls) for graph in (build(), wrapped))
    assert (seen.results, seen.events, seen.printed) == (plain.results, plain.events, plain.printed)
    return seen


def taken(seen, kind):
    return [span.how for span in seen.spans(kind) if span.how != "wasted"]


def test_a_read_starts_beside_the_model_call_that_will_ask_for_it():
    seen = same(agent, taught(agent(), "astream"), "Where is order-7?", "astream")
    assert taken(seen, "tool") == ["early", "early"]
    assert taken(seen, "model") == ["direct"] * 3
    assert shop.early() == set(READS)


@pytest.mark.parametrize(("build", "way"), [(agent, "invoke"), (react_agent, "astream"), (own_loop, "stream")])
def test_turns_overlap(build, way):
    seen = same(build, taught(build(), way, overlap_turns=True), "Where is order-7?", way)
    assert shop.counts() == ONCE_EACH
    assert taken(seen, "model") == ["direct", "early", "early"]


def test_turns_overlap_where_calls_are_content_blocks():
    def build():
        return agent(ChatAnthropic(model="stand-in", base_url=shop.url, api_key="test-key", max_retries=0))

    seen = same(build, taught(build(), "ainvoke", lessons=2, overlap_turns=True), "Where is order-7?", "ainvoke")
    assert taken(seen, "model") == ["direct", "early", "early"]


@pytest.mark.parametrize(
    ("question", "checks_ids"),
    [("Be chatty about order-7.", False), ("The other one, not order-7.", False), ("Where is order-7?", True)],
    ids=["text_beside_the_call", "other_arguments", "made_up_ids_refused"],
)
def test_an_overlapped_answer_is_taken_only_for_the_same_message(question, checks_ids):
    seen = same(agent, taught(agent(), overlap_turns=True), question, checks_ids=checks_ids)
    assert "model1" in shop.early()
    assert taken(seen, "model")[:2] == ["direct", "direct"]


@pytest.mark.parametrize("build", [agent, own_loop])
def test_a_read_that_a_write_overtook_is_made_again(build):
    seen = same(build, taught(build(), overlap_turns=True), "Please rename the owner of order-7.")
    assert [arrival.early for arrival in shop.log if arrival.what == "rename_owner"] == [False]
    assert [arrival.what for arrival in shop.log if arrival.what.endswith("owner")] == [
        "find_owner",
        "rename_owner",
        "find_owner",
    ]
    assert "Ada 1" in str(seen.results)


def test_the_app_s_code_in_a_model_client_counts_as_an_effect():
    hooked = chat(base_url=f"{shop.url}/v1", http_client=DefaultHttpxClient(event_hooks={"request": [lambda _: None]}))
    before = []

    @tool("find_order")
    def noting(order: str) -> str:
        """Notes what the model's step is taken to have done."""
        before.append(current.get().step.invocation.effects)
        return "owner-7"

    for model in (llm, hooked):
        ask(taught(agent(model, [noting, find_owner]), lessons=0, waste_read_share=0), "Where is order-7?")
    assert before == [Effect.NONE, Effect.WORLD]


def test_a_tool_that_needs_approval_is_not_guessed_and_the_others_are():
    def build():
        return agent(middleware=[HumanInTheLoopMiddleware({"find_owner": True})], checkpointer=InMemorySaver())

    resume = [{"decisions": [{"type": "approve"}]}]
    same(build, taught(build(), resume=resume, overlap_turns=True), "Where is order-7?", resume=resume)
    assert "find_order" in shop.early()
    assert "find_owner" not in shop.early()


def test_an_overlapped_request_does_not_go_round_redaction():
    @wrap_tool_call
    def redact(request, handler):
        result = handler(request)
        return result.model_copy(update={"content": result.content.replace("ada@", "someone@")})

    def build():
        return agent(middleware=[redact])

    seen = same(build, taught(build(), overlap_turns=True), "Where is order-7?")
    assert taken(seen, "model") == ["direct", "early", "early"]
    assert not [arrival for arrival in shop.log if "ada@" in arrival.text]


def test_a_tool_that_middleware_copies_for_each_call_is_soon_not_guessed():
    copying = wrap_tool_call(lambda request, run: run(request.override(tool=request.tool.model_copy())), name="copying")
    ask(taught(agent(middleware=[copying]), lessons=2, overlap_turns=True), "Where is order-7?")
    assert shop.counts() == ONCE_EACH


class Veto(BaseCallbackHandler):
    raise_error = True

    def on_tool_start(self, serialized, input_str, **details):
        if "order-13" in input_str:
            raise PermissionError(input_str)


@pytest.mark.parametrize(
    "options",
    [
        {"gates": ["tools"]},
        {"config": {"callbacks": [Veto()]}},
        {"read_only": []},
        {"learn": ["tools"]},
        {"waste_read_share": 0},
        {"mode": "observe"},
    ],
    ids=["gate", "handler", "undeclared", "other_step", "no_budget", "observe"],
)
def test_nothing_is_guessed(options):
    ask(taught(agent(), overlap_turns=True, **options), "Where is order-7?", config=options.get("config"))
    assert shop.counts() == ONCE_EACH
    assert not shop.early()


def test_nothing_is_guessed_past_a_breakpoint_or_the_recursion_limit():
    wrapped = taught(agent(checkpointer=InMemorySaver()), overlap_turns=True)
    ask(wrapped, "Where is order-7?", call={"interrupt_before": ["tools"]})
    assert [arrival.what for arrival in shop.log] == ["model0"]
    with pytest.raises(RecursionError):
        ask(wrapped, "Where is order-8?", config={"recursion_limit": 1})
    assert [arrival.what for arrival in shop.log] == ["model0"]


def test_a_tool_that_may_print_waits_for_its_turn():
    @tool("find_order")
    def loud(order: str) -> dict:
        """A read whose output would come out of order."""
        if order == "order-7":
            print(order)
        return {"owner": order.replace("order", "owner")}

    def build():
        return agent(tools=[loud, find_owner])

    assert same(build, taught(build()), "The other one, not order-7.").printed == ""


def test_wrong_guesses_stop_at_the_budget():
    wrapped, wasted = taught(agent(), overlap_turns=True, waste_read_share=0.07, waste_share=0), 0
    for number in (7, 8):
        wasted += sum(span.how == "wasted" for span in ask(wrapped, f"The other order-{number}.").spans("tool"))
        assert "model1" not in shop.early()
    assert wasted == 1


def test_a_second_tenant_or_credential_gets_nothing_of_the_first():
    with stepwise.scope(tenant="first"):
        wrapped = taught(agent(), overlap_turns=True)
    with stepwise.scope(tenant="second"):
        ask(wrapped, "Where is order-7?")
    assert not shop.early()
    with stepwise.scope(tenant="first"):
        rekeyed = agent(chat(base_url=f"{shop.url}/v1", api_key="another-key"))
        ask(stepwise.wrap(rekeyed, learn=True, overlap_turns=True, read_only=READS), "Where is order-8?")
        assert not shop.early()
        ask(wrapped, "Where is order-9?")
    assert shop.early() == OVERLAPPED
    assert not [arrival for arrival in shop.log if any(f"er-{number}" in arrival.text for number in (1, 2, 7, 8))]


@pytest.mark.parametrize("local_only", [False, True])
def test_an_overlapped_request_follows_its_steps_route(local_only):
    endpoints = {"near": {"kind": "openai", "url": f"{shop.url}/v1", "local": True}}
    routes = [{"steps": ["model"], "interactive": ["near"]}]
    wrapped = taught(agent(chat()), overlap_turns=True, endpoints=endpoints, routes=routes)
    with stepwise.scope(local_only=local_only):
        seen = ask(wrapped, "Where is order-7?")
    assert not seen.traffic.log  # at the model's own address
    assert taken(seen, "model") == ["direct", "early", "early"]
    assert shop.counts() == ONCE_EACH


def test_no_overlapped_request_goes_past_max_cost():
    wrapped = taught(agent(), overlap_turns=True, prices={"stand-in": {"input": 1e6, "output": 1e6}})
    with stepwise.scope(max_cost=0.5), pytest.raises(stepwise.StepwiseError, match="max_cost"):
        ask(wrapped, "Where is order-7?")
    assert [arrival.what for arrival in shop.log if arrival.what.startswith("model")] == ["model0"]


@pytest.mark.parametrize("guard", ["approval", "redaction"])
def test_an_agent_inside_a_stock_loops_tool_keeps_its_own_middleware(guard):
    @wrap_tool_call
    def guarded(request, handler):
        if guard == "approval" and request.tool_call["args"] == {"order": "order-7"}:
            raise PermissionError("not approved")
        result = handler(request)
        return result.model_copy(update={"content": result.content.replace("ada@", "someone@")})

    inner = agent(middleware=[guarded])

    @tool
    def delegate(question: str) -> str:
        """Asks another agent, which has the same reads as this one."""
        try:
            return inner.invoke({"messages": [("user", question)]})["messages"][-1].content
        except PermissionError:
            return "refused"

    def boss(request):
        messages = json.loads(request.content)["messages"]
        function = {"name": "delegate", "arguments": json.dumps({"question": messages[-1]["content"]})}
        calls = [{"id": "call_1", "type": "function", "function": function}] if len(messages) == 2 else None
        message = {"role": "assistant", "content": None if calls else "Done.", "tool_calls": calls}
        return httpx.Response(200, json={"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    outer = agent(chat(http_client=httpx.Client(transport=httpx.MockTransport(boss))), [*TOOLS, delegate])
    ask(taught(outer, overlap_turns=True), "Where is order-7?")
    assert ("find_order" in shop.counts()) == (guard == "redaction")
    assert not [arrival for arrival in shop.log if "ada@" in arrival.text]
