"""`stepwise demo --local`: the demo's agent on a real model."""

from __future__ import annotations

from stepwise.cli.demo.command import stand_in, stay_local, timed
from stepwise.report.summary import summarise
from stepwise.report.terminal import render
from stepwise.report.text import console, duration, say
from stepwise.trace.recorder import listen

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct-GGUF"
INTRODUCTION = (
    "A twelve-step support agent, run plain and then with stepwise.wrap(graph). Its model is real, and runs "
    "in llama-server on this machine. Its searches go to a stand-in with canned results."
)
DIFFERENT = (
    "{} of the answers differ. llama.cpp rounds differently when calls share a batch, which can tip a close "
    "choice of word, and later steps build on it."
)


def local_demo_command(model: str | None) -> int:
    """Returns the exit code."""
    from langchain_openai import ChatOpenAI
    from pydantic import SecretStr

    import stepwise
    from stepwise.cli.demo.agent import SupportAgent
    from stepwise.cli.serve import serving

    out = console()
    say(out, INTRODUCTION)
    with serving(model or SMALL_MODEL, port=0, slots=4, context=2048, flags=[]) as server, stand_in() as url:
        stay_local()  # only now, as a download may need the proxy
        endpoint = {"kind": "llama.cpp", "url": f"{server.root}/v1", "local": True}
        client = ChatOpenAI(
            model="local",
            base_url=f"{server.root}/v1",
            api_key=SecretStr("none"),
            temperature=0,
            max_completion_tokens=24,
        )
        agent = SupportAgent(url, client)
        client.invoke("Warm up.")  # a client's first call loads its code
        plain, plain_ms = timed(agent.graph())
        say(out, f"plain   {duration(plain_ms):>9}")
        server.stop()  # or the wrapped run would find the plain run's prompts in the server's cache
        server.start()
        with listen() as traces:
            wrapped, wrapped_ms = timed(
                stepwise.wrap(agent.graph(), mode="on", endpoints={"local": endpoint}, routes=[])
            )
    say(out, f"wrapped {duration(wrapped_ms):>9}  {plain_ms / wrapped_ms:.1f}x as fast", style="bold")
    differing = sum(plain[key] != wrapped[key] for key in plain)
    say(out, DIFFERENT.format(differing) if differing else "The results are equal.")
    say(out, f"The reply, cut at 24 tokens: {' '.join(wrapped['reply'].split())}")
    out.print()
    render(out, summarise(traces[-1]))
    out.print()
    say(out, "Next, for your own app: stepwise serve MODEL.")
    return 0
