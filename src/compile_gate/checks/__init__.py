"""The checks, one to a file. A check turns a measurement and a baseline into findings, without any I/O."""
