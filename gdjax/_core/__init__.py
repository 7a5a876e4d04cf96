"""The whole algorithm, as pure functions of a run's state. It imports nothing of the host."""
