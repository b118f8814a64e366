"""What runs inside a worker. The only package that imports torch or user code."""
