"""Every example in the manual is run or checked."""

import ast
import asyncio
import contextlib
import inspect
import json
import logging
import os
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

import stepwise
from stepwise.cli.app import app
from stepwise.settings import options
from stepwise.trace import store
from tests.docs.manual import PAGES, ROOT, blocks, name_of
from tests.support.server import URL, server

HERE = Path(__file__).parent
LANGUAGES = {"", "python", "toml", "json", "sh", "text", "yaml", "ini", "console"}


def pages_with(wanted):
    return pytest.mark.parametrize("page", [page for page in PAGES if any(map(wanted, blocks(page)))], ids=name_of)


def blocks_with(wanted):
    found = [(page, block) for page in PAGES for block in blocks(page) if wanted(block)]
    return pytest.mark.parametrize(("page", "block"), found, ids=[f"{name_of(p)}:{b.line}" for p, b in found])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The reader's project, whose provider clients reach the stand-in."""
    shutil.copytree(HERE / "app", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for provider, url in {"OPENAI": f"{URL}/v1", "ANTHROPIC": URL}.items():
        monkeypatch.setenv(f"{provider}_BASE_URL", url)
        monkeypatch.setenv(f"{provider}_API_KEY", "test-key")
    server.expect()
    yield tmp_path
    # DBOS logs to the stream that this test captured. The next worker would flush it after it has closed.
    logging.getLogger("dbos").handlers.clear()
    for name, module in list(sys.modules.items()):
        if vars(module).get("__file__") and Path(module.__file__).is_relative_to(tmp_path):
            del sys.modules[name]


def surroundings(page, names):
    """`pages/NAME.py` may have a context manager `around(names)`, for what that page's examples take as given.

    It may yield a function, which gets each block once that has run, and what it printed.
    """
    file = HERE / "pages" / f"{page.stem.replace('-', '_')}.py"
    return runpy.run_path(str(file))["around"](names) if file.exists() else contextlib.nullcontext()


def execute(file, names):
    code = compile(file.read_text(), file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if inspect.iscoroutine(outcome := eval(code, names)):
        asyncio.run(outcome)


@pages_with(lambda block: block.language == "python" and block.mark != "from")
def test_a_pages_python_runs_from_top_to_bottom(page, folder, capsys):
    import myapp

    names = {name: getattr(myapp, name) for name in myapp.__all__}
    names |= {"__name__": "example", "stepwise": stepwise, "graph": stepwise.wrap(myapp.graph)}
    with surroundings(page, names) as after:
        for block in blocks(page):
            if block.mark == "file" or (block.language == "python" and not block.mark):
                file = folder / (block.path or f"line_{block.line}.py")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(block.text)
                if block.language == "python":
                    execute(file, names)
            elif block.mark == "append":
                with (folder / block.path).open("a") as file:
                    file.write(f"\n{block.text}")
            for words in command_lines(block) if block.mark == "run" else ():
                assert store.flush(60)
                assert not app([*map(os.path.expandvars, words)], standalone_mode=False), capsys.readouterr()
            if after:
                after(block, capsys.readouterr().out)


@blocks_with(lambda block: block.language == "toml")
def test_toml_is_accepted_as_settings(page, block, folder):
    given = tomllib.loads(block.text)
    if {"project", "tool", "build-system"} & set(given):  # a pyproject.toml
        return
    others = [tomllib.loads(other.text) for other in blocks(page) if other.language == "toml"]
    endpoints = {name: value for other in [*others, given] for name, value in other.get("endpoints", {}).items()}
    (folder / "stepwise.toml").write_text(block.text)
    assert set(given) <= options.load(endpoints=endpoints).model_fields_set


def test_json_parses_and_quotations_are_current():
    def lines(text):
        return "\n".join(line.strip() for line in text.splitlines() if line.strip())

    for page in PAGES:
        for block in blocks(page):
            where = f"{name_of(page)}:{block.line}"
            assert block.language in LANGUAGES, f"{where}: nothing checks a block of {block.language}"
            if block.language == "json":
                json.loads(block.text)
            if block.mark == "from":
                source = (ROOT / block.path).read_text(encoding="utf-8")
                assert lines(block.text) in lines(source), f"{where} is no longer in {block.path}"


def command_lines(block):
    for line in block.text.replace("\\\n", " ").splitlines() if block.language in ("", "sh", "console") else ():
        before, found, rest = line.partition("stepwise ")
        if found and all("=" in word or word in ("uv", "run", "$") for word in before.split()):
            yield shlex.split(rest.replace("[", "").replace("]", ""), comments=True)


@blocks_with(lambda block: any(True for _ in command_lines(block)))
def test_command_lines_name_real_commands_and_options(page, block):
    for words in command_lines(block):
        command = typer.main.get_command(app)
        while words and not words[0].startswith("-") and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        ours = words[: next((at for at, word in enumerate(words) if word in ("|", ">", "&", "&&")), None)]
        context = command.context_class(command, **command.context_settings)
        _, left_over, _ = command.make_parser(context).parse_args(ours)
        assert not left_over
