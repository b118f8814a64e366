"""A file for each check. The table in `records/checks.py` names the file, and `judge/case.py` says what it holds."""
