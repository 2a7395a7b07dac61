import json
import subprocess
import sys

from stepwise.cli.demo import server


def test_the_demo_runs_with_no_key_and_ignores_proxies(command, monkeypatch):
    for name in ("HTTP_PROXY", "all_proxy", "OPENAI_PROXY", "LANGSMITH_ENDPOINT"):
        monkeypatch.setenv(name, "unusable://127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "true")
    done = command("demo")
    assert (done.returncode, done.stderr) == (0, "")
    assert "stand-in" in done.stdout
    assert "The results are equal." in done.stdout
    assert "* write_reply" in done.stdout

    report = json.loads(command("show", "--json").stdout)
    assert len(report["steps"]) == 12
    assert report["early_calls"] >= 12
    assert all(step["network_ms"] is not None and step["tokens"]["output"] for step in report["steps"])


def test_the_server_leaves_when_its_parent_does():
    done = subprocess.run([sys.executable, "-I", server.__file__], input="", capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stdout.strip().isdigit()
