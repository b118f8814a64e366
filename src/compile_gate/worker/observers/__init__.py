"""Observers only listen to torch. They need no workload and replay nothing, so they can be attached to any process."""
