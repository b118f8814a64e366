"""Runs beside the user's code, in worker processes: builds a case, records its values and measures it."""
