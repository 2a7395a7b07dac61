"""Assertions for an app's own tests. pytest imports this on every start, so the rest is imported on first use."""

from stepwise_pytest.budgets import budget
from stepwise_pytest.sameness import assert_same, assert_same_async

__all__ = ["assert_same", "assert_same_async", "budget"]
