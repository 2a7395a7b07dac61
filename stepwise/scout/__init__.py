"""The scout: a partial evaluator that predicts calls from source code. It knows Python, and no LangChain.

It really executes only what it knows to be pure. An answer that has not arrived is `Unknown`, and so is all that is
computed from it. What it does not understand is an obstacle, with a recorded reason. So is Python's default
recursion limit, which it reaches at about 20 nested calls if each is inside several blocks.

    evaluator, branching, state    the `Evaluator` (`r` everywhere), how it forks and joins, and its records
    values, heap, concrete         stand-ins, the overlay over the app's objects, and conversion to real values
    statements, expressions, ...   one module for each part of the language; they call each other recursively
    rules, known/                  what library calls do, by qualified name
    findings                       what an evaluation finds: calls and obstacles

All of its objects belong to the thread that runs the pass. Only the caches at module level are shared.
"""

from stepwise.scout import calling, known

__all__ = ["calling", "known"]  # importing these registers what the scout knows of Python
