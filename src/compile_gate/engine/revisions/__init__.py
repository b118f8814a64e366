"""Runs git, and fetches, checks out and builds the base revision that a change is compared with."""
