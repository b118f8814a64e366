"""The entry point of `python -m compile_gate`."""

from compile_gate.cli.app import main

main()
