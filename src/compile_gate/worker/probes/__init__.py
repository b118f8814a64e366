"""Probes, which replay a workload's calls in order to measure something. Each has its own file."""
