"""The user's code does not run early, and the scout leaves no mark on the user's objects."""

import itertools
import random
from collections import defaultdict

from langchain_core.documents import Document
from langchain_core.language_models import FakeListChatModel
from langchain_core.prompts import PromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, field_validator

from tests.support.harness import each, two_ways
from tests.support.steps import CLIENT, ask, llm, row, say, search, write

pytestmark = two_ways


def tell(value):
    """Run once too often or too soon, this changes the printed text."""
    print("ran with", value)
    return value


class Loud:
    @property
    def topic(self):
        return tell("property")

    def __str__(self):
        return tell("str")

    def __getitem__(self, key):
        return tell(key)


class Checked(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def announce(cls, text):
        return tell(text)


def an_iterator():
    numbers = itertools.count()
    return lambda: ask(f"b {next(numbers)}")


def a_generator():
    letters = (tell(letter) for letter in "xyz")
    return lambda: ask(f"b {list(letters)}")


def a_random_generator():
    dice = random.Random(1)
    return lambda: ask(f"b {dice.random()}")


def the_global_random_generator():
    random.seed(1)
    return lambda: ask(f"b {random.random()}")


def a_defaultdict():
    counts = defaultdict(lambda: tell(0))
    return lambda: ask(f"b {len(counts)} {counts['new']}")


def a_counter_in_a_closure():
    count = 0

    def bump():
        nonlocal count
        count += 1
        return ask(f"b {count}")

    return bump


def special_methods():
    loud = Loud()
    return lambda: ask(f"b {loud.topic} {loud['key']} {loud} " + "{0} {0.topic}".format(loud))  # noqa: UP032


def a_str_called_by_a_template():
    return lambda: ask(PromptTemplate.from_template("b {thing}").format(thing=Loud()))


def a_sort_key():
    return lambda: ask(f"b {sorted('yx', key=tell)} {max('xy', key=tell)}")


def a_lambda_in_a_chain():
    return lambda: (RunnableLambda(tell) | llm).invoke("b go").content


def a_validator():
    return lambda: ask(f"b {Checked(text='mine').text}")


def a_validator_of_structured_output():
    return lambda: llm.with_structured_output(Checked).invoke("b go").text


def a_subclass_of_a_listed_model():
    class Mine(ChatOpenAI):
        def _get_request_payload(self, *arguments, **options):
            tell("payload")
            return super()._get_request_payload(*arguments, **options)

    model = Mine(model="stand-in", **CLIENT)
    return lambda: model.invoke("b go").content


def a_callable_credential():
    model = ChatOpenAI(model="stand-in", **CLIENT | {"api_key": lambda: tell("test-key")})
    return lambda: model.invoke("b go").content


def a_retriever_with_state():
    class Paging(BaseRetriever):
        page: int = 0

        def _get_relevant_documents(self, query, *, run_manager):
            self.page += 1
            return [Document(search(query, page=tell(self.page))[0])]

    paging = Paging()
    return lambda: [paging.invoke("b go"), paging.invoke("b go")]


def a_tool_with_an_effect():
    @tool
    def send(text: str) -> None:
        """Send it."""
        write(tell(text))

    return lambda: send.invoke("note this")


@each(
    "make",
    an_iterator,
    a_generator,
    a_random_generator,
    the_global_random_generator,
    a_defaultdict,
    a_counter_in_a_closure,
    special_methods,
    a_str_called_by_a_template,
    a_sort_key,
    a_lambda_in_a_chain,
    a_validator,
    a_validator_of_structured_output,
    a_subclass_of_a_listed_model,
    a_callable_credential,
    a_retriever_with_state,
    a_tool_with_an_effect,
)
def test_it_runs_once_and_in_its_turn(same, make):
    def build():
        case = make()
        return row(lambda s: {"a": tell(ask("a go"))}, say("c"), lambda s: {"b": case()})

    same(build, options={"speculate": True}, together="a c", linger="a")


def test_a_fake_model_still_answers_by_position(same):
    def build():
        fake = FakeListChatModel(responses=["one", "two", "three"])
        return row(say("a"), say("b", "a", model=fake), say("c", model=fake), say("d", model=fake))

    final = same(build, linger="a").results[-1]
    assert [final[key] for key in "bcd"] == ["one", "two", "three"]


def test_a_model_call_inside_a_retriever_is_read_through(same):
    class Rewriting(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            better = llm.invoke(f"rewrite {tell(query)}", {"callbacks": run_manager.get_child()}).content
            return [Document(hit) for hit in search(f"find {better}")]

    same(row(say("a"), lambda state: {"b": Rewriting().invoke("why")}), together="a find")
