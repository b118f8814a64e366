"""Holds what several checks use: their context, the ways to compare, and the table of waivers."""
