"""Git, and the base revision that a change is compared with."""
