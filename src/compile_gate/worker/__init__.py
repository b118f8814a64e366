"""Code that runs in worker processes, beside the user's: it builds a case, records its values and measures it."""
