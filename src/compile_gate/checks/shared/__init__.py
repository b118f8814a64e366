"""The code that several checks share: their context, ways to compare figures, and the table of waivers."""
