"""The models that the example suites gate. They stand for a project's own code."""
