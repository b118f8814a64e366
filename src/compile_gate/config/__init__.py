"""Finds the project, reads its config, and holds the rule of each check."""
