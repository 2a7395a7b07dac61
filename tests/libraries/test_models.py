"""The LangChain integrations and the raw SDKs, each through its real client."""

import anthropic
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_ollama import ChatOllama

from stepwise.report.summary import summarise
from tests.support.answers import USAGE
from tests.support.harness import asynchronous, each, synchronous, two_ways
from tests.support.server import URL
from tests.support.steps import CLIENT, chat, embeddings, row, say, search

AWS = {"region_name": "us-east-1", "aws_access_key_id": "test", "aws_secret_access_key": "test"}
MODELS = {
    "openai": chat(),
    "openai_responses": chat(use_responses_api=True),
    "anthropic": ChatAnthropic(model="claude-stand-in", base_url=URL, api_key="test-key", max_retries=0),
    "gemini": ChatGoogleGenerativeAI(model="gemini-stand-in", base_url=URL, api_key="test-key", max_retries=0),
    "bedrock": ChatBedrockConverse(model="amazon.nova-lite-v1:0", endpoint_url=URL, **AWS),
    "ollama": ChatOllama(model="stand-in", base_url=URL),
}
integrations = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def check_traced_once(seen):
    """However many layers a call has, it is one span with one count of tokens."""
    counted = [span for span in seen.traces[0].spans if span.input_tokens]
    assert sorted(span.how for span in counted) == ["direct", "early", "early"]
    assert {(span.kind, span.input_tokens) for span in counted} <= {
        ("model", USAGE["input"]),
        ("embedding", USAGE["input"]),
    }


@integrations
def test_an_integration(same, model):
    graph = row(*(lambda s, key=key: {key: model.invoke(f"{key} {s['question']}")} for key in "abc"))
    check_traced_once(same(graph, together="a b c"))


@integrations
@asynchronous
def test_an_integration_awaited(same, model):
    async def step(state):
        return {key: await model.ainvoke(f"{key} {state['question']}") for key in "abc"}

    check_traced_once(same(row(step), together="a b c"))


gpt, agpt = openai.OpenAI(**CLIENT), openai.AsyncOpenAI(**CLIENT)
claude = anthropic.Anthropic(base_url=URL, api_key="test-key")
aclaude = anthropic.AsyncAnthropic(base_url=URL, api_key="test-key")


def request(prompt, **more):
    return {"model": "stand-in", "messages": [{"role": "user", "content": prompt}], "max_tokens": 9, **more}


def openai_chat(prompt, client=gpt):
    return client.chat.completions.create(**request(prompt))


def openai_responses(prompt, client=gpt):
    return client.responses.create(model="stand-in", input=prompt)


def openai_embeddings(prompt, client=gpt):
    return client.embeddings.create(model="stand-in", input=[prompt])


def anthropic_messages(prompt, client=claude):
    return client.messages.create(**request(prompt))


def a_client_built_in_the_step(prompt):
    return openai_chat(prompt, openai.OpenAI(**CLIENT)).choices[0].message.content


def openai_chat_streamed(prompt):
    stream = gpt.chat.completions.create(**request(prompt, stream=True))
    return [chunk.choices[0].delta.content for chunk in stream if chunk.choices]


def anthropic_streamed(prompt):
    return [event.type for event in claude.messages.create(**request(prompt, stream=True))]


def langchain_embeddings(prompt):
    return embeddings.embed_query(prompt)


def langchain_document_embeddings(prompt):
    return embeddings.embed_documents([prompt, "more text"])


def thrice(call):
    return row(lambda state: {key: call(f"{key} {state['question']}") for key in "abc"})


@two_ways
@each("call", openai_chat, openai_responses, openai_embeddings, anthropic_messages, a_client_built_in_the_step)
def test_an_sdk(same, call):
    check_traced_once(same(thrice(call), together="a b c"))


@two_ways
@each("call", openai_chat_streamed, anthropic_streamed, langchain_embeddings, langchain_document_embeddings)
def test_streams_and_embeddings(same, call):
    assert len(same(thrice(call), together="a b c").traffic.log) == 3


@asynchronous
@each("call", openai_chat, openai_responses, openai_embeddings, anthropic_messages)
def test_an_sdk_awaited(same, call):
    client = aclaude if call is anthropic_messages else agpt

    async def step(state):
        return {key: await call(f"{key} {state['question']}", client) for key in "abc"}

    check_traced_once(same(row(step), together="a b c"))


@synchronous
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda: gpt.responses.create(model="m", input="b go", previous_response_id="r"), id="stored"),
        pytest.param(
            lambda: gpt.responses.create(model="m", input="b go", tools=[{"type": "web_search"}]),
            id="openai_tool",
        ),
        pytest.param(
            lambda: claude.messages.create(
                **request("b go", tools=[{"type": "web_search_20250305", "name": "web_search"}])
            ),
            id="anthropic_tool",
        ),
    ],
)
def test_an_sdk_call_that_is_an_effect_waits(same, call):
    graph = row(say("a"), say("c"), lambda state: {"b": call()})
    same(graph, options={"speculate": True}, together="a c", apart="a b", declined="stateful-request")


class OwnModel(BaseChatModel):
    client: object

    @property
    def _llm_type(self):
        return "own"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        context = search(f"find {messages[0].content}")
        sent = [{"role": "user", "content": f"{messages[0].content} {context}"}]
        reply = self.client.chat.completions.create(model="stand-in", messages=sent)
        usage = {"input_tokens": reply.usage.prompt_tokens, "output_tokens": 3, "total_tokens": 14}
        message = AIMessage(reply.choices[0].message.content, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=message)])


@two_ways
def test_the_calls_inside_a_model_of_the_apps_own_go_early_once(same):
    model = OwnModel(client=openai.OpenAI(**CLIENT))
    seen = same(row(say("a", model=model), say("b", model=model)), together=["find find", "a b"])
    assert sorted(seen.traffic.labels()) == ["a", "b", "find", "find"]
    assert summarise(seen.traces[0]).tokens.input == 2 * USAGE["input"]
