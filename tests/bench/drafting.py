"""Whether llama.cpp's n-gram drafting speeds up a tool loop: python -m tests.bench.drafting LOOPS.json.gz [MODEL]

LOOPS holds `conversations` as OpenAI chat messages. A small model cannot play the agent, and left to itself it repeats
its own words, which flatters drafting. So a grammar makes it write each recorded message, and the server checks its
drafts against those. Free greedy text is then compared too. Time is the server's CPU time, with one thread. It includes
the grammar's, which is the same for each token in every setup.
"""

import gzip
import json
import os
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from urllib.request import Request, urlopen

from tests.gateway import models
from tests.gateway.llama import Llama

MESSAGES, RESULT_CHARS, ANSWER_CHARS, FREE_TOKENS = 6, 500, 200, 24
SIMPLE = ["--spec-type", "ngram-simple"]
SETUPS = {
    "no drafting": [],
    "ngram-simple, its defaults": SIMPLE,
    "ngram-simple, 3 then 4": [*SIMPLE, "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "4"],
    "ngram-simple, 3 then 16": [*SIMPLE, "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "16"],
}


def text_of(message):
    calls = [call["function"] for call in message.get("tool_calls") or []]
    written = [json.dumps({"name": call["name"], "arguments": json.loads(call["arguments"])}) for call in calls]
    return "\n".join(
        [message.get("content") or "", *(f"<tool_call>\n{call}\n</tool_call>" for call in written)]
    ).strip()


def turns(path):
    """The prompts and answers of the first conversation's model calls that follow a tool's result."""
    prompt, found = "", []
    for message in json.loads(gzip.decompress(path.read_bytes()))["conversations"][0]:
        prompt += f"<|im_start|>{message['role']}\n"
        if message["role"] == "assistant" and "<|im_start|>tool" in prompt:
            found.append((prompt, text_of(message)[:ANSWER_CHARS]))
        prompt += f"{text_of(message)[:RESULT_CHARS]}<|im_end|>\n"
    return found[:MESSAGES]


def post(server, path, body):
    request = Request(server.supervisor.root + path, json.dumps(body).encode(), {"content-type": "application/json"})
    with urlopen(request) as reply:
        return json.load(reply)


def cpu_s(server):
    """Of the server, which is the child of the process that tethers it."""
    tether = server.supervisor.process.pid
    child = Path(f"/proc/{tether}/task/{tether}/children").read_text().split()[0]
    return sum(map(int, Path(f"/proc/{child}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def measure(server, recorded, folder):
    """Totals for tool calls and for prose. The first setup reads the prompts, and the others restore them."""
    totals, free = defaultdict(Counter), []
    for number, (prompt, answer) in enumerate(recorded):
        ask, file = {"prompt": prompt, "temperature": 0, "id_slot": 0}, {"filename": f"{number}.bin"}
        if not (folder / file["filename"]).exists():
            post(server, "/completion", ask | {"n_predict": 1})
            post(server, "/slots/0?action=save", file)
        post(server, "/slots/0?action=restore", file)
        began, grammar = cpu_s(server), f"root ::= {json.dumps(answer, ensure_ascii=False)}"
        timings = post(server, "/completion", ask | {"grammar": grammar})["timings"]
        assert timings["prompt_n"] == 1, "the restored prompt was read again"
        totals["calls" if answer.startswith("<tool_call>") else "prose"].update(timings, cpu_s=cpu_s(server) - began)
        if number % 4 == 1:
            free.append(post(server, "/completion", ask | {"n_predict": FREE_TOKENS})["content"])
    return totals, free


def main():
    recorded, model = turns(Path(sys.argv[1])), Path(sys.argv[2]) if sys.argv[2:] else models.path_of(30, 0)
    print(f"{'':33} {'CPU s':>6} {'server s':>8} {'tokens':>6} {'drafted':>7} {'accepted':>8}  free greedy text")
    with tempfile.TemporaryDirectory() as folder:
        plain = None
        for name in [*SETUPS, *reversed(SETUPS)]:  # there and back, which shows any drift in the machine's speed
            server = Llama(model, ["-np", "1", "-c", "4096", *SETUPS[name]], folder)
            try:
                totals, free = measure(server, recorded, Path(folder))
            finally:
                server.stop()
            plain = plain or free
            same = f"{sum(map(str.__eq__, free, plain))} of {len(free)} the same"
            for kind, total in totals.items():
                times = f"{total['cpu_s']:6.2f} {total['predicted_ms'] / 1000:8.2f}"
                tokens = f"{total['predicted_n']:6} {total['draft_n']:7} {total['draft_n_accepted']:8}"
                print(f"{name:27} {kind} {times} {tokens}  {same}", flush=True)


if __name__ == "__main__":
    main()
