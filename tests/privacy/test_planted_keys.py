"""A key planted anywhere in an app is in no file, log, span or report of ours, and only the user can read our files."""

import base64
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import URL, server

HERE = Path(__file__).parent
PLANTED = re.compile(rb"PLANTED0\w*|" + base64.b64encode(b"user:PLANTED0")[:16])
SETTINGS = f"""
store_content = true
speculate = true
cache_retrievals = "1h"
cache_embeddings = "1h"

[endpoints.down]
kind = "openai"
url = "http://127.0.0.1:{{closed}}/v1"
api_key_env = "GATEWAY"

[endpoints.far]
kind = "anthropic"
url = "{URL}"
api_key_env = "GATEWAY"

[[routes]]
models = ["routed"]
interactive = ["far", "down"]
"""
COMMANDS = [
    "runs",
    "show",
    "show --json",
    "stats --json",
    "audit",
    "audit --json",
    "whatif --model-rtt 1s --json",
    "diff --json",
    "explain careless:graph",
    "explain careless:graph --json",
    "cache --json",
]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """The folder in which the session ran. It is also that process's home and its place for temporary files."""
    from stepwise.serving.llama.launch import free_port

    folder = tmp_path_factory.mktemp("session")
    (folder / "stepwise.toml").write_text(SETTINGS.format(closed=free_port()))
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_DATA_HOME"), str(folder))
    keys = {"SERVICE_TOKEN": "PLANTED0variable", "GATEWAY": "PLANTED0endpoint_key"}
    variables = {name: value for name, value in os.environ.items() if not name.startswith("STEPWISE_")}
    traffic = server.expect()
    done = subprocess.run(
        [sys.executable, HERE / "session.py", *COMMANDS],
        cwd=folder,
        env=variables | places | keys | {"STAND_IN": URL, "STEPWISE_STRICT": "1"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    sent = "".join(request.key for request in traffic.log)
    assert all(key in sent for key in [*keys.values(), "PLANTED0api_key", "PLANTED0query"])
    (folder / "printed").write_bytes(done.stdout + done.stderr)
    return folder


def test_no_planted_key_is_written_or_printed(session):
    files = {str(path.relative_to(session)): path.read_bytes() for path in session.rglob("*") if path.is_file()}
    assert {name: set(found) for name, data in files.items() if (found := PLANTED.findall(data))} == {}

    # So the search was through something.
    kept = {name.split("/")[1] for name in files if name.startswith("stepwise/")}
    assert kept >= {"traces", "cache", "history.json"}
    assert b"[redacted]" in files["printed"] and b"gen_ai.usage.input_tokens" in files["printed"]


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_nobody_else_can_enter_the_home_or_anything_directly_in_it(session):
    """The second holds even where the user chose a home that others can enter."""
    home = session / "stepwise"
    assert [path.name for path in [home, *home.iterdir()] if path.stat().st_mode & 0o077] == []
