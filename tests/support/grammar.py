"""Random source text from templates, in which `<name>` stands for one of the templates of that name."""

import re
from textwrap import indent

HOLE = re.compile(r"(^ +)?<(\w+)>", re.MULTILINE)


def expand(rules, text, dice, depth):
    """At depth 0 a template without holes is drawn, if the name has any."""

    def fill(found):
        choices = rules[found[2]]
        if depth <= 0:
            choices = [choice for choice in choices if not HOLE.search(choice)] or choices
        return indent(expand(rules, dice.choice(choices), dice, depth - 1), found[1] or "")

    return HOLE.sub(fill, text)
