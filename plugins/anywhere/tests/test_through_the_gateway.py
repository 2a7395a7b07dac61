"""Agents of both frameworks, and a plain function, get routes, prefix reuse, pools and scopes."""

import asyncio

import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from stepwise_anywhere import wrap

import stepwise
from plugins.anywhere.tests.frameworks import OpenAI, Pydantic, client
from tests.gateway.calling import routed, text
from tests.gateway.llama import SPLIT
from tests.support.server import URL, server
from tests.support.watching import on_loop


class Function:
    def agent(self, url, instructions=""):
        sdk = client(url)

        async def helper(prompt):
            messages = [{"role": "system", "content": instructions}, {"role": "user", "content": prompt}]
            return (await sdk.chat.completions.create(model="gpt-test", messages=messages)).choices[0].message.content

        return helper

    def run(self, agent, prompt):
        return agent(prompt)


everywhere = pytest.mark.parametrize(
    "framework", [Function(), Pydantic(), OpenAI()], ids=["function", "pydantic-ai", "openai-agents"]
)


CALLS = 12  # the first three go unmarked, until they have shown that a cache mark would pay


def share_of_full_price(server):
    """What the input cost, over what it would have with no cache."""
    tokens = sum(map(sum, server.cache.charges))
    return server.cache.take_bill() / tokens


@everywhere
def test_calls_are_routed_and_a_recurring_prefix_is_reused(framework, strict):
    original, other = strict(), strict()
    agent = framework.agent(url=original.url, instructions=text("system", 1500))
    agent = wrap(agent, **routed(kind="anthropic", url=other.url, model="served"))
    assert [on_loop(framework.run(agent, f"Question{number}")) for number in range(CALLS)] == ["said ok"] * CALLS
    assert not original.seen and {body["model"] for body in other.bodies} == {"served"}
    assert share_of_full_price(other) < 0.5


def test_pydantic_ais_anthropic_calls_are_marked_for_the_cache(strict):
    far = strict()
    model = AnthropicModel("claude-test", provider=AnthropicProvider(base_url=far.root, api_key="the-callers-key"))
    agent = pydantic_ai.Agent(model, instructions=text("system", 1500))
    wrap(agent, endpoints={"far": {"kind": "anthropic", "url": far.root}})
    for number in range(CALLS):
        on_loop(agent.run(f"Question{number}"))
    assert share_of_full_price(far) < 0.5


def test_llama_cpp_reads_a_prefix_once_for_agents_of_both_frameworks(llama):
    local, shared = llama([*SPLIT, "-n", "4"]), text("prefix", 600)

    async def ask(framework, question):
        agent = wrap(framework.agent(url=local.url, instructions=shared), **local.declared)
        await framework.run(agent, question)

    async def ask_all():
        await asyncio.gather(*(ask(framework, question) for framework in (Pydantic(), OpenAI()) for question in "ab"))

    on_loop(ask_all())
    assert 600 < local.evaluated() < 900


@everywhere
def test_background_runs_share_a_batch(framework, provider):
    pools = {"background": {"window": "30s", "batch_needs": "0s", "poll": "50ms", "max_calls": 3}}
    plain = framework.agent(url=provider.url)
    agent = wrap(framework.agent(url=provider.url), endpoints={"far": provider.endpoint("openai")}, pools=pools)

    async def ask_all(agent):
        with stepwise.scope(latency="background"):
            return await asyncio.gather(*(framework.run(agent, question) for question in "abc"))

    assert on_loop(ask_all(agent)) == on_loop(ask_all(plain))
    assert ([len(batch.bodies) for batch in provider.batches], len(provider.direct)) == ([3], 3)


@everywhere
def test_a_scope_holds(framework):
    agent = wrap(framework.agent(url=f"{URL}/v1"), endpoints={"far": {"kind": "openai", "url": f"{URL}/v1"}})
    traffic = server.expect()
    with stepwise.scope(local_only=True), pytest.raises(stepwise.StepwiseError, match="local_only"):
        on_loop(framework.run(agent, "hello"))
    assert not traffic.log
