"""Writes numbers and words for messages, and masks the secrets in them."""
