"""An iterable of batches: `reader` takes them, `stacks` groups them, and `feed` serves the runs."""
