"""Runs a workload's calls, and restores what they change."""
