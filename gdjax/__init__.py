"""The missing loop for optax: compiled gradient descent and learning-rate sweeps."""

from gdjax import models, plot
from gdjax._analysis.diagnose import diagnose
from gdjax._analysis.gradcheck import check_grad
from gdjax._analysis.summary import summary
from gdjax._load import load
from gdjax._minimize import minimize
from gdjax._result.errors import DivergedError, Interrupted
from gdjax._result.result import Result
from gdjax._result.status import Status
from gdjax._result.sweep import Sweep
from gdjax._sweep import sweep

__all__ = [
    "DivergedError",
    "Interrupted",
    "Result",
    "Status",
    "Sweep",
    "check_grad",
    "diagnose",
    "load",
    "minimize",
    "models",
    "plot",
    "summary",
    "sweep",
]
