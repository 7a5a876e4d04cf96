"""The missing loop for optax: compiled gradient descent and learning-rate sweeps."""

from gdjax import models, plot
from gdjax._diagnose import diagnose
from gdjax._gradcheck import check_grad
from gdjax._minimize import minimize
from gdjax._result import DivergedError, Interrupted, Result
from gdjax._runs import Sweep
from gdjax._status import Status
from gdjax._summary import summary
from gdjax._sweep import sweep

__all__ = [
    "DivergedError",
    "Interrupted",
    "Result",
    "Status",
    "Sweep",
    "check_grad",
    "diagnose",
    "minimize",
    "models",
    "plot",
    "summary",
    "sweep",
]
