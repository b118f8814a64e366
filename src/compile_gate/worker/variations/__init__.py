"""Chooses and runs variations, which are calls that a case does not declare."""
