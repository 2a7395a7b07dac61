"""The examples run as a user runs them: in processes of their own, on a copy of the folder."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest

from tests.support.server import URL, server

ROOT = Path(__file__).parents[2]
START_S = 90


@pytest.fixture(autouse=True)
def project(request, tmp_path, monkeypatch):
    for mark in request.node.iter_markers("needs"):
        if missing := [name for name in mark.args if not find_spec(name)]:
            pytest.skip(f"{missing[0]} is not installed. Run: uv run --group examples pytest tests/examples")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path / "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{URL}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    server.expect()


class Service:
    """A server that takes `--port`, with its output in a file."""

    def __init__(self, command, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*command, "--port", str(port)], stdout=output, stderr=output, start_new_session=True
            )

    def wait_until(self, ready):
        deadline = time.monotonic() + START_S
        while not ready():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)

    def answers(self, path):
        try:
            return httpx.get(self.url + path).is_success
        except httpx.TransportError:
            return False

    def stop(self):
        """As Ctrl-C would. Returns all that it printed."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            try:
                self.process.wait(30)
            except subprocess.TimeoutExpired:
                os.killpg(self.process.pid, signal.SIGKILL)
                raise
        return self.log.read_text()


@pytest.fixture
def start(tmp_path):
    started = []

    def begin(*command):
        started.append(Service(command, tmp_path / f"{len(started)}.log"))
        return started[-1]

    yield begin
    for service in started:
        service.stop()
