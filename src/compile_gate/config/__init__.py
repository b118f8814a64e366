"""The project's root and config, and the rule of each check."""
