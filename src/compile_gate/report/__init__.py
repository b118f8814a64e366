"""Pure: results in; text for a terminal, markdown, HTML, JUnit and CSV out."""
