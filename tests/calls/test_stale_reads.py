"""An early or merged read is taken only if nothing could have changed its answer since it began."""

import os
from typing import Annotated

import pytest
from langchain_core.callbacks import BaseCallbackHandler

import stepwise
from tests.support.harness import two_ways
from tests.support.steps import State, ask, graph_of, library, look, row, say, write

either = pytest.mark.parametrize("options", [{}, {"speculate": True}], ids=["default", "speculate"])


def book(key):
    return lambda state: {key: [document.page_content for document in library.invoke("book list")]}


def remember(state):
    write(f"note {ask('a idea')}")


def in_a_step():
    return row(book("b"), remember, book("c"))


def in_the_same_step():
    return row(lambda state: {**book("b")(state), "a": remember(state), **book("c")(state)})


def in_a_router():
    graph = graph_of("START before", before=book("b"), after=book("c"))
    return graph.add_conditional_edges("before", lambda state: remember(state) or "after", ["after"])


def in_a_reducer():
    def keep(old, new):
        write(f"note {new}")
        return new

    class Noting(State):
        kept: Annotated[str, keep]

    return row(book("b"), lambda state: {"kept": ask("a idea")}, book("c"), schema=Noting)


def in_a_handler():
    class Memory(BaseCallbackHandler):
        def on_llm_end(self, response, **details):
            write("note of an answer")

    return row(book("b"), say("a"), book("c")).compile().with_config(callbacks=[Memory()])


@either
@two_ways
@pytest.mark.parametrize("build", [in_a_step, in_the_same_step, in_a_router, in_a_reducer, in_a_handler])
def test_a_read_sees_a_write_made(same, options, build):
    # A reducer runs again whenever a checkpoint is read, so there is no checkpointer here.
    final = same(build, options=options, linger="a", watched=False).results[-1]
    assert len(final["c"]) > len(final["b"])


@either
def test_a_read_sees_a_write_made_in_a_sibling_branch(same, options):
    graph = graph_of("START remember, START quick after", remember=remember, quick=say("b"), after=look("c"))
    assert len(same(graph, options=options, parallel=True, linger="a").results[-1]["c"]) == 3


@two_ways
def test_a_write_that_the_scout_missed_makes_the_read_again(same):
    """The scout is misled about a branch, so its read does overtake the write."""

    def build():
        plan = {"write": False}

        @stepwise.harmless
        def change_plan():
            plan["write"] = True

        return row(
            say("a"),
            lambda s: change_plan(),
            lambda s: write("note late") if plan["write"] else None,
            look("b"),
        )

    seen = same(build, together="a b", declined="stale-read")
    assert seen.traffic.labels("read") == ["b", "b"]


@two_ways
@pytest.mark.parametrize("medium", ["memory", "file"])
def test_a_read_in_this_process_sees_a_write_that_no_tap_sees(same, tmp_path, medium):
    def build():
        memory, path = {"value": "old"}, tmp_path / os.urandom(4).hex()
        path.write_text("old")

        @stepwise.read_only
        def recall():
            return [memory["value"], path.read_text()]

        def change(state):
            if medium == "memory":
                memory["value"] = ask("a idea")
            else:
                path.write_text(ask("a idea"))

        return row(lambda s: {"b": recall()}, change, lambda s: {"c": recall()})

    final = same(build, linger="a").results[-1]
    assert final["b"] != final["c"]


def test_a_store_into_memory_does_not_spoil_an_http_read(same):
    memory = {}
    graph = row(say("a"), lambda state: memory.update(answer=state["a"]), look("b"))
    assert same(graph, together="a b").traffic.labels("read") == ["b"]
