"""Turns a user's functions into programs that can be inspected and compared."""
