"""Recording the outputs, gradients and state of each build, and measuring how the recordings differ."""
