"""Why the scout expects that a call cannot start early: the obstacles that it and its library rules record."""

from __future__ import annotations

from stepwise.trace.decisions.ahead import SPECULATE
from stepwise.trace.decisions.codes import Message

_DECLARE = 'stepwise.wrap(graph, harmless=["{function}"])  # or read_only, if it only reads'

# Branches and errors that are not decided yet
BRANCH = Message("undecided", "a branch here is not decided yet", SPECULATE)
LOOP = Message("undecided", "the number of iterations of a loop here is not known yet", SPECULATE)
MAY_RAISE = Message("undecided", "it may raise, depending on a pending answer", SPECULATE)
HANDLER_MAY_RUN = Message("undecided", "an exception handler here may run", SPECULATE)
HANDLER_MAY_SKIP = Message("undecided", "an earlier call may fail, and then a handler would skip this one", SPECULATE)
EXCEPTION_MAY_SKIP = Message("undecided", "an exception may skip this call", SPECULATE)
VALIDATOR_PENDING = Message("undecided", "a validator checks an answer that is still pending", SPECULATE)
STATUS_PENDING = Message("undecided", "it checks the status of a reply that is still pending", SPECULATE)
NEXT_STEP = Message("undecided", "the next step is not decided yet", SPECULATE)
ITERATOR_MAY_STOP = Message("undecided", "an iterator may not get this far")
CONFIG_PENDING = Message("undecided", "the config of this call is not known yet")
SUBGRAPH_CHECKPOINT = Message("undecided", "this subgraph may start from a checkpoint of its own")
TASK_CANCELLED = Message("undecided", "its task may be cancelled")
TASK_NOT_AWAITED = Message("undecided", "nothing is seen to wait for its task")
TASK_DISTURBED = Message("undecided", "concurrent code changes values that its task uses")

# Side effects
HAS_EFFECT = Message("effect", "{name} has a side effect")
HTTP_WRITE = Message("effect", "an HTTP {method} may change something")
HTTP_UNDECLARED = HTTP_WRITE._replace(
    fix='stepwise.wrap(graph, read_only=["GET https://HOST/PATH?*"])  # only if it changes nothing'
)
CHANGES_FILES = Message("effect", "it changes files")
OPENS_FOR_WRITING = Message("effect", "it opens a file for writing")
WRITES_FILE = Message("effect", "it writes to a file")
SAVES_PROMPT = Message("effect", "it writes a prompt to a file")
USES_FILES = Message("effect", "Path.{method} uses the file system")
RUNS_PROGRAM = Message("effect", "it runs a program")
DATA_LIBRARY_IO = Message("effect", "{name} may use a file or a database, or change a setting")
WRITES_STORE = Message("effect", "it writes to the store")
WRITES_VECTOR_STORE = Message("effect", "{method} writes to a vector store")
MAY_CHANGE_PROCESS = Message("effect", "it may change {what}")
MAY_CHANGE_ENVIRONMENT = Message("effect", "it may change the environment")
CHANGES_ENVIRONMENT = Message("effect", "it changes the environment")
SETS_CONTEXT_VARIABLE = Message("effect", "it sets a context variable to a value that is not known yet")
STATEFUL_REQUEST = Message("stateful-request", "the request names {what}, so sending it is a side effect")
STORES = Message("store", "it stores into memory that a read made in this process could see")
TASKS_RACE = Message("store", "concurrent tasks change the same objects")
STEPS_RACE = Message("store", "parallel steps change the same objects")

# Code that the scout cannot follow
NOT_UNDERSTOOD = Message("not-understood", "the scout does not understand {what}", _DECLARE)
LIBRARY_NOT_UNDERSTOOD = Message(
    "not-understood", "the scout does not understand what {library}'s {name} does", _DECLARE
)
TERM_NOT_UNDERSTOOD = Message("not-understood", "it uses {term}, which the scout cannot see into", _DECLARE)
NO_SOURCE = Message(
    "no-source",
    "{function} has no source that matches its code",
    "Define it in a file, and restart after editing that file.",
)
UNKNOWN_ITERABLE = Message("not-understood", "it iterates over a value of unknown type")
GENERATOR_RESUMED = Message("not-understood", "a generator resumes here, and may change anything")
ITERATOR_SOURCE_CHANGED = Message("not-understood", "a loop here changes what its iterator is made from")
LOOP_UNSETTLED = Message("not-understood", "a loop here keeps changing what it works on")
UNKNOWN_IMPORT = Message("not-understood", "it imports an unknown module")
PROXY_CHANGED = Message("not-understood", "a {cls} is changed, and stands for an object that is not known")
CLIENT_CHANGED = Message("not-understood", "the code changes this client before it calls it")
MODEL_CLIENT_CHANGED = Message("not-understood", "the code changes this model's client before it calls the model")
HTTP_OPTIONS = Message("not-understood", "the scout does not understand this client or these options")
ANSWER_MISFITS = Message("not-understood", "an answer does not fit {schema}")
FALLBACK = Message("not-understood", "the first choice failed, and the scout does not follow fallbacks")
TOOL_FAILS = Message("not-understood", "the tool {tool} fails")
TOOL_ERROR_HANDLER = Message("not-understood", "the scout does not follow the error handler of the tool {tool}")
CHANNEL = Message("not-understood", "the scout does not understand the channel {cls}")
COMMAND_TO_PARENT = Message("not-understood", "a command goes to the parent graph")
NO_SUCH_STEP = Message("not-understood", "a router names no step")
DEFERRED_BESIDE_SEND = Message("not-understood", "deferred steps wait beside a Send")
CANNOT_FOLLOW = Message("not-understood", "the scout could not follow this step to its end")
WRAPPED_FUNCTION = Message("not-understood", "{function} is wrapped, so it is analysed only once it has begun")

# What stands before a call, and must be honoured
SLEEP = Message(
    "sleep",
    "a sleep may be waiting for the world to change",
    'stepwise.wrap(graph, harmless=["{function}"])  # if no call depends on the pause',
)
SLEEP_FOLLOWED = Message("sleep", "a call or an effect follows, and may depend on how long the step sleeps")
WAITS_FOR_INPUT = Message("interrupt", "it waits for a person")
PAUSES = Message("interrupt", "it pauses the run")
INTERRUPTS = Message("interrupt", "it pauses the run for a person")
ASKS_TO_DRAIN = Message("interrupt", "it asks the run to drain")
DRAINING = Message("interrupt", "the run was asked to drain")
BREAKPOINT_BEFORE = Message("interrupt", "the run pauses before this step")
BREAKPOINT_AFTER = Message("interrupt", "the run pauses after this step")
RESUMED_TASKS = Message("interrupt", "the tasks that finished before the pause are not run again")
GATE = Message("gate", "this step is a gate")
OWN_SCOPE = Message("gate", "it is made under a scope of its own")
RECURSION_LIMIT = Message("recursion-limit", "the run is about to reach its recursion limit")
CALLBACK_HANDLER = Message(
    "handler", "the callback handler {name} {does}", 'stepwise.wrap(graph, harmless=["{cls}"])  # if it only records'
)
LISTENERS = Message("handler", "a chain here has listeners, which could stop or change the call")
RATE_LIMITER = Message("rate-limiter", "the model's rate limiter comes first")
MODEL_CACHE = Message("cache", "the model's cache comes first")
STEP_CACHE = Message("cache", "this step may be answered from its cache")
TASK_CACHE = Message("cache", "this task may be answered from its cache")
FUNCTION_CACHE = Message("cache", "it may be cached")
BEDROCK_CACHE = Message("cache", "it marks a prefix for Bedrock's cache, which an earlier call may write")

# Calls that never go early
MESSAGE_REPR = Message("varies", "the prompt holds the repr of a message, and so its id", "Use message.content.")
SCHEMA_VALIDATORS = Message(
    "unlisted",
    "the validators of {schema} would run inside the call",
    "Validate after the call, or use method='function_calling'.",
)
MODEL_HOLDS_CODE = Message("unlisted", "{cls} holds {what}, which must not run early")
CLIENT_HOLDS_CODE = Message("unlisted", "the client or the schema holds code that must not run early")
SESSION_HOLDS_CODE = Message("unlisted", "the session has code of its own, which could refuse or change the request")
MUST_NOT_RUN_EARLY = Message("unlisted", "{what} must not run early")
MAY_RUN_CODE = Message("unlisted", "{function} may run code that must not run early")
ONLY_TIMED = Message("unlisted", "this call of {name} is timed, but never sent early")
UNLISTED_MODEL = Message("unlisted", "{cls} is not a class whose calls can go early")
UNLISTED_STORE = Message("unlisted", "{cls} is not a listed store, or the step opens it")
OWN_EVENT_LOOP = Message("unlisted", "its client belongs to an event loop that the step starts")

# Where the real run and the prediction part
RAISES = Message("raises", "it is going to raise {error}, as far as the scout can tell")
SKIPPED = Message("skipped", "the real run did not make this call")
UNPREDICTED_CALL = Message("surprise", "the step made a call that the scout did not predict")
UNPREDICTED_GRAPH = Message("surprise", "the step runs a graph that the scout did not predict")
BETWEEN_STEPS = Message("surprise", "the subgraph is between two steps")
SUBGRAPH_FAILED = Message("failed", "a subgraph failed or was streamed")

# The scout's limits
OUT_OF_TIME = Message("budget", "the scout used up its CPU time")
OUT_OF_FUEL = Message("budget", "this step has too much code to evaluate, such as a very long or endless loop")
CALLS_TOO_DEEP = Message("budget", "calls are nested more than {limit} deep")
STACK_TOO_DEEP = Message("budget", "evaluating calls this deeply nested took the scout to Python's recursion limit")
VALUE_TOO_DEEP = Message("budget", "a value is nested more than {limit} deep")
VALUE_TOO_LARGE = Message("budget", "a value of {size:,} items is over the scout's limit of {limit:,}")
VALUE_TOO_COMPLEX = Message("budget", "a value is too large or too deeply nested")
TOO_LARGE_TO_TRACK = Message("budget", "a value that may be changed here is too large to look into")
TOO_MANY_TASKS = Message("budget", "more than {limit} tasks run in one superstep")

# These end a pass, and have no reason, so nothing is reported for them alone
ENOUGH_CALLS = Message("budget", "")
HORIZON = Message("horizon", "")
STEP_FAILED = Message("failed", "")
LEFT_TO_GUESSING = Message("undecided", "")
LEFT_UNTIL_DECIDED = Message("undecided", "")
NOT_A_STATE_GRAPH = Message("not-understood", "")


def in_function(message: Message, function: str | None, **values: object) -> Message:
    """Fill in a message whose fix declares one of the app's functions. With no such function, there is no fix."""
    filled = message.filled(function=function, **values)
    return filled if function else filled._replace(fix=None)
