"""The page's first command has started a worker."""

from contextlib import contextmanager

from stepwise import settings
from stepwise.background.worker import Worker


@contextmanager
def around(names):
    worker = Worker(settings.load(), ["myapp:graph"])
    worker.start()
    try:
        yield
    finally:
        worker.stop()
