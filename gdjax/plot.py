"""Pictures of runs and sweeps. Each function takes `ax=None` and returns the Axes."""

from gdjax._plot.curves import history, trajectory
from gdjax._plot.descent import descent
from gdjax._plot.scores import sweep

__all__ = ["descent", "history", "sweep", "trajectory"]
