"""Support for running a command unchanged, with the observers attached in each of its Python processes."""
