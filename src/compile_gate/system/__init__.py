"""Uses the operating system: file locks, signals, and keeping a process from writing."""
