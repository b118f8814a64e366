"""Runs one case from its first build to its result: the planner picks each step, and the executor does it."""
