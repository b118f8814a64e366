"""Runs cases: measures them, checks the results, and measures more if the checks need it. Never imports torch."""
