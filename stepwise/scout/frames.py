"""Names and their scopes."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from types import CellType
from typing import TYPE_CHECKING, Any, NamedTuple

from stepwise.scout.exits import Exit
from stepwise.scout.heap import Heap, Variables
from stepwise.scout.kinds import CONTAINERS, SCALARS
from stepwise.scout.reach import records_of
from stepwise.scout.values import MAX_ITEMS, MISSING, NotUnderstood, Raised, Unknown

if TYPE_CHECKING:
    from stepwise.scout.evaluator import Evaluator


class Live(NamedTuple):
    """Where the real run is in a function, and its variables there."""

    line: int
    variables: dict[str, Any]


class Frame:
    """One call being evaluated. A nested function or a comprehension has the enclosing frame as its parent.

    Fields:
        namespace, cells, variables: its globals, its closure and its locals. The heap holds their current content.
        users: it is the app's own code.
        captured: a closure or a generator refers to it, so its variables outlive the call.
        live: the real run's frame of this function, until `take_over` has used it.
        returns, on_yield: where `return` lands, and what takes each yielded value.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        namespace: dict[str, Any],
        file: str,
        cells: dict[str, CellType],
        parent: Frame | None = None,
    ) -> None:
        self.evaluator = evaluator
        self.namespace = namespace
        self.file = file
        self.cells = cells
        self.parent = parent
        self.module: str = namespace.get("__name__") or ""
        self.users = evaluator.is_users(self.module, file)
        self.variables: Variables = evaluator.heap.new(Variables())
        self.outer: dict[str, str] = {}  # names declared "global" or "nonlocal"
        self.owner: str | None = parent.owner if parent else None  # the class that mangles `__names`
        self.first_argument: Any = parent.first_argument if parent else MISSING
        self.function: str | None = parent.function if parent else None
        self.node: Any = None  # its function's, once it runs
        self.doubts = 0  # how many undecided branches enclosed its call
        self.captured = False
        self.comprehension = self.is_async = False
        self.awaited: Any = None  # the expression that the latest `await` applies to
        self.calling: Any = None  # the expression of the latest call
        self.statement: Any = None  # the latest that it began
        self.live: Live | None = None
        self.returns: Exit | None = None
        self.loops: list[tuple[Exit, Exit]] = []  # where `break` and `continue` land
        self.on_yield: Callable[[Any], None] | None = None

    def child(self, evaluator: Evaluator) -> Frame:
        return Frame(evaluator, self.namespace, self.file, self.cells, self)

    def is_local(self, name: str) -> bool:
        """Whether a name is a variable of this function or of one around it."""
        own = name in self.evaluator.heap.read(self.variables, MISSING)
        return own or (self.parent.is_local(name) if self.parent else name in self.cells)

    def load(self, name: str) -> Any:
        frame: Frame | None = None if self.outer.get(name) == "global" else self
        read = self.evaluator.heap.read
        while frame:
            if name in (variables := read(frame.variables, name)):
                return variables[name]
            frame = frame.parent
        if name in self.cells:
            value = read(self.evaluator.heap.box(self.cells[name]), "cell_contents")["cell_contents"]
        else:
            value = read(self.namespace, name).get(name, MISSING)
            value = getattr(builtins, name, MISSING) if value is MISSING else value
        if value is MISSING:
            raise Raised(NameError(name))
        return value

    def store(self, name: str, value: Any) -> None:
        if name not in self.outer:
            self.evaluator.heap.write(self.variables, name)[name] = value
        elif self.outer[name] == "global":
            self.evaluator.store(self.namespace, name)[name] = value
        else:
            self._store_nonlocal(name, value)

    def _store_nonlocal(self, name: str, value: Any) -> None:
        frame = self.parent
        while frame and name not in self.evaluator.heap.read(frame.variables, MISSING):
            frame = frame.parent
        if frame:
            self.evaluator.store(frame.variables, name)[name] = value
        elif name in self.cells:
            self.evaluator.store(self.evaluator.heap.box(self.cells[name]), "cell_contents")["cell_contents"] = value
        else:
            raise NotUnderstood(f"nonlocal {name} before it is set")

    def delete(self, name: str) -> None:
        if name in self.outer:
            self.store(name, Unknown(plain=False))
        else:
            self.evaluator.heap.write(self.variables, name).pop(name, None)

    def take_over(self) -> None:
        """Go on from the real run's variables. A loop that is going through the scout's own objects sees theirs."""
        if self.live is None:
            return
        heap, real = self.evaluator.heap, self.live.variables
        own = heap.read(self.variables, MISSING)
        _pair(heap, [(own[name], value) for name, value in real.items() if name in own])
        heap.write(self.variables).update(real)
        self.live, self.evaluator.locals.past = None, False

    def mangled(self, name: str) -> str:
        private = self.owner and name.startswith("__") and not name.endswith("__")
        return f"_{self.owner.lstrip('_')}{name}" if private and self.owner else name


def are_at(frames: Sequence[Frame], place: tuple[str, int]) -> bool:
    """Whether they have got to this line of the real run's stack. A line in none of their functions tells nothing."""

    def covers(node: Any) -> bool:
        return bool(node and node.lineno <= place[1] <= node.end_lineno)

    around = [frame for frame in frames if frame.file == place[0] and covers(frame.node)]
    return not around or any(covers(frame.statement) or covers(frame.calling) for frame in around)


def _pair(heap: Heap, pairs: list[tuple[Any, Any]]) -> None:
    """Let each container that the scout made stand for the real run's that is in the same place."""
    seen: set[int] = set()
    while pairs and len(seen) < MAX_ITEMS:
        own, real = pairs.pop()
        cls = type(own)
        if own is real or cls is not type(real) or cls in SCALARS or id(own) in seen:
            continue
        seen.add(id(own))
        if cls is tuple:
            pairs += zip(own, real, strict=False)
        elif cls not in CONTAINERS:
            pairs += zip(records_of(heap, own), records_of(heap, real), strict=False)
        elif id(own) in heap.born and id(own) not in heap.many:
            content = heap.read(own, MISSING)
            heap.twins[id(own)] = real
            if isinstance(content, dict):
                pairs += [(value, real[key]) for key, value in content.items() if key in real]
            elif type(content) is list:
                pairs += zip(content, real, strict=False)
