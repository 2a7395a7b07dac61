"""Every test runs strictly, in a home of its own, and can reach nothing but loopback."""

import gc
import itertools
import math
import os
import signal
from functools import partial

import pytest

from tests.support.site import sitecustomize

sitecustomize.collect_seldom()
pytest.register_assert_rewrite("tests.support.harness")

WAYS = os.environ.get("TEST_WAYS", "invoke ainvoke stream astream").split()  # CI shares them out among its environments
FOREIGN = ("STEPWISE_", "LANGSMITH_", "LANGCHAIN_", "OPENAI_", "ANTHROPIC_", "GOOGLE_", "AWS_", "OTEL_")
_homes = itertools.count()

# Test modules build their clients on import, which is before any fixture.
for name in list(os.environ):
    if name.startswith(FOREIGN) or name.lower().endswith("_proxy"):
        del os.environ[name]
# Without cached bytecode, each process that a test starts takes twice as long to import LangGraph.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Each HTTP client loads the trusted certificates, which takes 30 ms for the usual set. No test needs one of those.
os.environ["SSL_CERT_FILE"] = os.path.join(os.path.dirname(__file__), "support", "no_authority.pem")
os.environ |= {
    "ANONYMIZED_TELEMETRY": "False",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "LANGSMITH_TRACING": "false",
    "PYTHONPATH": os.pathsep.join(filter(None, [os.path.dirname(sitecustomize.__file__), os.getenv("PYTHONPATH")])),
}

# A shell's `&` has Ctrl-C ignored, and the servers that tests stop with it would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """A collection that walks every imported SDK takes long enough to use up the scout's budget."""
    gc.freeze()


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp(f"{next(_homes)}-home", numbered=False)  # pytest's numbering lists every folder
    monkeypatch.setenv("STEPWISE_HOME", str(folder))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))  # for the key file
    monkeypatch.setenv("STEPWISE_STRICT", "1")
    return folder


@pytest.fixture(autouse=True)
def unknown_hosts(request, monkeypatch):
    """What one test teaches of the stand-in must not reach the next.

    The stand-in holds requests on purpose, and a busy machine holds them by chance. Either can look like a queue,
    so a host is judged by its pace only in the tests of that.
    """
    from stepwise.calls import hosts

    hosts._hosts.clear()
    if not request.node.get_closest_marker("paced"):
        monkeypatch.setattr(hosts, "SHORTEST_JUDGED_S", math.inf)


@pytest.fixture(autouse=True)
def new_process(request, monkeypatch):
    """What one test teaches of a graph must not reach the next, and a busy machine must not change what goes early.

    So the governor judges by CPU time, pauses are limited and `observe` samples only in the tests of that.
    """
    from stepwise.lookahead import governor, pauses, record

    record._records.clear()
    if not request.node.get_closest_marker("rehearsed"):  # it would go on into the next test
        monkeypatch.setattr(record, "REHEARSED_AT_FIRST", 0)
    governor.GOVERNOR.reset()
    if not request.node.get_closest_marker("governed"):
        monkeypatch.setattr(governor, "pays", lambda costs, load: True)
        monkeypatch.setattr(governor, "SURGE_CORES", math.inf)
        monkeypatch.setattr(governor, "SATURATED", math.inf)
        monkeypatch.setattr(pauses, "ALLOWANCE_S", 30)
        monkeypatch.setattr(record, "OBSERVED_AT_FIRST", math.inf)


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def declared_searches(monkeypatch):
    """Declare the stand-in's search to be a read, as its owner would. A test's own `read_only` replaces this."""
    from stepwise.calls import declared
    from tests.support.steps import SEARCHES

    monkeypatch.setenv("STEPWISE_READ_ONLY", SEARCHES)
    declared.matched.add(SEARCHES)  # or a test that makes no search would be told so


@pytest.fixture
def same(way, declared_searches):
    """`compare`, under each way. A test narrows the ways by parametrising `way`."""
    from tests.support.harness import compare

    return partial(compare, way)
