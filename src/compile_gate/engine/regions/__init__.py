"""Checks the regions of a command: its outermost compiled callables, replayed inside a second run.

`run_regions.py` is the entry. It picks regions with `selection.py`, and `rounds.py` takes each through its plan as a
`RegionCase`. The `backend.py` of that plan makes its builds in the paused script: `script_pair.py` holds the script of
each revision, `script.py` restarts one when needed, and `replay_run.py` is one live run.
"""
