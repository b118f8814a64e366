"""Probes replay a workload's calls in order to measure something. There is a file for each."""
