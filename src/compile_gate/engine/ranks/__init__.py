"""Runs a build of several ranks: keeps them in sync, and says which one failed, hung or diverged."""
