"""Causes are named in the user's terms, at their own line and once, and `explain` gives an account of an agent."""

import inspect
import io

import httpx
import pytest
import sqlalchemy
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    after_agent,
    before_model,
    dynamic_prompt,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.tools import tool
from rich.console import Console
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

import stepwise
from stepwise.cli import explain_agent
from stepwise.graph.explain import explain
from stepwise.trace.decisions.causes import grouped, without_knock_ons
from stepwise.trace.decisions.offers import declared_by
from stepwise.trace.model import Decision
from tests.support.releases import needs_known_tool_node
from tests.support.steps import SEARCHES, URL, ask, llm, row, say, search, write


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    note: Mapped[str]


engine = sqlalchemy.create_engine("sqlite://")
sessions, shared = sessionmaker(engine), Session(engine)
shared.add(Order(id=5, note="unsaved"))  # so the session's insides lead back to the app's own objects


def load(state):
    with sessions() as session:
        orders = session.execute(sqlalchemy.select(Order).where(Order.id > 1)).scalars().all()
        notes = [order.note.strip() for order in orders]
        session.commit()
    return {"items": notes, "a": ask("a " + state["question"])}


def store(state):
    shared.add(Order(note=state["question"]))
    shared.commit()
    return {"b": ask("b " + state["question"])}


def first_line(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + 1}"


def test_a_cause_is_in_the_users_terms_at_their_line_and_has_no_knock_ons():
    decisions = explain(row(load, store).compile(), {"question": "q"}).decisions
    assert [(each.step, each.reason.partition(",")[0]) for each in decisions if each.step == "step1"] == [
        ("step1", "it uses a SQLAlchemy session")
    ]
    assert [site for cause in grouped(decisions) for site, _ in cause.places][:1] == [first_line(load)]
    assert [each for each in decisions if not ("SQLAlchemy" in each.reason and each.site.startswith(__file__))] == []
    assert len(decisions) <= 3


def test_a_knock_on_with_no_cause_is_kept_once_and_a_line_of_langchains_is_left_out():
    vague = [Decision("not-understood", False, "a", f"{what} of unknown type", "app.py:1") for what in ("x", "y")]
    branch = Decision("undecided", False, "b", "a branch", "/v/site-packages/langchain/agents/factory.py:9")
    assert [(each.reason, each.site) for each in without_knock_ons([*vague, branch])] == [
        ("x of unknown type", "app.py:1"),
        ("a branch", None),
    ]


@needs_known_tool_node
def test_explain_says_what_each_tool_and_hook_of_an_agent_does():
    @tool
    def double(text: str) -> str:
        """It computes."""
        return text * 2

    @tool
    @stepwise.read_only
    def price(item: str) -> list:
        """It is declared to only read."""
        return search(item)

    @tool
    def refund(order: str) -> None:
        """It writes."""
        write(order)

    @tool
    def orders(note: str) -> str:
        """It queries."""
        with sessions() as session:
            return str(session.query(Order).filter_by(note=note).all())

    @before_model
    def look(state, runtime):
        return None

    @after_agent
    def title(state, runtime):
        print(ask("title " + state["messages"][0].content))

    approval = HumanInTheLoopMiddleware({"refund": True})
    parts = explain(create_agent(llm, [double, price, refund, orders], middleware=[look, approval, title])).parts
    assert {part.name: part.does for part in parts if ".wrap_" not in part.name} == {
        "double": "computes",
        "price": "reads",
        "refund": "has an effect",
        "orders": "not understood",
        "look.before_model": "computes",
        "HumanInTheLoopMiddleware.after_model": "pauses",
        "title.after_agent": "asks a model",
    }
    out = Console(file=io.StringIO(), width=200)
    explain_agent.draw(out, parts)
    text = out.file.getvalue()
    assert "orders: keeps its place, since it uses a SQLAlchemy session" in text
    assert "The run waits for title.after_agent" in text
    assert "read_only" not in text
    assert explain_agent.lead(parts).endswith("1 of its 4 tools can start early.")


@needs_known_tool_node
def test_explain_says_what_each_wrapper_of_the_model_and_the_tools_does():
    @tool
    def double(text: str) -> str:
        """It computes."""
        return text * 2

    @dynamic_prompt
    def brief(request):
        return f"Be brief about {len(request.messages)} messages."

    @wrap_model_call
    def screen(request, handler):
        return handler(request.override(system_prompt=ask("screen " + request.messages[-1].content)))

    @wrap_tool_call
    def audit(request, handler):
        write(request.tool_call["name"])
        return handler(request)

    class Passing(AgentMiddleware):
        async def awrap_tool_call(self, request, handler):
            return await handler(request)

    parts = explain(create_agent(llm, [double], middleware=[brief, screen, audit, Passing()])).parts
    assert [(part.name, part.does) for part in parts if part.kind == "hook"] == [
        ("brief.wrap_model_call", "computes"),
        ("screen.wrap_model_call", "asks a model"),
        ("audit.wrap_tool_call", "has an effect"),
        ("Passing.wrap_tool_call", "computes"),
    ]


@pytest.mark.parametrize(
    ("get", "pattern"),
    [
        (lambda state: search(state["question"]), SEARCHES),
        (lambda state: httpx.get(f"{URL}/orders/{state['question']}/lines"), f"GET {URL}/orders/*/lines"),
        (lambda state: httpx.get(f"{URL}/orders/cancel"), None),
        (lambda state: httpx.get(f"https://{state['question']}.invalid/orders"), None),
        (lambda state: httpx.get(f"{URL}/orders/{state['a']}"), None),
    ],
    ids=["query", "path", "action", "host", "answer"],
)
def test_explain_gives_a_requests_own_pattern_or_none(get, pattern):
    graph = row(say("a"), lambda state: {"b": get(state)}, say("c")).compile()
    (found,) = [each for each in explain(graph, {"question": "ann"}).decisions if each.code == "effect"]
    assert declared_by(found.fix) == pattern
