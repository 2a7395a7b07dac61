"""Records this folder's traces again, and takes the picture of the report. See README.md."""

import gc
import os
import shutil
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

from google.protobuf.json_format import MessageToJson
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from playwright.sync_api import sync_playwright

import stepwise
from stepwise.report.audit import audit
from stepwise.report.html import page
from stepwise.report.summary import summarise
from stepwise.trace import format, recorder
from traces import agent, stand_in

FOLDER = Path(__file__).parent
QUESTIONS = [f"Why does the {word} fail after an update?" for word in stand_in.WORDS]


def record_wrapped(graph, mode, name):
    wrapped = stepwise.wrap(graph, mode=mode, store_traces=False)
    with recorder.listen() as traces:
        for question in QUESTIONS:
            wrapped.invoke({"question": question})
    data = b"".join(map(format.encode, traces))
    (FOLDER / name).write_bytes(data.replace(os.fsencode(f"{FOLDER.parent}/"), b""))


def record_openinference(graph, name):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    LangChainInstrumentor().instrument(tracer_provider=provider)
    graph.invoke({"question": QUESTIONS[-1]})
    LangChainInstrumentor().uninstrument()
    (FOLDER / name).write_text(MessageToJson(encode_spans(spans.get_finished_spans()), indent=None) + "\n")


def take_picture(name, picture):
    trace = format.read(FOLDER / name)[-1].trace
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1200, "height": 800})
        tab.set_content(page(trace, summarise(trace, findings=audit([trace]))))
        tab.locator("[data-span]", has_text="read_forum,").first.click()
        last = tab.locator(".dag").evaluate("box => box.getBoundingClientRect().bottom + scrollY")
        tab.screenshot(path=picture, full_page=True, clip={"x": 0, "y": 0, "width": 1200, "height": last + 20})


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), stand_in.Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    graph = agent.build(f"http://127.0.0.1:{server.server_port}")
    graph.invoke({"question": "A client's first call loads its code."})
    gc.freeze()  # a full collection would stall the stand-in too, which shares this process
    record_openinference(graph, "openinference.json")
    record_wrapped(graph, "observe", "plain.jsonl")
    record_wrapped(graph, "on", "wrapped.jsonl")
    take_picture("wrapped.jsonl", FOLDER.parent / "docs" / "report.png")
