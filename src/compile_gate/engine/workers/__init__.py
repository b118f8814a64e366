"""The processes that run user code: starting them, talking to them and ending them."""
