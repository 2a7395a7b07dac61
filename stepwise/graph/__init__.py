"""The wrapper: all that knows how LangGraph runs a graph."""
