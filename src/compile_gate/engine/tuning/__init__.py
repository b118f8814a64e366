"""`explain --tune`: tries ways to compile a case, and ranks those that give the right values."""
