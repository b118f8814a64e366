"""One probe per file. Each turns a running build into a record."""
