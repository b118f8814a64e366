"""Renders results for the terminal, and as markdown, HTML, JUnit and CSV. It never judges them."""
