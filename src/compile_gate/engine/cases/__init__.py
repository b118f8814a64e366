"""One case, from its first build to its result: the planner says what to do, and the executor does it."""
