"""Saves work to a folder, and carries on from it."""
