"""The source of random pure functions. Templates are typed, so that most of them run to the end."""

import random

from tests.support.grammar import expand

HEAD = """\
from dataclasses import dataclass, field, replace

@dataclass
class Point:
    x: int
    tags: list = field(default_factory=list)

class Box:
    scale = 2

    def __init__(self, value):
        self.value = value

    @property
    def scaled(self):
        return self.value * self.scale

    def add(self, amount=1):
        self.value += amount
        return self

    @classmethod
    def of(cls, items):
        return cls(len(items))

class BigBox(Box):
    scale = 3

    def add(self, amount=2):
        return super().add(amount + 1)

def total(first, /, second=2, *rest, bonus=0, **named):
    return first + second + sum(rest) + bonus + len(named)

def push(items, item):
    items.append(item)
    return len(items)

def evens(items):
    for item in items:
        if item % 2 == 0:
            yield item
"""


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def blocks(text):
    return text.strip().split("\n\n")


INTS = """
    (<int> + <int>)
    (<int> - <int> * <int>)
    (<int> // (<int> or 1))
    (<int> % 7)
    (-<int> ** 2)
    (~<int> & 15 | <int> >> 1 ^ 1 << 2)
    (<int> if <bool> else <int>)
    (<int> and <int> or <int>)
    int(<bool>)
    round(<int> / 3)
    abs(<int>)
    divmod(<int>, 4)[1]
    len(<str>)
    len(<list>)
    len(<set>)
    sum(<list>)
    max(<list>, default=<int>)
    min(<int>, <int>, key=abs)
    [*<list>, 0][-2]
    <list>.count(<int>)
    <str>.find(<str>)
    <dict>.get(<str>, <int>)
    sum(v * n for v in <list> if v != m)
    next((v for v in <list> if v > 1), -1)
    (lambda a, b=<int>: a - b)(<int>)
    total(<int>, *<list>, bonus=<int>)
    total(<int>, **{'second': <int>, 'other': 1})
    [f() for f in [lambda: v for v in (1, 2)]][0]
    box.scaled
    point.x
    BigBox.of(<list>).add().scaled
    replace(point, x=<int>).x
"""
STRINGS = """
    (<str> + <str>)
    (<str> * 2)
    <str>[1:4]
    <str>[::-1]
    <str>.upper()
    <str>.strip().title()
    <str>.replace('a', <str>[:2])
    <str>.partition(' ')[2]
    <str>.removeprefix('a').zfill(3)
    '-'.join(<str>.split())
    ','.join(str(v) for v in <list>)
    ''.join(sorted(<dict>, key=len, reverse=True))
    str(<list>)
    repr(<dict>)
    ('%s:%03d' % (<str>, <int>))
    '{} {k!r}'.format(<int>, k=<str>)
    f'{n:+04d}|{s!r:>9}|{m=}|{xs[:2]}'
    f'{m / 3:.{len(t) % 3}f}{point}'
    type(box).__name__
"""
LISTS = """
    [<int>, <int>]
    [*<list>, <int>]
    (<list> + <list>)
    <list>[1:]
    <list>[::2]
    <list>.copy()
    sorted(<list>)
    sorted(<list>, key=lambda v: (v % 3, -v))
    sorted(<set>)
    list(reversed(<list>))
    list(range(<int> % 5))
    list(<dict>.values())
    list(map(lambda v: v + m, <list>))
    list(filter(None, <list>))
    list(evens(<list>))
    [n + 1 for n in <list> if n != m]
    [v * w for v in <list>[:2] for w in (1, n)]
    [i - v for i, (v, _) in enumerate(zip(<list>, <str>), 1)]
"""
DICTS = """
    {<str>: <int>, 'k': <int>}
    {**<dict>, 'a': <int>}
    (<dict> | <dict>)
    dict(<dict>, z=<int>)
    dict(zip(<str>, <list>))
    dict.fromkeys(<str>[:3], <int>)
    {k.upper(): v for k, v in <dict>.items() if v}
"""
BOOLS = """
    (<int> < <int> <= <int>)
    (<str> == <str>)
    (<list> >= <list>)
    (<int> in <list>)
    (<str> not in <dict>)
    (xs is ys)
    (not <list>)
    (<bool> and <bool>)
    (<bool> or <bool>)
    (<dict>.get('a') is None)
    (point == Point(<int>))
    <str>.startswith(('a', 'b'))
    isinstance(box, (BigBox, str))
    any(v > m for v in <list>)
    all(<list>)
"""
# What is stored is cut to size, so that no loop can make it explode.
SIMPLE = """
    n = <int> % 100
    m += <int> % 10
    n, m = m, <int> % 100
    n = m = <int> % 100
    s = <str>[:12]
    t += <str>[:3]
    xs = <list>[:6]
    ys = xs
    ys += <list>[:2]
    m, *ys = [<int> % 100, *<list>[:4]]
    (n, t), m = (<int> % 100, <str>[:5]), n
    xs.append(<int> % 100)
    ys.insert(1, <int> % 100)
    ys.sort(reverse=<bool>)
    xs[1:2] = <list>[:2]
    xs[0] += 1
    m = ys.pop()
    del xs[:1]
    n = push(xs, m) + len(xs)
    d = <dict>
    e = d
    d[<str>[:2]] = <int> % 100
    e.update(k=<int> % 100)
    n = d.setdefault('b', m)
    m = e.pop(<str>, 0)
    z |= <set>
    z.discard(<int>)
    box.add(<int> % 10)
    box = BigBox(<int> % 100)
    point.x = <int> % 100
    point.tags = ys
    point.tags.append(m)
"""
COMPOUND = """
if <bool>:
    <block>
elif (m := <int> % 9) > 4:
    <block>
else:
    <block>

for v in <list>[:3]:
    m += v % 7
    if <bool>:
        <jump>
    <block>
else:
    <simple>

laps = 0
while laps < 3 and <bool>:
    laps += 1
    <simple>
    if <bool>:
        <jump>
    <simple>

for t, m in sorted(<dict>.items())[:2]:
    <simple>

match <list>:
    case []:
        <simple>
    case [0 | 1 as m, *_]:
        <simple>
    case [m, *ys] if <bool>:
        <simple>

match (<dict>, point):
    case ({'a': int(m), **e}, Point(x=0)):
        <simple>
    case (_, Point(n, [])):
        <simple>
    case _:
        <simple>

def bump(by=m):
    nonlocal n
    n += by
    return n
m = <int> % 10
m = (bump() + bump(1)) % 100

lazy = (v + m for v in xs[:3])
<simple>
ys = list(lazy)

if <bool> and <bool>:
    return <list>, <str>

try:
    <block>
finally:
    <simple>
"""
HANDLERS = """
try:
    <risk>
    <block>
except (KeyError, IndexError) as error:
    t = type(error).__name__
except Exception:
    <block>
else:
    <simple>
finally:
    <simple>

for v in (0, 1):
    try:
        <risk>
    except (ValueError, ArithmeticError, LookupError):
        <jump>
    finally:
        m += 1
"""
RISKS = [
    "n = <list>[3] % 9",
    "n = <dict>['a'] % 9",
    "n = int(<str>[:2])",
    "n = 9 // (<int> % 2)",
    "raise ValueError(<str>)",
]
RULES = {
    "int": ["n", "m", "0", "3", "(-2)"] * 2 + lines(INTS),
    "str": ["s", "t", "'a'", "' b a'", "''"] * 2 + lines(STRINGS),
    "list": ["xs", "ys", "[2, 0, 5]"] * 2 + lines(LISTS),
    "dict": ["d", "e", "{'a': 1}", *lines(DICTS)],
    "set": [
        "z",
        "{1, 2}",
        "set(<list>[:4])",
        "{v % 3 for v in <list>}",
        "(<set> - <set>)",
        "(<set> & <set>)",
    ],
    "bool": ["True", "(n > m)", *lines(BOOLS)],
    "jump": ["break", "continue"],
    "risk": RISKS,
    "simple": lines(SIMPLE),
    "block": ["<simple>", "<simple>\n<simple>", "<simple>\nif <bool>:\n    <simple>"],
    "copy": ["pass", "xs, d = list(xs), dict(d)"],
}
FUNCTION = """
def {name}(n, s, xs, d):
    <copy>
    m, t, ys, e, z, box, point = 1, 'ab', [4, 1], dict(b=2), set(), Box(5), Point(0)
    <statement>
    <statement>
    <statement>
    return <int>, n, m, s, t, xs, ys, d, e, sorted(z), box.value, point.x, point.tags, xs is ys
"""


def module_source(seed, count, *, handlers):
    """A module whose list FUNCTIONS holds `count` functions of an int, a str, a list and a dict."""
    dice, names = random.Random(seed), [f"function_{number}" for number in range(count)]
    statements = ["<block>"] * 8 + blocks(COMPOUND) + blocks(HANDLERS) * 2 * handlers
    rules = RULES | {"statement": statements}
    functions = [expand(rules, FUNCTION.format(name=name), dice, depth=dice.randint(3, 5)) for name in names]
    return "".join([HEAD, *functions, f"\nFUNCTIONS = [{', '.join(names)}]\n"])
