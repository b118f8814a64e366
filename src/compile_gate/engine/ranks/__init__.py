"""A build of several ranks: keeping them in step, and saying which one failed, hangs or went its own way."""
