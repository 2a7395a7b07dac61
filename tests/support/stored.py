from stepwise.trace import store


def latest(home):
    """The run that was stored last, this process's queued runs included."""
    store.writer.flush(5.0)
    return store.find(home).trace
