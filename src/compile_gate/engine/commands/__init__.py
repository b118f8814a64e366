"""Runs a command as a case, compiled and eager, and reads the numbers that it prints."""
