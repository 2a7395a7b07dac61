"""Whether llama.cpp's n-gram drafting speeds up a tool loop.

    python -m tests.bench.drafting LOOPS.json.gz... [--model FILE] [--messages N] [--at-once N] [--threads N]

LOOPS holds `conversations` as OpenAI chat messages. A small model cannot play the agent, and left to itself it repeats
its own words, which flatters drafting. So a grammar makes it write each recorded message, and the server checks its
drafts against those. The grammar costs the same for each token in every setup, so it hides some of any gain or loss.
Free greedy text is then compared too.
"""

import argparse
import gzip
import json
import os
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen

from stepwise.gateway.llama import launch
from tests.gateway import models
from tests.gateway.calling import at_once
from tests.gateway.llama import Llama

RESULT_CHARS, ANSWER_CHARS, PROMPT_CHARS, FREE_TOKENS = 1500, 300, 12_000, 32


def simple(matched, drafted):
    sizes = ["--spec-ngram-simple-size-n", str(matched), "--spec-ngram-simple-size-m", str(drafted)]
    return ["--spec-type", "ngram-simple", *sizes]


SETUPS = {
    "off": [],
    "defaults": ["--spec-type", "ngram-simple"],
    "3-4": simple(3, 4),
    "3-7": simple(3, 7),
    "3-16": simple(3, 16),
    "6-7": simple(6, 7),
}


def text_of(message):
    calls = [call["function"] for call in message.get("tool_calls") or []]
    written = [json.dumps({"name": call["name"], "arguments": json.loads(call["arguments"])}) for call in calls]
    return "\n".join(
        [message.get("content") or "", *(f"<tool_call>\n{call}\n</tool_call>" for call in written)]
    ).strip()


def turns(path):
    """The prompts and answers of the model calls that follow a tool's result."""
    for conversation in json.loads(gzip.decompress(path.read_bytes()))["conversations"]:
        prompt = ""
        for message in conversation:
            prompt += f"<|im_start|>{message['role']}\n"
            if message["role"] == "assistant" and "<|im_start|>tool" in prompt and len(prompt) < PROMPT_CHARS:
                yield prompt, text_of(message)[:ANSWER_CHARS]
            prompt += f"{text_of(message)[:RESULT_CHARS]}<|im_end|>\n"


def post(server, path, body):
    request = Request(server.supervisor.root + path, json.dumps(body).encode(), {"content-type": "application/json"})
    with urlopen(request) as reply:
        return json.load(reply)


def cpu_s(server):
    """Of the server, which is the child of the process that tethers it."""
    tether = server.supervisor.process.pid
    child = Path(f"/proc/{tether}/task/{tether}/children").read_text().split()[0]
    return sum(map(int, Path(f"/proc/{child}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def read_prompt(server, folder, number, ask):
    """The first setup reads the prompts, and the others restore them."""
    file, slot = {"filename": f"{number}.bin"}, f"/slots/{ask['id_slot']}?action="
    if not (folder / file["filename"]).exists():
        post(server, "/completion", ask | {"n_predict": 1})
        post(server, slot + "save", file)
    post(server, slot + "restore", file)


def forcing(server, answer):
    """A grammar of token ids, since under one of text a small model splits words where no other would."""
    tokens = post(server, "/tokenize", {"content": answer})["tokens"]
    return {"grammar": "root ::= " + " ".join(f"<[{token}]>" for token in tokens), "n_predict": len(tokens)}


def measure(server, recorded, width, folder):
    """Totals for tool calls, prose and free text, the free texts, and the server's CPU time while it wrote."""
    totals, free, spent_s, complete = defaultdict(Counter), [], 0, partial(post, server, "/completion")
    for first in range(0, len(recorded), width):
        prompts, answers = zip(*recorded[first : first + width], strict=True)
        asks = [{"prompt": prompt, "temperature": 0, "id_slot": slot} for slot, prompt in enumerate(prompts)]
        for number, ask in enumerate(asks, first):
            read_prompt(server, folder, number, ask)
        grammars = [forcing(server, answer) for answer in answers]
        began = cpu_s(server)
        for answer, reply in zip(answers, at_once(complete, list(map(dict.__or__, asks, grammars))), strict=True):
            assert reply["timings"]["prompt_n"] == 1, "the restored prompt was read again"
            totals["calls" if answer.startswith("<tool_call>") else "prose"].update(reply["timings"])
        spent_s += cpu_s(server) - began
        if first // width % 2 == 0:
            for reply in at_once(complete, [ask | {"n_predict": FREE_TOKENS} for ask in asks]):
                totals["free"].update(reply["timings"])
                free.append(reply["content"])
    return totals, free, spent_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loops", nargs="+", type=Path)
    parser.add_argument("--model", type=Path, default=models.path_of())
    parser.add_argument("--messages", type=int, default=6, help="from each file")
    parser.add_argument("--at-once", type=int, default=1)
    parser.add_argument("--threads", default="1")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    options = parser.parse_args()
    recorded = [turn for path in options.loops for turn in list(turns(path))[: options.messages]]
    slots = ["-np", str(options.at_once), "-c", str(8192 * options.at_once)]
    print(f"{options.model.name} on {'; '.join(launch.gpus()) or 'the CPU'}, {options.at_once} at once")
    print("Each kind has ms a token, and tokens accepted/drafted/written.")
    with tempfile.TemporaryDirectory() as folder:
        plain = None
        for name in [*options.setups, options.setups[0]]:  # the first again, which shows any drift
            server = Llama(options.model, [*slots, *SETUPS[name]], folder, ["-t", options.threads])
            try:
                totals, free, spent_s = measure(server, recorded, options.at_once, Path(folder))
            finally:
                server.stop()
            plain = plain or free
            kinds = [
                f"{kind} {total['predicted_ms'] / total['predicted_n']:.2f}"
                f" ({total['draft_n_accepted']}/{total['draft_n']}/{total['predicted_n']})"
                for kind, total in sorted(totals.items())
            ]
            same = f"{sum(map(str.__eq__, free, plain))} of {len(free)} free texts the same"
            print(f"{name:9}", *kinds, f"CPU {spent_s:.1f} s", same, sep="  ", flush=True)


if __name__ == "__main__":
    main()
