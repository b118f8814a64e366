"""Traces a wrong value to its module, its line and the compiler's stage."""
