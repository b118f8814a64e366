"""Runs a command as a case, compiled and eager, and reads the numbers that it prints.

`run_command.py` is the entry, and gives the planner its `backend.py`. Each build is one run, which `runs.py` makes.
`failures.py` says why a run failed, `printed.py` reads its output, and `reports.py` merges what its processes measured.
"""
