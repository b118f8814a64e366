"""Parsing and wiring. Heavy imports happen inside commands, so that `--help` is quick."""
