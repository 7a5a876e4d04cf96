"""The missing loop for optax: compiled gradient descent and learning-rate sweeps."""

from gdjax import models
from gdjax._minimize import minimize
from gdjax._result import DivergedError, Interrupted, Result
from gdjax._runs import Sweep
from gdjax._status import Status
from gdjax._sweep import sweep
