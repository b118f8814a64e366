"""A command that runs unchanged, with the observers attached in each of its Python processes."""
