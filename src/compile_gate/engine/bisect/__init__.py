"""Finds the commit that brought a regression, for `compile-gate bisect`."""
