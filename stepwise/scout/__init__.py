"""The scout: a partial evaluator that reads ahead of the real run. It knows Python, and no library.

It executes only what it knows to be pure. An answer that has not arrived is `Unknown`, and so is
all that is computed from it. What it does not understand is an obstacle, with a recorded reason.
"""

from stepwise.scout import calling, known

__all__ = ["calling", "known"]  # importing these registers what the scout knows of Python
