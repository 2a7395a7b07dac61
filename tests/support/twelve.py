"""Two graphs of twelve steps, each a search and then a model call. The call is labelled with the step's key."""

from typing_extensions import TypedDict

from tests.support.steps import ask, row, search

NEEDS = (
    {"intent": ["question"], "tone": ["question"]}
    | {key: ["intent"] for key in ("account", "orders", "billing", "policy", "history")}
    | {"refund": ["orders", "policy"], "risk": ["account", "billing"], "recap": ["history"]}
    | {"reply": ["refund", "risk", "tone"], "audit": ["risk", "recap"]}
)
Keys = TypedDict("Keys", dict.fromkeys(["question", *NEEDS], str), total=False)


def step(key, needs):
    def work(state):
        about = " ".join(state[need] for need in needs)
        return {key: ask(f"{key} {search(f'for-{key} {about}')}")}

    return work


def twelve_steps():
    """In a row, though the data flow is four deep."""
    return row(*(step(key, needs) for key, needs in NEEDS.items()), schema=Keys)


def chain():
    """Each step needs the one before."""
    return row(*(step(key, [before]) for before, key in zip(["question", *NEEDS], NEEDS, strict=False)), schema=Keys)
