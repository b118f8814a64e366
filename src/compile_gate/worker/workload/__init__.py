"""Feeding a workload its calls, and putting back what they change."""
