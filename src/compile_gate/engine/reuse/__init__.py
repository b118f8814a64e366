"""Reuses an earlier result if nothing that went into it has changed, for `check --changed`."""
