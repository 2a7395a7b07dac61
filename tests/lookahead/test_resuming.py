"""A step that the scout picks up from the real run's variables goes on from the place where the real run is.

Those variables hold the values of a loop's latest iteration, so in the scout's earlier ones they give other prompts.
"""

import os
import random
import time

import pytest

import stepwise
from tests.support.harness import compare
from tests.support.modules import load
from tests.support.steps import aask, ask, llm, row, search
from tests.support.watching import watch


def pages_in_a_for_loop(state):
    notes = []
    for site in "abc":
        page = search(f"page{site} {state['question']}")
        notes.append(llm.invoke(f"{site} {page}").content)
    return {"a": ask("d " + " ".join(notes))}


def prompts_made_of_the_page_alone(state):
    notes = []
    for site in "abc":
        page = search(f"page{site} {state['question']}")
        notes.append(ask(f"a {page}"))
    return {"a": ask("d " + " ".join(notes))}


def pages_in_a_while_loop(state):
    notes, sites = [], ["a", "b", "c"]
    while sites:
        site = sites.pop(0)
        page = search(f"page{site} {state['question']}")
        notes.append(ask(f"{site} {page}"))
    return {"a": ask("d " + " ".join(notes))}


def note_on(site, state):
    page = search(f"page{site} {state['question']}")
    return ask(f"{site} {page}")


def a_helper_in_a_comprehension(state):
    return {"a": ask("d " + " ".join([note_on(site, state) for site in "abc"]))}


def a_helper_on_three_lines(state):
    first = note_on("a", state)
    second = note_on("b", state)
    third = note_on("c", state)
    return {"a": ask(f"d {first} {second} {third}")}


def a_name_that_is_used_again(state):
    page = search(f"pagea {state['question']}")
    first = ask(f"a {page}")
    page = search(f"pageb {state['question']}")
    second = ask(f"a {page}")
    return {"a": ask(f"d {first} {second}")}


def a_guard_in_the_last_iteration(state):
    notes = []
    for site in "abc":
        page = search(f"page{site} {state['question']}")
        if "pagec" in page[0]:
            return {"a": "refused"}
        notes.append(ask(f"{site} {page}"))
    return {"a": ask(f"d {state['question']}")}


def a_iteration_that_is_skipped(state):
    notes = []
    for site in "abce":
        page = search(f"page{site} {state['question']}")
        if "pageb" in page[0]:
            continue
        notes.append(ask(f"{site} {page}"))
        notes.append(ask(f"f {site}"))
    return {"a": ask("d " + " ".join(notes))}


def a_value_that_holds_nothing_back(state):
    notes = []
    for site in "abc":
        prompt = f"a {site} {time.time() > 0}"
        notes.append(ask(prompt))
        notes.append(ask(f"f {site}"))
    return {"a": ask("d " + " ".join(notes))}


def a_break_in_a_later_iteration(state):
    notes = []
    for site in "abce":
        page = search(f"page{site} {state['question']}")
        notes.append(llm.invoke(f"c {site} {page}").content)
        if "pagec" in page[0]:
            break
    return {"a": ask(f"d {page}") + ask(f"h {len(notes)}")}


def a_helper_that_is_also_called_after_the_loop(state):
    notes = []
    for site in "abce":
        page = search(f"page{site} {state['question']}")
        if "pageb" not in page[0]:
            notes.append(note_on(site, state))
    return {"a": ask(f"d {page}") + ask(f"h {len(notes)}")}


def a_call_that_one_iteration_leaves_out(state):
    notes, sites = [], list("abce")
    while sites and (site := sites.pop(0)):
        page = search(f"page{site} {state['question']}")
        notes.append(llm.invoke(f"c {site} {page}").content)
        if "pageb" not in page[0]:
            notes.append(ask(f"a {page}"))
    return {"a": ask(f"d {page}")}


async def pages_in_an_async_step(state):
    notes = []
    for site in "abc":
        page = search(f"page{site} {state['question']}")
        notes.append(await aask(f"{site} {page}"))
    return {"a": await aask("d " + " ".join(notes))}


STEPS = [
    pages_in_a_for_loop,
    prompts_made_of_the_page_alone,
    pages_in_a_while_loop,
    a_helper_in_a_comprehension,
    a_helper_on_three_lines,
    a_name_that_is_used_again,
    a_guard_in_the_last_iteration,
    a_iteration_that_is_skipped,
    a_value_that_holds_nothing_back,
    a_break_in_a_later_iteration,
    a_helper_that_is_also_called_after_the_loop,
    a_call_that_one_iteration_leaves_out,
    pages_in_an_async_step,
]


@pytest.mark.parametrize("step", STEPS)
def test_no_request_is_sent_that_the_step_does_not_make(step):
    compare("ainvoke" if step is pages_in_an_async_step else "invoke", row(step), unhurried=True)


def batches(state):
    notes = []
    for site in "abc":
        page = search(f"page{site} {state['question']}")
        notes += [each.content for each in llm.batch([f"a {site} {page}", f"b {page}"])]
    return {"a": ask(f"h {len(notes)}")}


async def async_batches(state):
    notes = []
    for site in "abc":
        page = search(f"page{site} {state['question']}")
        notes += [each.content for each in await llm.abatch([f"a {site} {page}", f"b {page}"])]
    return {"a": await aask(f"h {len(notes)}")}


@pytest.mark.parametrize(("way", "step"), [("invoke", batches), ("ainvoke", async_batches)])
def test_nor_where_each_iteration_makes_several_calls_at_once(way, step):
    compare(way, row(step), unhurried=True, parallel=True)


@pytest.mark.parametrize("mode", ["on", "observe"])
def test_the_trace_does_not_say_that_a_later_iterations_call_could_have_gone_with_the_first(mode):
    graph = stepwise.wrap(row(prompts_made_of_the_page_alone).compile(), mode=mode)
    assert [span.needs for span in watch(graph, "invoke", unhurried=True).spans("model")[:3]] == [None] * 3


LINES = [
    "page = search(f'page{site} {question}')",
    "page = search(f'more{site} {question}')",
    "page = [f'{site} {time.time() > 0}']",
    "page = [f'{site} {os.getpid() > 0}']",
    "notes.append(ask(f'a {page}'))",
    "notes.append(ask(f'b {site} {page}'))",
    "notes.append(llm.invoke(f'c {site} {page}').content)",
    "notes.append(ask(f'f {site}'))",
    "notes.append(ask('f again'))",
    "notes.append(note_on(site, state))",
    "notes += [each.content for each in llm.batch([f'a {site} {page}', f'b {page}'])]",
    "notes.append(ask(f'e {notes[-1:]}'))",
    "if 'pageb' in page[0]: continue",
    "if 'pagea' not in page[0]: notes.append(ask(f'g {site}'))",
    "if 'pagec' in page[0]: break",
    "if 'pagec' in page[0]: return {'a': 'refused'}",
]
LOOPS = ["for site in 'abce':", "for _, site in enumerate(sites):", "while sites and (site := sites.pop(0)):"]
ENDS = ["ask('d ' + ' '.join(notes))", "ask(f'd {question}')", "ask(f'd {page}') + ask(f'h {len(notes)}')"]


PRELUDE = "import os, time\nfrom tests.lookahead.test_resuming import ask, llm, note_on, search\ndef step(state):"


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_SEEDS", 12))))
def test_nor_in_a_generated_loop(seed, tmp_path):
    dice = random.Random(seed)
    body = [dice.choice(LINES[:4]), *dice.choices(LINES, k=dice.randint(1, 5))]
    lines = ["notes, sites, question = [], list('abce'), state['question']", dice.choice(LOOPS)]
    lines += [f"    {line}" for line in body] + [f"return {{'a': {dice.choice(ENDS)}}}"]
    module = load(tmp_path / "generated.py", "\n    ".join([PRELUDE, *lines]))
    compare("invoke", row(module.step), unhurried=True, parallel=True)
