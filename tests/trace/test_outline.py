import json
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel

import stepwise
from stepwise.trace import recorder
from stepwise.trace.format import encode
from stepwise.trace.outline import Answer, question_of, requested
from tests.support.steps import Plan, llm, row


class Mood(Enum):
    CALM = "calm"


class Triage(BaseModel):
    team: Literal["billing", "sales"]
    mood: Mood
    urgent: bool
    note: str | None


LABELS = {"team": "billing", "mood": "calm", "urgent": True, "note": None}


@pytest.mark.parametrize("shape", [Triage, {"json_schema": {"name": "Triage", "schema": Triage.model_json_schema()}}])
@pytest.mark.parametrize(
    ("more", "kept"), [({}, True), ({"note": "Alice"}, False), ({"note": 7}, False), ({"Bob": True}, False)]
)
def test_an_answer_is_kept_only_if_its_schema_holds_every_word(shape, more, kept):
    text = json.dumps(LABELS | more)
    outline = question_of([("user", "Alice and Bob")], {"response_format": shape}).outline(Answer(text))
    assert (outline.schema, outline.choice) == ("Triage", text if kept else None)


def test_a_trace_holds_no_word_of_a_prompt_or_of_a_free_answer():
    planner = llm.with_structured_output(Plan)
    graph = row(lambda state: {"a": planner.invoke("plan CANARY").topics, "b": llm.invoke("say CANARY").content})
    with recorder.listen() as traces:
        result = stepwise.wrap(graph.compile()).invoke({"question": "q"})
    stored = encode(traces[0]).decode()
    assert stored.count('"outline"') == 2
    assert not [text for text in ("CANARY", result["a"][0], result["b"]) if text in stored]


def test_one_prompt_has_one_outline_in_every_format():
    system, user = "You sort tickets. " * 20, "Where is my order?"
    bodies = [
        {"messages": [{"role": "developer", "content": system}, {"role": "user", "content": user}]},
        {"instructions": system, "input": user},
        {"system": [{"type": "text", "text": system}], "messages": [{"role": "user", "content": [{"text": user}]}]},
    ]
    expected = question_of([("system", system), ("human", user)], {}).outline()
    assert [requested(body).outline() for body in bodies] == [expected] * 3
    assert expected.system_chars == len(system)
