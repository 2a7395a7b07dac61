"""The wrapper: the only code that knows LangGraph's internals."""
