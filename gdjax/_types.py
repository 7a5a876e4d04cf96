"""Names for the shapes of values that the whole package passes around."""

from collections.abc import Callable
from typing import Any, TypeAlias

import optax

PyTree: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]
LearningRate: TypeAlias = float | optax.Schedule | str
OptimizerLike: TypeAlias = Function | optax.GradientTransformation | optax.MultiSteps

# NumPy's on the host, and JAX's in compiled code.
Array: TypeAlias = Any
# A flattened pytree: NumPy arrays on the host, JAX arrays on a device, or their shapes.
Leaves: TypeAlias = list[Any]
