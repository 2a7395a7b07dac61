"""Builds and runs an agent of either framework through the same methods."""

import agents
import openai
import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import stepwise
from tests.support.server import URL
from tests.support.steps import search

agents.set_trace_processors([])  # it would send its traces to OpenAI


def client(url):
    return openai.AsyncOpenAI(base_url=url, api_key="the-callers-key", max_retries=0)


class Pydantic:
    def agent(self, tools=(), url=f"{URL}/v1", **more):
        model = OpenAIChatModel("gpt-test", provider=OpenAIProvider(openai_client=client(url)))
        return pydantic_ai.Agent(model, tools=tools, **{"name": "helper"} | more)

    async def run(self, agent, prompt, own=None):
        return (await agent.run(prompt, deps=own)).output

    async def stream(self, agent, prompt):
        async with agent.run_stream(prompt) as result:
            return await result.get_output()

    def run_sync(self, agent, prompt):
        return agent.run_sync(prompt).output

    def context_tools(self):
        @stepwise.read_only
        def own(context: pydantic_ai.RunContext[str], query: str) -> list[str]:
            return search(f"{query} {context.deps}")

        @stepwise.read_only
        async def nosy(context: pydantic_ai.RunContext[str], query: str) -> list[str]:
            return [*search(query), context.tool_call_id]

        return [own, nosy]


class OpenAI:
    def agent(self, tools=(), url=f"{URL}/v1", **more):
        model = agents.OpenAIChatCompletionsModel("gpt-test", client(url))
        return agents.Agent(model=model, tools=[*map(agents.function_tool, tools)], **{"name": "helper"} | more)

    async def run(self, agent, prompt, own=None):
        return (await agents.Runner.run(agent, prompt, context=own)).final_output

    async def stream(self, agent, prompt):
        result = agents.Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
        return result.final_output

    def run_sync(self, agent, prompt):
        return agents.Runner.run_sync(agent, prompt).final_output

    def context_tools(self):
        @stepwise.read_only
        def own(context: agents.RunContextWrapper[str], query: str) -> list[str]:
            return search(f"{query} {context.context}")

        @stepwise.read_only
        async def nosy(context: agents.RunContextWrapper[str], query: str) -> list[str]:
            return [*search(query), str(context.usage.requests)]

        return [own, nosy]
