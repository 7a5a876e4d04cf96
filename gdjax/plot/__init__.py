"""Pictures of runs and sweeps. Each function takes `ax=None` and returns the Axes."""

from gdjax.plot._curves import history, trajectory
from gdjax.plot._descent import descent
from gdjax.plot._scores import sweep

__all__ = ["descent", "history", "sweep", "trajectory"]
