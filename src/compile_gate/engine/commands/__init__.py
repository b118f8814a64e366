"""A command as a case: running it, compiled and eager, and reading the numbers that it prints."""
