"""The statistics that `latency` and `speedup` share."""
