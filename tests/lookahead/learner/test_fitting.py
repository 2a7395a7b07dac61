"""Templates are fitted to three runs, and must give the requests of a fourth."""

import gzip
import json
import random
from types import SimpleNamespace

import httpx
import pytest

from stepwise.libraries.http.httpx_tap import _Httpx
from stepwise.lookahead.learner import documents
from stepwise.lookahead.learner.exchanges import copy_body
from stepwise.lookahead.learner.fitting import fit_site
from stepwise.lookahead.learner.run_log import RunLog, RunRecord
from stepwise.lookahead.learner.sources import PENDING, Absent, Source

ORIGIN = "https://models.example.com"
WORDS = ['"quoted"', "naïve", "line\nbreak", "back\\slash", *(f"word{n}" for n in range(50))]


def state_of(seed):
    dice = random.Random(seed)

    def text(words):
        return " ".join(dice.choices(WORDS, k=words))

    pages = [{"title": f"Page {dice.random()}", "text": f" {text(60)}\n"} for _ in range(2 + seed % 3)]
    history = [{"role": "user", "content": text(3)} for _ in range(1 + seed % 3)]
    return {"question": text(5), "pages": pages, "history": history}


def log_of(state, prompts):
    log, step = RunLog(), SimpleNamespace(sites={}, exchanges=[])
    log.add_input(Source("input", "step"), state)
    for prompt in prompts:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        wire = SimpleNamespace(url=f"{ORIGIN}/chat?key=k3y", body=json.dumps({"messages": messages}).encode())
        document, secrets = documents.of_request(wire.url, wire.body)
        made = SimpleNamespace(document=document, secrets=secrets, wire=wire, origin=ORIGIN, sender=b"", reply=PENDING)
        log.add_request(step, "site", made)
    return log


def fitted(prompts):
    records = []
    for state in map(state_of, range(3)):
        records.append(RunRecord(log := log_of(state, prompts(state))))
        records[-1].note_encodings("site", log.made["site"])
    return fit_site("site", records)


def each(shown):
    return lambda s: [f"Q: {s['question']}\n{shown(page, n)}\nRelevant?" for n, page in enumerate(s["pages"])]


def judges(context):
    return lambda s: [f"Judge the {aspect}:\n{context(s)}\nNow {aspect}." for aspect in ("tone", "facts", "risk")]


LEARNT = {
    "whole": each(lambda page, n: page["text"]),
    "stripped": each(lambda page, n: page["text"].strip()),
    "escaped": each(lambda page, n: json.dumps({"text": page["text"]})),
    "repr": each(lambda page, n: repr(page)),
    "cut": each(lambda page, n: page["text"][:100]),
    "numbered item": each(lambda page, n: f"{n + 1}. {page['title']}"),
    "first two": lambda s: [page["text"] for page in s["pages"][:2]],
    "joined": judges(lambda s: "\n--\n".join(page["text"] for page in s["pages"])),
    "numbered": judges(lambda s: "\n".join(f"[{n}] {page['text']}" for n, page in enumerate(s["pages"], 1))),
    "dumped": judges(lambda s: json.dumps(s["pages"], indent=2)),
}
FROM_THE_FIRST_REQUEST = {
    "formatted": judges(lambda s: "|".join(page["title"].upper() + page["text"][::-1] for page in s["pages"])),
    "conversation": lambda s: [
        [{"role": "system", "content": role}, *({"role": "human", "text": m["content"]} for m in s["history"])]
        for role in "ab"
    ],
}


@pytest.mark.parametrize("name", [*LEARNT, *FROM_THE_FIRST_REQUEST])
def test_a_template_gives_the_bytes_of_a_new_run(name):
    prompts, known = (LEARNT | FROM_THE_FIRST_REQUEST)[name], int(name in FROM_THE_FIRST_REQUEST)
    template, state = fitted(prompts), state_of(5)
    real, so_far = log_of(state, prompts(state)).made["site"], log_of(state, prompts(state)[:known])
    assert template.count(so_far.document) == len(real) and "k3y" not in repr(template)
    for index, request in list(enumerate(real))[known:]:
        document = template.at(index).fill(so_far.document, index)
        assert template.encoding.encode(document, ORIGIN, request.secrets) == (request.wire.url, request.wire.body)


def test_nothing_fits_text_that_comes_from_nowhere():
    assert fitted(each(lambda page, n: page["text"][::-1])) is None


def test_a_slot_is_not_filled_where_the_examples_left_its_transform_open():
    template = fitted(lambda s: [page["title"] for page in s["pages"]])
    odd = log_of({"pages": [{"title": ' A "title" '}]}, [])
    with pytest.raises(Absent):
        template.at(0).fill(odd.document, 0)


def test_a_stream_is_joined_by_its_parts():
    events = [
        {"id": "1", "choices": [{"index": n, "delta": {"content": word}}]}
        for n, word in zip([0, 1, 0], "abc", strict=True)
    ]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    assert sorted(documents.of_reply(body.encode()).values()) == ["ac", "b"]


def test_a_compressed_stream_is_copied_as_its_caller_reads_it():
    packed, copies = gzip.compress(b"data: one\n\n"), []
    response = httpx.Response(200, headers={"content-encoding": "gzip"}, content=iter([packed[:9], packed[9:]]))
    client = _Httpx(httpx, httpx.Request("GET", "http://127.0.0.1"), is_async=False)
    assert copy_body(client, response, copies.append) and not copies
    assert response.read() == b"data: one\n\n"
    assert [body() for body in copies] == [b"data: one\n\n"]
