"""The table of early and merged calls, their keys, and the effect count."""
