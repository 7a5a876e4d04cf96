"""Reads data as users hold it, and serves its rows to compiled code."""
