import json

APP = """
import sqlite3
from typing import TypedDict
import stepwise
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

llm = ChatOpenAI(model="m", api_key="none", base_url="http://127.0.0.1:9/v1")

class State(TypedDict, total=False):
    question: str
    items: list[str]
    a: str
    b: list
    c: str

def look_up(text):
    sqlite3.connect("notes.db").execute("select * from notes")

def first(state):
    return {"a": llm.invoke(state["question"]).content}

def each(state):
    return {"b": [llm.invoke(item).content for item in state["items"]]}

def last(state):
    look_up(state["a"])
    return {"c": llm.invoke("again " + state["question"]).content}

graph = StateGraph(State).add_sequence([first, each, last]).add_edge(START, "first").compile()
"""


def explained(command, tmp_path, source, *arguments):
    (tmp_path / "app.py").write_text(source)
    done = command("explain", "app:graph", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_names_the_obstacle_and_the_fix_works(command, tmp_path):
    found = json.loads(explained(command, tmp_path, APP, "--json"))
    assert found["depth"] == {"plain": 5, "on": 2, "speculate": 1}
    (obstacle,) = found["decisions"]
    assert (obstacle["code"], obstacle["step"]) == ("not-understood", "last")
    assert obstacle["site"].endswith("app.py:18")
    assert not (tmp_path / "notes.db").exists()

    fixed = json.loads(explained(command, tmp_path, f"{APP}graph = {obstacle['fix']}\n", "--json"))
    assert (fixed["depth"]["on"], fixed["decisions"]) == (1, [])


def test_it_reads_the_input_that_is_given(command, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps({"question": "why", "items": list("abcdef")}))
    text = explained(command, tmp_path, APP, "--input", "in.json")
    assert "8 calls in a row become 2" in text
    assert text.count("each: model call, early, at app.py:24") == 6


def test_a_call_that_only_comes_sooner_is_not_called_early(command, tmp_path):
    source = APP.replace('look_up(state["a"])', "pass").replace('"again " + state["question"]', 'state["b"][-1]')
    assert "last: model call, in order" in explained(command, tmp_path, source)


def test_a_chain_gains_nothing(command, tmp_path):
    chain = APP.replace('llm.invoke("again " + state["question"])', 'llm.invoke(state["a"])').replace(
        "each, last", "last"
    )
    assert "Nothing runs early: 2 calls in a row" in explained(command, tmp_path, chain)


def test_it_makes_up_the_keys_that_a_prompt_template_takes_from_the_state(command, tmp_path):
    templated = APP.replace('llm.invoke(state["question"])', '(Prompt.from_template("{question}") | llm).invoke(state)')
    text = explained(command, tmp_path, f"from langchain_core.prompts import ChatPromptTemplate as Prompt\n{templated}")
    assert "5 calls in a row become 2" in text


def test_a_loop_over_a_coming_answer_is_named_as_a_loop(command, tmp_path):
    source = APP.replace('state["items"]', 'state["a"].splitlines()')
    decisions = json.loads(explained(command, tmp_path, source, "--json"))["decisions"]
    undecided = [(each["step"], each["reason"]) for each in decisions if each["code"] == "undecided"]
    assert undecided == [("each", "the number of iterations of a loop here is not known yet")]


PERSONAL = """
from dataclasses import dataclass
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime

llm = ChatOpenAI(model="m", api_key="none", base_url="http://127.0.0.1:9/v1")

@dataclass
class Context:
    languages: list

def translate(state, config, runtime: Runtime[Context]):
    return {"all": [llm.invoke(to + config["configurable"]["text"]).content for to in runtime.context.languages]}

graph = StateGraph(dict, context_schema=Context).add_sequence([translate]).add_edge(START, "translate").compile()
"""


def test_it_takes_a_config_and_a_runtime_context(command, tmp_path):
    (tmp_path / "config.json").write_text('{"configurable": {"text": "hello"}}')
    (tmp_path / "context.json").write_text('{"languages": ["de", "fr", "es"]}')
    flags = "--config", "config.json", "--context", "context.json", "--json"
    assert json.loads(explained(command, tmp_path, PERSONAL, *flags))["depth"] == {"plain": 3, "on": 1, "speculate": 1}
