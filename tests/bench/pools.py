"""Pools: requests and cost before and after, against the stand-in provider.

uv run python -m tests.bench.pools                            about a minute
uv run python -m tests.bench.pools --llama [MODEL [TOKENS]]   throughput and energy on a real llama-server
"""

import os
import sys
import tempfile
import time

import stepwise
from stepwise.analysis.pooling import pool_effects
from stepwise.settings import options
from stepwise.trace.prices import Prices
from tests.gateway.pools.running import asking, embedder, graph_of, model_for, pooled, served, together
from tests.support.batches import BatchServer


def embeddings(provider):
    model, texts = embedder(provider), [f"text {number}" for number in range(200)]
    vectors = model.embed_documents(texts)
    graphs = {
        "async steps": (asking(None, model.aembed_query, "ainvoke"), "ainvoke"),
        "threads": (graph_of(lambda state: {"result": model.embed_query(state["given"])}), "invoke"),
        "sync steps on a loop": (graph_of(lambda state: {"result": model.embed_query(state["given"])}), "ainvoke"),
    }
    for name, (graph, way) in graphs.items():
        provider.direct.clear()
        began, cpu = time.perf_counter(), time.process_time()
        results, traces = together(stepwise.wrap(graph), texts, way, within="10s")
        took_s, held_s = time.perf_counter() - began, max(each.held_ms or 0 for each in served(traces)) / 1000
        print(
            f"200 embeddings, {name}: {len(provider.direct)} requests (at most 10) in {took_s:.1f} s (at most 10), "
            f"held for up to {held_s:.1f} s, {time.process_time() - cpu:.1f} s of CPU; "
            f"same vectors: {results == vectors}"
        )


def loop(provider, form):
    model = model_for(provider, form)
    graph = graph_of(lambda state: {"result": [model.invoke(f"Summarise {n}").content for n in state["given"]]})
    _, traces = together(pooled(graph, provider, form, window="10s"), [list(range(500))], "invoke")
    total = pool_effects(traces, Prices(options.load()))[0]
    usd = total.usd_per_1000_calls
    print(
        f"A loop of 500 calls, {form}: {total.requests.after} batch (1); "
        f"${usd.before:.4f} to ${usd.after:.4f} for 1,000 ({usd.after / usd.before:.0%}; 50%)"
    )


def joules():
    """NVML's own count for all the GPUs, or None without one."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    devices = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(map(pynvml.nvmlDeviceGetTotalEnergyConsumption, devices)) / 1000


def llama(path=None, tokens="32"):
    from tests.gateway import models
    from tests.gateway.llama import Llama

    server, written = Llama(path or models.make(), ["-np", "4", "-c", "4096"], common=()), 12 * int(tokens)
    model = server.client(max_tokens=int(tokens), extra_body={"ignore_eos": True})
    graph = graph_of(lambda state: {"result": [model.invoke(f"Story {n}").content for n in range(12)]})
    endpoints = {"near": server.declared["endpoints"]["near"] | {"reserve": 0}}
    ways = {
        "plain": (graph, "interactive"),
        "one at a time": (stepwise.wrap(graph, endpoints=endpoints, call_ahead=False), "interactive"),
        "four slots filled": (stepwise.wrap(graph, endpoints=endpoints), "background"),
    }
    try:
        model.invoke("Warm up")
        for name, (each, latency) in ways.items():
            before, began, cpu = joules(), time.perf_counter(), time.process_time()
            results, traces = together(each, [None], "invoke", latency=latency)
            took_s, after = time.perf_counter() - began, joules()
            assert len(results[0]) == 12
            print(f"{name}: {written / took_s:.0f} tokens a second, {time.process_time() - cpu:.2f} s of our CPU")
            if before is not None:
                reported = pool_effects(traces, Prices(options.load()))[0].tokens_per_joule
                print(
                    f"  tokens a joule: {written / (after - before):.3f} by NVML's counter,"
                    f" {reported.before or reported.after or 0:.3f} reported"
                )
    finally:
        server.stop()


def main():
    if "--llama" in sys.argv:
        return llama(*sys.argv[2:])
    provider = BatchServer()
    embeddings(provider)
    for form in ("chat", "messages"):
        loop(provider, form)
    assert not provider.complaints


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"STEPWISE_HOME": home, "STEPWISE_STORE_TRACES": "false"}
        main()
