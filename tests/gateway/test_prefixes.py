"""Prefix reuse on the real llama-server. Token counts are the server's own, our probes included."""

import asyncio
import json
import shutil
import time

import httpcore2
import openai
import pytest

from stepwise.gateway import loop
from stepwise.gateway.llama.api import LlamaApi
from tests.gateway.calling import at_once, calls, chat, decided, routed, run, text
from tests.gateway.llama import SPLIT
from tests.support import forked

PREFIX = text("prefix", 2000)
SHORTER = text("shorter", 600)
QUESTIONS = ["Where is my parcel?", "Can I get a refund?", "Who do I write to?", "Is the invoice right?"]


def asker(server, system=PREFIX, **options):
    model = server.client(**options)
    return lambda question: model.invoke([("system", system), ("user", question)]).content


def agents(server, count=3, tokens=2000):
    shared = tokens * 6 // 10
    return [asker(server, f"{text('header', shared)} {text(n, tokens - shared)}") for n in range(count)]


def one_round(askers, lap):
    return lambda: [ask(QUESTIONS[lap]) for ask in askers]


def test_four_cold_calls_read_their_prefix_once_and_a_restart_does_not_lose_it(llama):
    server = llama(SPLIT)
    ask = asker(server)
    answers, trace = run(lambda: at_once(ask, QUESTIONS), **server.declared)
    evaluated = server.evaluated()
    assert 2000 < evaluated <= 2400
    assert evaluated - sum(call.served.evaluated_tokens for call in calls(trace)) == 11  # the probes
    assert all(call.served.prefill_ms > 0 and call.served.decode_ms > 0 for call in calls(trace))

    server.restart()
    again, trace = run(lambda: ask(QUESTIONS[1]), **server.declared)
    assert server.evaluated() <= 100 and again == answers[1] and decided(trace, "prefix.restored")


def test_async_streams_share_a_prefix_through_a_route(llama, strict):
    server, model = llama(SPLIT), chat(strict().url, max_tokens=4)

    async def stream(question):
        return [chunk async for chunk in model.astream([("system", SHORTER), ("user", question)])]

    async def work():
        return await asyncio.gather(*map(stream, QUESTIONS * 2))

    answers, _ = run(work, **routed(kind="llama.cpp", url=server.url))
    assert server.evaluated() <= 800 and all(len(chunks) > 2 for chunks in answers)


def test_another_process_finds_the_saved_prefix(llama):
    server = llama(SPLIT)
    script = (
        "import sys; from tests.gateway.calling import *; model = chat(sys.argv[1], max_tokens=1);"
        "run(lambda: model.invoke([('system', text('shorter', 600)), ('user', 'Why?')]),"
        " **routed(kind='llama.cpp', url=sys.argv[1]))"
    )
    forked.script(script, server.url)
    server.restart()
    run(lambda: asker(server, SHORTER)("How?"), **server.declared)
    assert server.evaluated() <= 100


@pytest.mark.parametrize(("flags", "tokens"), [(SPLIT, 2000), (["-np", "2", "-c", "4096"], 800)])
def test_three_agents_that_share_most_of_a_prompt_stay_warm(llama, flags, tokens):
    server = llama(flags)
    askers = agents(server, tokens=tokens)
    run(one_round(askers, 0), **server.declared)
    assert server.evaluated() < tokens * 2
    for lap in (1, 2):
        _, trace = run(one_round(askers, lap), **server.declared)
        assert max(call.served.evaluated_tokens for call in calls(trace)) <= 50 >= server.evaluated() / 3


def test_interleaved_conversations_keep_their_slots(llama):
    server = llama(SPLIT)
    model, talks = server.client(), [[("system", SHORTER)] for _ in range(3)]

    def turn(lap):
        for number, talk in enumerate(talks):
            talk.append(("user", text(f"{number}.{lap}", 100)))
            talk.append(model.invoke(talk))

    run(lambda: turn(0), **server.declared)
    _, trace = run(lambda: [turn(1), turn(2)], **server.declared)
    assert max(call.served.evaluated_tokens for call in calls(trace)) < 130
    assert not decided(trace, "prefix.restored")


@pytest.mark.parametrize(("flags", "saves"), [([], False), ([], True), (SPLIT, False), (SPLIT, True)])
def test_never_more_tokens_than_the_bare_server(llama, flags, saves):
    """More unrelated prefixes than slots, twice over, which the server's own cache handles well."""

    def work(server):
        askers = [asker(server, text(n, 400)) for n in range(5)]
        return lambda: one_round(askers, 0)() + one_round(askers, 1)()

    server = llama(flags, saves=saves)
    bare, bare_tokens = work(server)(), server.evaluated()
    server.restart()
    answers, trace = run(work(server), **server.declared)

    assert answers == bare and server.evaluated() <= bare_tokens * 1.05
    hints = decided(trace, "prefix.server_chooses")
    assert not hints if flags and saves else "--slot-save-path" in hints[0].fix


def test_a_server_that_the_settings_do_not_name_saves_prompts_only_under_store_content(llama, tmp_path):
    server = llama(SPLIT)
    _, trace = run(lambda: [asker(server, SHORTER)(question) for question in QUESTIONS])
    assert not list((tmp_path / "slots").iterdir()) and "Declare" in decided(trace, "prefix.server_chooses")[0].fix
    assert calls(trace)[-1].served.reused_tokens > 600

    server.restart()
    run(lambda: at_once(asker(server, SHORTER), QUESTIONS), store_content=True)
    assert server.evaluated() <= 800


def test_the_switch_leaves_the_slots_to_the_server(llama, tmp_path):
    server = llama(SPLIT)
    _, trace = run(lambda: asker(server, SHORTER)("Why?"), **server.declared, reuse_prefixes=False)
    assert server.evaluated() == calls(trace)[0].served.evaluated_tokens
    assert not list((tmp_path / "slots").iterdir())


def test_a_slot_file_from_other_weights_is_never_restored(llama, gguf, tmp_path, monkeypatch):
    server, model = llama(SPLIT), tmp_path / "model.gguf"
    # As if the server were on another machine: the same path, size and shape, and no file to look at.
    monkeypatch.setattr("stepwise.gateway.llama.probe._file_version", lambda path: None)
    for weights, restored in [(gguf(), False), (gguf(first=1), False), (gguf(), True)]:
        server.stop()
        server.start(shutil.copy(weights, model))
        _, trace = run(lambda: asker(server, SHORTER)("Why?"), **server.declared)
        assert bool(decided(trace, "prefix.restored")) == restored == (server.evaluated() < 600)


def test_a_damaged_slot_file_costs_one_reading(llama, tmp_path):
    server = llama(SPLIT)
    ask = asker(server, SHORTER)
    answer, _ = run(lambda: ask("Why?"), **server.declared)
    for damaged in (True, False):
        server.restart()
        (file,) = (tmp_path / "slots").glob("*-0.bin")
        if damaged:
            file.write_bytes(file.read_bytes()[:9000])
        assert run(lambda: ask("Why?"), **server.declared)[0] == answer
        assert (server.evaluated() > 600) == damaged


def test_slot_files_stay_under_the_cap(llama, tmp_path):
    server = llama(SPLIT)
    for seed, tokens in enumerate([300, 300, 300, 300, 900, 300]):  # 0.8 kB a token
        ask = asker(server, text(seed, tokens))
        run(lambda: [ask("Why?"), ask("How?")], **server.declared, prefix_max_mb=0.85)  # noqa: B023
        loop.drain()
        assert 0 < sum(file.stat().st_size for file in (tmp_path / "slots").iterdir()) <= 850_000


def test_slots_are_left_to_the_server_while_another_client_uses_them(llama):
    server = llama(SPLIT)
    ask = asker(server, SHORTER)
    run(lambda: ask("Why?"), **server.declared)
    server.client().invoke("Someone else's call")
    _, trace = run(lambda: ask("How?"), **server.declared)
    assert "Another client" in decided(trace, "prefix.server_chooses")[0].reason


def test_a_cancelled_call_and_an_unread_reply_give_their_slot_back(llama):
    server = llama(["-np", "1", "-c", "4096"])
    model, raw = server.client(max_tokens=3000), openai.OpenAI(base_url=server.url, api_key="k")
    messages = [{"role": "user", "content": SHORTER}]

    async def cancel():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.ainvoke(messages), 0.1)
        async for _ in model.astream(messages):
            break

    def abandon():
        unread = raw.chat.completions.create(model="m", messages=messages, max_tokens=2, stream=True)
        return server.client().invoke(messages), unread.close()

    run(cancel, **server.declared)
    (answer, _), _ = run(abandon, **server.declared)
    assert answer.usage_metadata["output_tokens"] == 4


def test_a_request_straight_after_a_stream_is_not_lost(llama):
    api = LlamaApi(llama(["-np", "1"]).supervisor.root, {}, 30, local=True)

    async def statuses():
        for _ in range(40):  # one in fifteen was, on a connection that was reused
            await api.prefill({"messages": [{"role": "user", "content": "Hello"}]}, 0)
            assert (await api.ask("/props"))[0] == 200

    loop.submit(statuses()).result()


def test_a_connection_to_llama_server_is_not_reused_after_a_completion(llama, monkeypatch):
    server, sent = llama(["-np", "1"]), []
    send = httpcore2.AsyncConnectionPool.handle_async_request

    def noting(transport, request):
        sent.append(request)
        return send(transport, request)

    monkeypatch.setattr(httpcore2.AsyncConnectionPool, "handle_async_request", noting)
    api = LlamaApi(server.supervisor.root, {}, 30, local=True)
    loop.submit(api.prefill({"messages": [{"role": "user", "content": "Hi"}]}, 0)).result()
    assert [dict(request.headers)[b"connection"] for request in sent] == [b"close"]


def test_a_timestamp_at_the_top_is_named(llama):
    server = llama([], saves=False)
    _, trace = run(
        lambda: [asker(server, f"It is {time.time()}. {SHORTER}")("Why?") for _ in range(2)],
        **server.declared,
    )
    assert "timestamp" in decided(trace, "prefix.departed")[0].fix and server.evaluated() > 1200


def test_a_prompt_too_long_for_a_slot_gets_the_fix(llama):
    server = llama(["-np", "2", "-c", "1024"])
    with pytest.raises(openai.BadRequestError, match=r"exceeds the available context.*--context"):
        run(lambda: asker(server, SHORTER)("Why?"), **server.declared)
    assert run(lambda: asker(server, text(0, 300))("Why?"), **server.declared)[0]


def test_tools_are_refused_where_the_template_would_drop_them(llama, strict):
    server, tool = llama(SPLIT), {"name": "weather", "parameters": {"type": "object", "properties": {}}}
    with pytest.raises(openai.BadRequestError, match="cannot take tools"):
        run(
            lambda: chat(strict().url).bind_tools([tool]).invoke("Hi"),
            **routed(kind="llama.cpp", url=server.url),
        )


def test_a_call_that_comes_alone_is_computed_exactly_as_on_the_bare_server(llama):
    server = llama(SPLIT)
    model = server.client(logprobs=True, top_logprobs=3)

    def work():
        answers = [model.invoke([("system", SHORTER), ("user", question)]) for question in QUESTIONS]
        return [(answer.response_metadata["logprobs"], answer.usage_metadata) for answer in answers]

    bare = work()
    server.restart()
    assert run(work, **server.declared)[0] == bare


def test_a_sibling_that_comes_late_still_shares_the_prefix(llama):
    server = llama(SPLIT)
    ask = asker(server)

    def late(question):
        while question != QUESTIONS[0] and sum("processing task" in line for line in server.log) < 5:
            time.sleep(0.005)  # until the first call is on the server, after the four probes
        return ask(question)

    run(lambda: at_once(late, QUESTIONS), **server.declared)
    assert server.evaluated() <= 2400


def test_greedy_answers_of_the_whole_model_are_unchanged(llama):
    server = llama(SPLIT, layers=30)
    system = f"Answer in one sentence. Ignore these words: {text('noise', 300)}."
    questions = [f"What is the capital of {country}?" for country in ("France", "Italy", "Japan")]
    # Past the answer, the likeliest tokens differ by less than the bare server's own cache moves them.
    ask = asker(server, system, max_tokens=20, stop=["."])
    bare = list(map(ask, questions))
    server.restart()
    assert run(lambda: at_once(ask, questions), **server.declared)[0] == bare and "Paris" in bare[0]
    assert server.evaluated() < 450
    server.restart()
    assert run(lambda: ask(questions[2]), **server.declared)[0] == bare[2] and server.evaluated() <= 100


def test_an_anthropic_client_gets_structured_output_from_the_real_server(llama, strict):
    import anthropic

    server, client = llama(SPLIT), anthropic.Anthropic(base_url=strict().root, api_key="k")
    schema = {
        "type": "object",
        "properties": {"a": {"const": "yes"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    request = {"model": "claude-test", "max_tokens": 200, "messages": [{"role": "user", "content": "Well?"}]}
    request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    reply, _ = run(lambda: client.messages.create(**request), **routed(kind="llama.cpp", url=server.url))
    assert json.loads(reply.content[0].text) == {"a": "yes"} and reply.usage.input_tokens > 20
