"""`compile-gate fix`: tries repairs on copies of the project, and keeps those that it verified."""
