"""Fifty callers, half on threads and half on one event loop, and the verdict on each of their runs."""

import asyncio
import http.client
import itertools
import random
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager

import httpx2
import openai
import requests
from langgraph.types import Command

import stepwise
from tests.bench.soaking.graphs import Refused

CALLERS = 50
QUESTIONS = ["a late parcel", "a double charge", "a broken lid", "a lost code", "a wrong size", "something unusual"]
CANCELLED_SHARE = 0.15
NAMED = (stepwise.StepwiseError, openai.APIError, httpx2.TransportError, requests.RequestException)
NAMED += (http.client.HTTPException,)
STREAMED = ["messages", "values"]


class Run:
    """One invocation, with its resumption if it pauses."""

    numbers = itertools.count()

    def __init__(self, name, workload, graph, question):
        self.name, self.workload, self.graph, self.question = name, workload, graph, question
        number = next(self.numbers)
        # On a busy machine a call may queue for long. A batch that is lost is given up near its deadline.
        within = "30s" if workload.latency == "background" else "10m"
        scope = {"tenant": f"tenant {number % 3}", "latency": workload.latency, "within": within}
        self.config = {"configurable": {"thread_id": str(number), "stepwise": scope}}
        self.inputs = [{"question": f"{question} #{number}"}, *[Command(resume="yes")] * bool(graph.checkpointer)]
        self.began, self.result, self.error, self.left = time.monotonic(), None, None, False

    def invoke(self):
        for given in self.inputs:
            self.keep("values", self.graph.invoke(given, self.config))

    def stream(self, patience=None):
        """Its caller leaves after `patience` events."""
        for given in self.inputs:
            with closing(self.graph.stream(given, self.config, stream_mode=STREAMED)) as events:
                for count, event in enumerate(events):
                    self.keep(*event)
                    if count == patience:
                        self.left = True
                        return

    async def ainvoke(self):
        for given in self.inputs:
            self.keep("values", await self.graph.ainvoke(given, self.config))

    async def astream(self):
        for given in self.inputs:
            async with aclosing(self.graph.astream(given, self.config, stream_mode=STREAMED)) as events:
                async for event in events:
                    self.keep(*event)

    def keep(self, mode, state):
        if mode == "values":
            self.result = state.get("notes"), state.get("fine")

    @contextmanager
    def watched(self):
        try:
            yield
        except Refused as error:
            self.result = repr(error)
        except Exception as error:
            self.error = error
        if self.graph.checkpointer:
            self.graph.checkpointer.delete_thread(self.config["configurable"]["thread_id"])


class Callers:
    def __init__(self, workloads, settings):
        self.workloads, self.expected = workloads, {}
        self.wrapped = {name: stepwise.wrap(workload.graph, **settings) for name, workload in workloads.items()}
        self.outcomes = Counter(dict.fromkeys(["equal", "named error", "cancelled", "wrong"], 0))
        self.errors, self.wrong = Counter(), []
        self.up_since = {}  # by server, and infinite while it is down
        self.lock = threading.Lock()

    async def learn(self):
        """What each graph gives when it is not wrapped."""
        for (name, workload), question in itertools.product(self.workloads.items(), QUESTIONS):
            run = Run(name, workload, workload.graph, question)
            with run.watched():
                await run.ainvoke()
            assert run.error is None, run.error
            self.expected[name, question] = run.result

    async def one_of_each(self):
        """With nothing broken, so none may fail."""
        each = [self.pick([name]) for name in self.workloads]

        async def finish(run):
            with run.watched():
                await run.ainvoke()
            self.judge(run)

        await asyncio.gather(*map(finish, each))

    async def keep_calling(self, done):
        """Until the event is set, and then until each run has ended."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(CALLERS // 2) as threads:
            sync = [loop.run_in_executor(threads, self.call, done) for _ in range(CALLERS // 2)]
            await asyncio.gather(*sync, *(self.call_async(done) for _ in range(CALLERS - len(sync))))

    def pick(self, names):
        name = random.choice(names)
        return Run(name, self.workloads[name], self.wrapped[name], random.choice(QUESTIONS))

    def call(self, done):
        while not done.is_set():
            run = self.pick([name for name, workload in self.workloads.items() if not workload.async_only])
            with run.watched():
                if random.random() < CANCELLED_SHARE:
                    run.stream(patience=random.randrange(1, 6))
                else:
                    random.choice([run.invoke, run.stream])()
            self.judge(run)

    async def call_async(self, done):
        while not done.is_set():
            run = self.pick(list(self.workloads))
            impatience = asyncio.timeout(random.uniform(0, 1) if random.random() < CANCELLED_SHARE else None)
            with run.watched():
                async with impatience:
                    await random.choice([run.ainvoke, run.astream])()
            run.left = impatience.expired() and isinstance(run.error, TimeoutError)
            self.judge(run)

    def judge(self, run):
        excused = any(self.up_since.get(server, 0) > run.began for server in run.workload.needs)
        if run.left:
            outcome = "cancelled"
        elif run.error is None and run.result == self.expected[run.name, run.question]:
            outcome = "equal"
        elif isinstance(run.error, NAMED) and excused:
            outcome = "named error"
        else:
            outcome = "wrong"
            told = "".join(traceback.format_exception(run.error)[-4:]) if run.error else f"gave {run.result}"
            self.wrong.append(f"{run.name}: {told}")
        with self.lock:
            self.outcomes[outcome] += 1
            self.errors.update([type(run.error).__name__] if outcome == "named error" else [])
