"""What an agent's guesser learns, and which guesses its budget lets go."""

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from stepwise.lookahead.turns import budget, next_tool
from stepwise.lookahead.turns.guesser import Guesser, ModelReply
from stepwise.lookahead.turns.transcript import ToolCall, Transcript


def guess_after(guesser, question, result):
    asked = AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "1"}])
    return guesser.guess(Transcript([HumanMessage(question), asked, ToolMessage(result, tool_call_id="1")], [], {}))


def taught(lessons):
    guesser = Guesser()
    guesser.note_reads(["look", "price", "stock"])
    for question, result, tool in lessons:
        guesser.learn(guess_after(guesser, question, result), ModelReply((ToolCall(tool, ()),), bare=True))
    return guesser


def test_the_next_tool_follows_the_users_words_and_a_likely_write_rules_reads_out():
    cost, left = "What does it cost?", "Are any left?"
    guesser = taught([(cost, "found", "price"), (left, "found", "stock"), (cost, "it is broken", "repair")] * 8)

    def likely(*said):
        return [one.calls[0].name for one in guess_after(guesser, *said).calls if one.chance > 0.3]

    assert likely("And the cost, what is it?", "found") == ["price"]
    assert likely("Any left today?", "found") == ["stock"]
    assert likely(cost, "it is broken") == []


def test_new_words_do_not_grow_the_weights_past_their_limit(monkeypatch):
    monkeypatch.setattr(next_tool, "MAX_WEIGHTS", 50)
    monkeypatch.setattr(next_tool, "KEPT_EXAMPLES", 5)
    guesser = taught((f"word{'s' * number}", "found", ("price", "stock")[number % 2]) for number in range(60))
    assert 0 < len(guesser._next_tool) - 5 * next_tool.ROWS_PER_EXAMPLE <= 50


def test_even_bets_that_all_fail_leave_room_for_a_nearly_certain_one():
    share = 0.25 * budget.REQUEST_SHARE  # by default
    allowance, debt = budget.Allowance(share, share * budget.REQUEST_DEBT, budget.REQUEST_BARS), 0.0
    for _ in range(100):
        debt = allowance.debt(debt, wasted=allowance.bar(debt) <= 0.5, needed=1)
        assert allowance.bar(debt) < 0.98
