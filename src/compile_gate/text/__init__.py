"""Helpers that format numbers and words for messages, and mask the secrets in them."""
