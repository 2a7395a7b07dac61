"""Every patch is in the registry and in the manual, and a library is tapped as soon as it is imported."""

import json
import re
import sys
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import pytest

import stepwise
from stepwise.libraries import on_import
from stepwise.runtime.patches import Purpose
from tests.support.modules import run_script
from tests.support.server import server

pytestmark = pytest.mark.xdist_group("patches")
PACKAGE = Path(stepwise.__file__).parent
MANUAL = Path(__file__).parents[2] / "docs" / "patches.md"

# Searches every module and class of the process for code of ours, once all is patched and a graph has run.
SURVEY = """
    import json, os
    from stepwise.graph import inventory, wrapper
    from stepwise.runtime.patches import installed, name_of
    from stepwise.settings import options

    def foreign_owners():
        classes = {id(object): object}
        for cls in (queue := [object]):
            children = [child for child in type.__subclasses__(cls) if id(child) not in classes]
            classes |= {id(child): child for child in children}
            queue += children
        modules = [module for module in sys.modules.values() if type(module) is type(sys)]
        return [owner for owner in queue + modules if not name_of(owner).startswith(("stepwise", "__main__"))]

    def is_ours(value):
        value = value.__func__ if type(value) in (classmethod, staticmethod) else value
        if type(value) is type(is_ours):
            return value.__code__.co_filename.startswith(os.path.dirname(stepwise.__file__))
        acts = callable(value) or hasattr(type(value), "__get__")
        return acts and str(type(value).__module__).startswith("stepwise.")

    inventory.install_every_patch(options.load())
    with wrapper.wrapping_everything(), stepwise.scope(local_only=True):
        counting(2).compile().invoke({"n": 0})
        changed = [
            [name_of(owner), name, [name_of(base) for base in vars(type)["__mro__"].__get__(owner)[1:]]]
            if isinstance(owner, type) else [name_of(owner), name, []]
            for owner in foreign_owners() for name, value in list(vars(owner).items()) if is_ours(value)
        ]
        print(json.dumps({"registry": installed(), "changed": changed}))
"""


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    done = run_script(folder, SURVEY, STEPWISE_HOME=str(folder))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def rows_of_the_manual():
    """Each row's heading, its patterns of owners and its patterns of attributes."""
    for section in MANUAL.read_text().split("\n## ")[1:]:
        for owners, attributes in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE):
            yield section.partition("\n")[0], re.findall("`(.*?)`", owners), re.findall("`(.*?)`", attributes)


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def test_the_registry_holds_exactly_what_was_patched(survey):
    changed = {(owner, attribute) for owner, attribute, _ in survey["changed"]}
    assert ("threading.Thread", "start") in changed
    assert changed == {(owner, attribute) for owner, attribute, _ in survey["registry"]}


def test_no_code_assigns_to_a_method():
    """For the paths that the survey does not run. Strict mypy accepts such an assignment only with this mark."""
    assert [path.name for path in PACKAGE.rglob("*.py") if "method-assign" in path.read_text()] == []


def test_the_manual_names_every_patch(survey):
    bases = {owner: found for owner, _, found in survey["changed"]}

    def is_named(owner, attribute, purpose):
        for heading, owners, attributes in rows_of_the_manual():
            if heading == purpose and matches(owner, owners) and matches(attribute, [*attributes, "__init_subclass__"]):
                return True
            if heading == Purpose.SUBCLASSES and owners[0] in bases[owner] and matches(attribute, attributes):
                return True
        return False

    assert [patch for patch in survey["registry"] if not is_named(*patch)] == []
    assert all(f"\n## {purpose}\n" in MANUAL.read_text() for purpose in Purpose)


def test_the_manual_names_no_patch_that_is_gone(survey):
    gone = []
    for heading, owners, attributes in rows_of_the_manual():
        found = [patch for patch in survey["registry"] if patch[2] == heading and matches(patch[0], owners)]
        gone += [owner for owner in owners if not any(fnmatchcase(patch[0], owner) for patch in found)]
        if heading != Purpose.SUBCLASSES:
            gone += [name for name in attributes if not any(patch[1] == name for patch in found)]
    of_dspy = ["dspy._vendor.lm15.transports.*Transport", "stream", "_do_stream"]  # it is among the plugins' libraries
    assert gone == [*of_dspy, "dbos._serialization.DBOSDefaultSerializer", "deserialize"]  # only a worker installs that


IMPORTS_IN_A_STEP = """
    from stepwise import extend

    def ask(state):
        import openai
        client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
        reply = client.chat.completions.create(model="stand-in", messages=[{"role": "user", "content": "a why"}])
        return {"a": reply.choices[0].message.content}

    graph = stepwise.wrap(StateGraph(dict).add_node(ask).add_edge(START, "ask").compile())
    assert "openai" not in sys.modules
    with extend.listen() as traces:
        graph.invoke({})
        store.flush()
    print([(span.kind, span.output_tokens > 0) for span in traces[0].spans if span.kind != "step"])
"""


def test_a_library_that_a_step_imports_is_tapped_in_the_first_run(tmp_path):
    server.expect()
    done = run_script(tmp_path, IMPORTS_IN_A_STEP, f"{server.url}/v1")
    assert done.stdout == "[('model', True)]\n", done.stderr


def test_a_tap_waits_for_the_whole_package(tmp_path, monkeypatch):
    (tmp_path / "late_shop").mkdir()
    (tmp_path / "late_shop" / "__init__.py").write_text("from late_shop import client\nREADY = True\n")
    (tmp_path / "late_shop" / "client.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    on_import.when_imported("late_shop.client", lambda: seen.append(sys.modules["late_shop"].READY))
    on_import.catch_up()
    assert seen == []
    import_module("late_shop")
    assert seen == [True]
