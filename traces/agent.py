"""A research agent with some common faults, for the viewer to find."""

import json
from datetime import datetime
from typing import TypedDict
from urllib.parse import urlencode
from urllib.request import urlopen

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

HOUSE_STYLE = " ".join(f"Rule {number}: cite a source for each claim about topic {number}." for number in range(120))


class Research(TypedDict, total=False):
    question: str
    kind: str
    query: str
    manual: str
    tickets: str
    forum: str
    draft: str
    check: str
    answer: str


class Search(BaseRetriever):
    url: str

    def _get_relevant_documents(self, query, *, run_manager):
        with urlopen(f"{self.url}?{urlencode({'q': query})}", timeout=30) as response:
            return [Document(hit) for hit in json.loads(response.read())]


def build(url):
    small = ChatOpenAI(model="gpt-4o-mini", base_url=f"{url}/v1", api_key="none")
    large = ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", api_key="none", streaming=True, stream_usage=True)
    manual, tickets, forum = (Search(url=f"{url}/{name}") for name in ("manual", "tickets", "forum"))

    def ask(model, task, text):
        return model.invoke([("system", task), ("user", text)]).content

    def found(source, query):
        return "\n".join(document.page_content for document in source.invoke(query))

    def classify(state):
        return {"kind": ask(small, "Classify this as research or small talk.", state["question"])}

    def rewrite_query(state):
        return {"query": ask(small, "Rewrite this as a search query.", state["question"])}

    def read_manual(state):
        return {"manual": ask(small, "Summarise these pages.", found(manual, state["query"]))}

    def read_tickets(state):
        return {"tickets": ask(small, "Summarise these tickets.", found(tickets, state["query"]))}

    def read_forum(state):
        return {"forum": ask(small, "Summarise these posts.", found(forum, state["query"]))}

    def draft(state):
        notes = f"{state['kind']}\n{state['manual']}\n{state['tickets']}\n{state['forum']}"
        return {"draft": ask(small, "Draft an answer from these notes.", notes)}

    def check_facts(state):
        return {"check": ask(small, "Check these notes.", f"{state['forum']}\n{found(manual, state['query'])}")}

    def write_answer(state):
        task = f"It is {datetime.now():%H:%M:%S}. Write the answer. {HOUSE_STYLE}"
        return {"answer": ask(large, task, f"{state['question']}\n{state['draft']}\n{state['check']}")}

    steps = [classify, rewrite_query, read_manual, read_tickets, read_forum, draft, check_facts, write_answer]
    return StateGraph(Research).add_sequence(steps).add_edge(START, "classify").compile(name="research_agent")
