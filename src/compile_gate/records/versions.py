"""The version of the gate, and the version of the format of its files."""

VERSION = "1.1.0"
SCHEMA_VERSION = 1
