"""Runs problems: a pure compiled core, and a host that calls it in chunks."""
