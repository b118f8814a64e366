"""The version of the gate, and the version of the format of its files."""

VERSION = "1.2.0"
# Raise it when a field of baselines or results changes, so that older releases leave those files alone.
SCHEMA_VERSION = 2
