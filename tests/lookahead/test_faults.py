"""Bad input gets one clear error. A fault costs speed or the trace, never the run."""

import subprocess
import sys
import threading

import pytest
from langchain_core.runnables import RunnableLambda

import stepwise
from stepwise.lookahead.scheduler import Scheduler
from stepwise.lookahead.simulate import beliefs
from tests.support.harness import GUESSING, compare
from tests.support.modules import run_script
from tests.support.steps import row, say
from tests.support.watching import watch

TWO = row(say("a"), say("b"))
THRICE = """
    for _ in range(3):
        print(stepwise.wrap(counting(2).compile()).invoke({"n": 0}))
        store.flush()
"""


@pytest.mark.parametrize("thing", [TWO, None, "app:graph", print, RunnableLambda(str)], ids=lambda x: type(x).__name__)
def test_wrapping_what_is_not_a_compiled_graph(thing):
    with pytest.raises(stepwise.StepwiseError, match="compile"):
        stepwise.wrap(thing)


def test_an_exception_from_a_step_passes_through_untouched(way):
    mine = LookupError("mine")

    def fail(state):
        raise mine

    assert watch(stepwise.wrap(row(say("a"), fail).compile()), way, linger="a").error is mine
    assert (mine.__cause__, mine.__context__) == (None, None)


@pytest.fixture
def faulty_scout(monkeypatch):
    monkeypatch.setattr(beliefs, "predicted_input", lambda values: 1 / 0)


def test_a_fault_in_the_scout_leaves_the_original_order(same, faulty_scout):
    same(TWO, options={"strict": False}, apart="a b")


@pytest.mark.parametrize(
    "event",
    ["superstep_began", "runnable_for", "expect", "took", "call_began", "call_answered", "step_ended", "effects"],
)
def test_so_does_one_where_the_real_run_reports_to_it(event, monkeypatch):
    faults = []
    monkeypatch.setattr(Scheduler, event, lambda *details, **named: faults.append(event) or 1 / 0)
    compare("invoke", TWO, options={"strict": False})
    assert faults


def test_strict_mode_turns_that_fault_into_an_error(way, faulty_scout):
    error = watch(stepwise.wrap(TWO.compile()), way, linger="a").error
    assert "ZeroDivisionError" in repr([error, error and error.__cause__])


def test_strict_mode_raises_it_though_the_run_ends_as_the_scout_gives_up(faulty_scout, monkeypatch):
    ended, stop = threading.Event(), Scheduler.stop

    def stall(scheduler):
        stop(scheduler)
        if threading.current_thread().name == "stepwise scout":
            ended.wait(30)

    monkeypatch.setattr(Scheduler, "stop", stall)
    error = watch(stepwise.wrap(TWO.compile()), "invoke", linger="a").error
    ended.set()
    assert "ZeroDivisionError" in repr([error, error and error.__cause__])


def check_ran_and_said_so_once(done, about):
    assert done.stdout.splitlines() == ["{'n': 2}"] * 3, done.stderr
    assert len([line for line in done.stderr.splitlines() if about in line]) == 1, done.stderr
    assert "Traceback" not in done.stderr


def test_a_home_that_cannot_be_written(tmp_path):
    home = str(tmp_path / "script.py" / "home")  # beneath a file, as permissions do not stop root
    check_ran_and_said_so_once(run_script(tmp_path, THRICE, STEPWISE_HOME=home), "STEPWISE_HOME")


def test_a_home_that_is_full(tmp_path):
    no_room = "    import resource\n    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    check_ran_and_said_so_once(run_script(tmp_path, no_room + THRICE), "STEPWISE_HOME")


def test_a_home_whose_files_are_corrupt(home):
    compare("invoke", TWO, options=GUESSING)
    files = [path for path in home.rglob("*") if path.is_file()]
    assert files
    for path in files:
        path.write_bytes(b"\xff{ not what was written")
    compare("invoke", TWO, options=GUESSING, together="a b")


def test_the_process_does_not_exit_beneath_the_scouts_work():
    script = "import time, stepwise.runtime.threads as t; t.SCOUTS.submit(lambda: (time.sleep(0.3), print(1)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1\n"
