"""Chooses among learning rates by racing them."""
