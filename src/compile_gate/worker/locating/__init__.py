"""Finds where a wrong value begins. This runs in workers of its own, after a correctness check has failed."""
