"""An untested LangGraph is judged by how it behaves, once, and restrictions are never dropped in silence."""

import ast
import json
import re
import subprocess
from pathlib import Path

import pytest

import stepwise
from stepwise.graph import versions
from stepwise.graph.functions import wrap_function
from stepwise.runtime import errors
from stepwise.settings import scopes
from tests.support.server import server
from tests.support.steps import ask, row, say
from tests.support.watching import GIVEN, watch

TWO = row(say("a"), say("b"))

# Each is a change that a later LangGraph might make. The self-check's process loads it as `sitecustomize`.
RUNS_TASKS_ANOTHER_WAY = """
import types
from langgraph.pregel import _runner, main
twin = main.PregelRunner.tick
main.PregelRunner.tick = types.FunctionType(twin.__code__, dict(vars(_runner)))
main.PregelRunner.tick.__kwdefaults__ = twin.__kwdefaults__
"""
APPLIES_WRITES_IN_REVERSE = """
from langgraph.channels import BinaryOperatorAggregate as Channel
update = Channel.update
Channel.update = lambda self, values: update(self, list(values)[::-1])
"""
MOVES_A_PRIVATE_NAME = "from langgraph.pregel import _read, main\ndel _read.DEFAULT_BOUND"


@pytest.fixture
def new_process(new_process, monkeypatch):
    """Call it to forget what this process has decided of LangGraph 99.0."""
    monkeypatch.setattr(versions, "installed", lambda package="langgraph": "99.0.0")

    def forget():
        monkeypatch.setattr(versions, "decided", None)
        monkeypatch.setattr(scopes, "unenforceable", None)
        errors._said.discard("langgraph")

    forget()
    return forget


def checking_gives(monkeypatch, support):
    monkeypatch.setattr(versions, "_run_self_check", lambda: support)


def test_a_release_that_passes_is_sped_up_and_checked_once(new_process, home, monkeypatch, caplog):
    assert watch(stepwise.wrap(TWO.compile()), "invoke", together="a b").traffic.meetings[0].met
    assert caplog.messages == []
    (saved,) = [json.loads(file.read_text()) for file in (home / "self-checks").iterdir()]
    assert (saved["version"], saved["subject"]["langgraph"], saved["lookahead"]) == (1, "99.0.0", True)

    checking_gives(monkeypatch, versions.Support(False, False, "checked again"))
    new_process()
    assert versions.support(home) == versions.FULL
    new_process()
    monkeypatch.setattr(versions, "installed", lambda package="langgraph": "99.0.1")
    assert versions.support(home).problem == "checked again"


@pytest.mark.parametrize(
    ("change", "hooks", "problem"),
    [
        pytest.param(RUNS_TASKS_ANOTHER_WAY, False, "restrictions", id="tasks"),
        pytest.param(APPLIES_WRITES_IN_REVERSE, True, "other calls", id="writes"),
        pytest.param(MOVES_A_PRIVATE_NAME, False, "DEFAULT_BOUND", id="name"),
    ],
)
def test_the_self_check_notices_a_change(home, tmp_path, monkeypatch, change, hooks, problem):
    (tmp_path / "sitecustomize.py").write_text(change)
    monkeypatch.syspath_prepend(tmp_path)
    support = versions.check(home)
    assert (support.hooks, support.lookahead) == (hooks, False)
    assert problem in support.problem


@pytest.mark.parametrize("content", ["{", "[]", '{"version": 1}'])
def test_a_damaged_result_is_made_again(new_process, home, monkeypatch, content):
    checking_gives(monkeypatch, versions.FULL)
    versions.support(home)
    (file,) = (home / "self-checks").iterdir()
    file.write_text(content)
    new_process()
    assert versions.support(home) == versions.FULL
    assert json.loads(file.read_text())["hooks"]


def test_a_check_that_could_not_run_is_not_remembered(home, monkeypatch):
    monkeypatch.setattr(versions, "TIMEOUT_S", 0)
    assert subprocess.TimeoutExpired.__name__ in versions.check(home).problem
    assert list(home.iterdir()) == []


def test_without_lookahead_runs_are_traced_and_confined(monkeypatch, caplog):
    checking_gives(monkeypatch, versions.Support(True, False, "calls did not start early"))
    stepwise.wrap(TWO.compile())
    graph = stepwise.wrap(TWO.compile())
    seen = watch(graph, "invoke", linger="a")
    assert (seen.traffic.peak, len(seen.spans("model"))) == (1, 2)
    (warning,) = caplog.messages
    assert "99.0.0" in warning and "not sped up" in warning
    traffic = server.expect()
    with pytest.raises(stepwise.StepwiseError, match="local_only"), stepwise.scope(local_only=True):
        graph.invoke(GIVEN)
    assert traffic.log == []


@pytest.mark.parametrize("by", ["config", "with_config", "option", "step", "outer block", "inner block"])
def test_without_hooks_a_restricted_run_is_refused(way, monkeypatch, by):
    def confined_inside(state):
        with stepwise.scope(local_only=True):
            return {"a": ask("a why")}

    checking_gives(monkeypatch, versions.Support(False, False, "a run was not traced"))
    config = {"configurable": {"stepwise": {"regions": ["eu"]}}}
    options = {"option": {"local_only": True}, "step": {"steps": {"step1": {"local_only": True}}}}.get(by, {})
    with stepwise.scope(local_only=by == "outer block"):
        graph = stepwise.wrap((row(confined_inside) if by == "inner block" else TWO).compile(), **options)
        graph = graph.with_config(config) if by == "with_config" else graph
        seen = watch(graph, way, config=config if by == "config" else None)
    assert "cannot be enforced" in str(seen.error)
    assert seen.traffic.log == []


def test_without_hooks_other_runs_go_on_and_a_restricted_function_is_refused(monkeypatch):
    checking_gives(monkeypatch, versions.Support(False, False, "a run was not traced"))
    server.expect()
    assert stepwise.wrap(TWO.compile()).invoke(GIVEN) == TWO.compile().invoke(GIVEN)
    with pytest.raises(stepwise.StepwiseError, match="cannot be enforced"):
        wrap_function(ask, local_only=True)("a why")


PRIVATE = re.compile(
    r"^(langgraph|langchain\.agents)(\.\w+)*\.(_[a-zA-Z]|main\b|tool_node\b|factory\b|chat_agent_executor\b)"
)


def names_in(path):
    """What a module imports, and each string in it, since the scout's rules name functions by strings."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", ""), alias.name])) for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_only_one_module_has_langgraphs_private_names():
    package = Path(stepwise.__file__).parent
    mentions = [path for path in package.rglob("*.py") if re.search("langgraph|langchain", path.read_text())]
    holders = {path for path in mentions if any(map(PRIVATE.match, names_in(path)))}
    assert holders == {package / "run" / "compat.py"}
