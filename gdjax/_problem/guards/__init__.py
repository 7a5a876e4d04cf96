"""Refuses a loss that would run, but give a wrong result."""
