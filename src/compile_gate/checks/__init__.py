"""Holds a file for each check. A check turns a measurement and a baseline into findings, without any I/O."""
