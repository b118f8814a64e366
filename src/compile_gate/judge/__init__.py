"""Pure: measurements, baselines and rules in; findings, or a request for more, out. One check per file."""
