"""Records the outputs, gradients and state of each build, and measures how the recordings differ."""
