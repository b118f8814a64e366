"""Observers, which only listen to torch. They need no workload and replay nothing, so any process can have them."""
