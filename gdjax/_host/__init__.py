"""Decides when and where the core runs: in chunks, tiles and threads, with pauses between."""
