"""Timing live builds, and keeping other work out of the way meanwhile."""
