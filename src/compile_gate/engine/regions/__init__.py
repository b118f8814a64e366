"""Checks the regions of a command: its outermost compiled callables, replayed inside a second run."""
