"""A compiled expression gives what Python gives, and leaves whatever could run the app's code to the scout."""

import ast
import copy
import random

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage

from stepwise.lookahead.plans.compiled import MAX_ELEMENTS, NotPlain, PlainOperations, compiled
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.values import MADE_UP, Unknown

ran = []


class Hooked:
    """Every way in which an expression could use it is noted."""

    def _note(self, *args):
        ran.append(args)
        return 1

    __add__ = __radd__ = __sub__ = __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = __index__ = _note
    __eq__ = __lt__ = __gt__ = __hash__ = __format__ = __str__ = __repr__ = __call__ = __getattr__ = _note


class HookedText(str):
    __add__ = __radd__ = __getitem__ = __eq__ = __hash__ = __format__ = __len__ = strip = Hooked._note


def refuse(work):
    raise NotPlain


def value_of(source, by_scout=refuse, **variables):
    function = compiled(ast.parse(source, mode="eval").body, variables, globals())
    return function(PlainOperations(by_scout), *variables.values())


FORMS = """\
{}[{}]; {}[{}:]; {}[-1]; {}[::-1]; {} + {}; {} - {}; {} == {}; {} < {}; {} in {}; {} not in {}; {} is None; not {}
{} and {}; {} or {}; {} if {} else {}; [{}, {}]; ({}, {}); {{'k': {}}}; len({}); {}.strip(); {}.split({}); {}.get({})
{}.get('k', {}); '-'.join({}); '-'.join(e for e in {}); [e for e in {}]; [{} for e in {} if e]; {}.page_content
Document({}); f'{{a}} {{b!r}}'""".replace("\n", "; ").split("; ")
VALUES = ["", " k ", "k", 0, 1, 2.5, None, True, ["k", "b"], [], ("k", 0), {"k": "v"}, {}, Document("text"), [[1], [2]]]


def expression(dice, depth):
    form = dice.choice(FORMS)
    parts = (expression(dice, depth - 1) if depth and dice.random() < 0.4 else dice.choice("abc") for _ in range(3))
    return f"({form.format(*parts)})"


def outcomes(values, count=3000):
    dice = random.Random(0)
    for _ in range(count):
        source, variables = expression(dice, 2), {name: dice.choice(values) for name in "abc"}
        try:
            yield source, variables, value_of(source, **variables)
        except (NotPlain, LookupError, TypeError, ValueError):
            continue


def test_it_gives_what_python_gives_and_changes_nothing():
    before, results = copy.deepcopy(VALUES), list(outcomes(VALUES))
    for source, variables, result in results:
        assert repr(result) == repr(eval(source, globals() | variables)), (source, variables)
    assert len(results) > 600 and repr(VALUES) == repr(before)


def test_none_of_the_apps_code_runs():
    hooked = [Hooked(), HookedText("k"), [Hooked()], (HookedText("k"),), {"k": Hooked()}]
    ran.clear()
    assert len(list(outcomes([*hooked, "k", 0, ["k"], {"k": "v"}]))) > 300
    assert not ran


@pytest.mark.parametrize(
    "source", ["a['k']", "a.get('k', 1)", "a.get('other')", "'k' in a", "len(a)", "not a", "[e for e in a]", "f'{b}'"]
)
def test_what_is_unknown_is_not_taken_for_a_value(source):
    with pytest.raises(NotPlain):
        value_of(source, a={"k": Unknown(absent=True)}, b=Unknown(str))


@pytest.mark.parametrize("source", ["a.get(b)", "a.get(b, 1)", "b in a", "b not in a"])
def test_a_key_that_only_the_real_config_has_is_not_taken_to_be_missing(source):
    with pytest.raises(NotPlain):
        value_of(source, a={"thread_id": "1"}, b="checkpoint_ns")


def test_a_made_up_id_reaches_no_request():
    with pytest.raises(NotPlain):
        value_of("message.id", lambda work: work(Evaluator()), message=AIMessage("", id=f"{MADE_UP}1"))


def test_other_calls_go_to_the_scout():
    assert value_of("text.replace('a', 'b')[1:]", lambda work: work(Evaluator()), text="aaa") == "bb"


def test_a_long_loop_is_left_to_the_scout_which_has_a_budget():
    with pytest.raises(NotPlain):
        value_of("[1 for _ in rows for _ in rows]", rows=[0] * (int(MAX_ELEMENTS**0.5) + 1))


@pytest.mark.parametrize("source", ["a * b", "f(*a)", "f(**a)", "[x for x, y in a]", "a is b", "locals()", "a.__b"])
def test_other_syntax_is_not_compiled(source):
    assert compiled(ast.parse(source, mode="eval").body, "ab", {}) is None
