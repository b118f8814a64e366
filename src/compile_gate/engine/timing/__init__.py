"""Times live builds, and keeps other work off the device meanwhile."""
