"""Starts, talks to and stops the processes that run user code."""
