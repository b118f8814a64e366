"""The GitHub integration: the event, the API, the sticky comment, annotations and outputs."""
