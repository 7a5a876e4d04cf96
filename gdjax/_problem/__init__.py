"""Turns arguments into checked, immutable problems. Nothing deeper checks again."""
