"""Operating system helpers: file locks, signals, and keeping a process from writing."""
