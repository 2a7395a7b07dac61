"""Analyses of traces, and their renderers."""
