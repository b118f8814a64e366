"""Holds all use of torch's private API. `compile-gate doctor` proves that it works on the installed version."""
