"""Names for the shapes of values that the whole package passes around."""

from collections.abc import Callable
from typing import Any

import optax

type PyTree = Any
type Function = Callable[..., Any]
type LearningRate = float | optax.Schedule | str
type OptimizerLike = Function | optax.GradientTransformation | optax.MultiSteps

# NumPy's on the host, and JAX's in compiled code.
type Array = Any
# A flattened pytree: NumPy arrays on the host, JAX arrays on a device, or their shapes.
type Leaves = list[Any]
