"""Turns the findings of all checks into a case's verdict, and a result into a new baseline. It does no I/O."""
