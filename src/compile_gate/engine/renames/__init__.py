"""Finds the baseline of a case that was renamed or moved."""
