"""Plugins are found through real entry points, and one that fails costs the others nothing."""

import ast
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import stepwise
from stepwise import extend, plugins
from stepwise.plugins.registry import Registry
from stepwise.runtime import errors
from tests.support import forked

GOOD = """
    from stepwise.extend import Finding, Trace

    def stepwise_taps():
        return {"json": lambda: None}

    def stepwise_knowledge():
        return {"shop.price": "pure"}

    def stepwise_endpoint_kinds():
        return {"pigeon": "a kind"}

    def stepwise_trace_readers():
        return {"diary": lambda path: [Trace("1", path.stem, 0, "on")], "stepwise": lambda path: 1 / 0}

    def stepwise_findings(traces):
        yield Finding(code="many", message=f"{len(traces)} runs")
"""
BROKEN = {
    "import no_such_library": "failed to load: ModuleNotFoundError (No module named 'no_such_library')",
    "def (": "failed to load: SyntaxError",
    "raise SystemExit(3)": "failed to load: SystemExit",
    "raise ValueError('sk-secret')": "failed to load: ValueError",
    "def stepwise_tap(): ...": "stepwise_tap is not a hook",
    "def stepwise_knowledge(extra): ...": "failed to load: PluginValidationError",
    "def stepwise_knowledge(): return {'a': 'nice'}": "a fact is one of",
    "def stepwise_knowledge(): return ['a']": "failed to answer stepwise_knowledge",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as an installer would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(plugins, "registry", Registry())
    monkeypatch.setattr(errors, "_said", set())

    def install(name, source):
        module = f"plugin_{name}"
        monkeypatch.delitem(sys.modules, module, raising=False)
        (tmp_path / f"{module}.py").write_text(textwrap.dedent(source))
        (info := tmp_path / f"{module}-1.2.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[stepwise]\n{name} = {module}\n")

    return install


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_each_hook_is_answered_and_a_built_in_keeps_its_name(install, tmp_path):
    install("good", GOOD)
    assert ("good", "json") in [tap[:2] for tap in plugins.taps()]
    assert ("stepwise.libraries", "httpx") in [tap[:2] for tap in plugins.taps()]
    assert plugins.knowledge()["shop.price"] == "pure"
    assert plugins.endpoint_kinds()["pigeon"] == "a kind"
    assert extend.Finding(code="many", message="0 runs") in plugins.findings([])
    (file := tmp_path / "monday.txt").write_text("{}")
    readers = plugins.trace_readers()
    assert readers["diary"](file)[0].graph == "monday"
    assert readers["stepwise"](file) is None
    assert plugins.registry.plugins["good"].error is None


@pytest.mark.parametrize(("source", "said"), BROKEN.items(), ids=range(len(BROKEN)))
def test_a_broken_plugin_is_named_and_skipped(install, caplog, source, said):
    install("bad", source)
    install("good", GOOD)
    assert plugins.knowledge()["shop.price"] == "pure"
    assert "a" not in plugins.knowledge()
    (message,) = caplog.messages
    assert "'bad'" in message and said in message and "uninstall plugin_bad" in message
    assert "sk-secret" not in message


def test_the_command_lists_plugins_and_fails_for_a_broken_one(install):
    install("good", GOOD)
    shown = forked.command("plugins")
    assert shown.returncode == 0
    assert "stepwise.libraries (built in)" in shown.stdout
    assert "good (plugin_good 1.2)" in shown.stdout and "endpoint kinds: pigeon" in shown.stdout
    install("bad", "import no_such_library")
    shown = forked.command("plugins", "--json")
    listed = {plugin["name"]: plugin for plugin in json.loads(shown.stdout)["plugins"]}
    assert shown.returncode == 1
    assert "no_such_library" in listed["bad"]["error"] and listed["bad"]["hooks"] == {}
    assert listed["good"]["hooks"]["taps"] == ["json"]


def test_a_run_outlives_a_tap_that_cannot_be_installed(install):
    install("bad", "def stepwise_taps(): return {'json': lambda: 1 / 0}")
    ran = python("-c", "from stepwise import extend; print(extend.wrap_function(lambda: 7)())")
    assert ran.stdout == "7\n"
    assert "'bad' failed to tap json: ZeroDivisionError" in ran.stderr


def test_what_plugins_may_import_is_fixed_and_light():
    assert sorted(extend.__all__) == [
        "Call", "Endpoint", "EndpointError", "EndpointKind", "Fact", "Finding", "Runs", "Span", "Trace",
        "comparable", "flush", "listen", "patch", "record_usage", "tap", "wrap_function",
    ]  # fmt: skip
    assert all(getattr(extend, name) for name in extend.__all__)
    assert python("-c", "import sys, stepwise.extend; print('langgraph' in sys.modules)").stdout == "False\n"


def test_our_own_plugins_import_only_what_is_public():
    sources = list((Path(__file__).parents[2] / "plugins").glob("*/stepwise_*/*.py"))
    public = {"stepwise", "stepwise.extend"} | {f"stepwise.{name}" for name in stepwise.__all__}
    public |= {f"stepwise.extend.{name}" for name in extend.__all__}
    assert sources
    for source in sources:
        for node in ast.walk(ast.parse(source.read_text())):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + each.name for each in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            assert {name for name in names if name.partition(".")[0] == "stepwise"} <= public, source
