"""`diagnose`: what kind of point this is, from the slope and the curvature there."""

import dataclasses
import math

import jax
import numpy as np

from gdjax._analysis.landscape import Landscape
from gdjax._problem.arguments import non_negative
from gdjax._result.table import Printable, Table, show
from gdjax._tracing import jax_settings
from gdjax._types import Function, PyTree

_LARGEST_DENSE = 256
_SOLVER_TOLERANCE = 1e-8

_KINDS = {
    "slope": "On a slope: descent would move on.",
    "minimum": "At a minimum: the loss curves up in every direction.",
    "saddle": "At a saddle: the loss curves down in some direction, so start beside it.",
    "maximum": "At a maximum: the loss curves down in every direction.",
    "flat": "Flat in some direction: the curvature cannot tell what kind of point this is.",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Printable):
    """The shape of a loss at one point.

    Attributes:
        kind: "slope", "minimum", "saddle", "maximum" or "flat".
        grad_norm: The gradient's 2-norm.
        min_curvature: The Hessian's lowest eigenvalue.
        max_curvature: Its highest.
        max_stable_rate: 2 / `max_curvature`, above which plain batch descent diverges here.
            Infinite where the loss curves up nowhere.
    """

    kind: str
    grad_norm: float
    min_curvature: float
    max_curvature: float
    max_stable_rate: float

    def _table(self) -> Table:
        return Table(_KINDS[self.kind], (), [(name, show(x)) for name, x in vars(self).items()])


@jax_settings.for_call("diagnose")
def diagnose(
    loss: Function, params: PyTree, data: PyTree = None, *, gtol: float = 1e-3
) -> Diagnosis:
    """Measure the slope and the curvature of `loss` at `params`, in float64.

    >>> import gdjax as gd
    >>> gd.diagnose(lambda p: p[0] ** 2 - p[1] ** 2, [0, 0]).kind
    'saddle'

    Args:
        loss: As for `minimize`. It is given all the data at once.
        params: The point to look at.
        data: As for `minimize`.
        gtol: A gradient with a larger norm than this makes the point a slope.
    """
    gtol = non_negative("gtol", gtol)
    with jax.enable_x64(True):
        landscape = Landscape(loss, params, data)
        gradient = landscape.gradient(landscape.point)
        if not (np.isfinite(gradient).all() and math.isfinite(landscape.value(landscape.point))):
            landscape.refuse_bad_data("loss or its gradient")
            raise ValueError(
                "The loss or its gradient is not finite here; gd.check_grad says where."
            )
        lowest, highest = curvatures(landscape, lowest_too=True)
    norm = float(np.linalg.norm(gradient))
    resolution = 1e-12 if len(gradient) <= _LARGEST_DENSE else 10 * _SOLVER_TOLERANCE
    zero = max(resolution, 10 * landscape.precision) * max(abs(lowest), abs(highest))
    if norm > gtol:
        kind = "slope"
    elif lowest < -zero and highest > zero:
        kind = "saddle"
    else:
        kind = "minimum" if lowest > zero else "maximum" if highest < -zero else "flat"
    return Diagnosis(kind, norm, lowest, highest, 2 / highest if highest > zero else math.inf)


def curvatures(landscape: Landscape, *, lowest_too: bool) -> tuple[float, float]:
    """The Hessian's extreme eigenvalues. The lowest costs far more, and may be left as NaN."""
    size = len(landscape.point)
    start = np.random.default_rng(0).normal(size=size)
    scale = np.linalg.norm(landscape.hessian_times(start)) / np.linalg.norm(start)
    if not math.isfinite(scale):
        raise ValueError(
            "The loss has no finite curvature here, as at the tip of a norm or a root."
        )
    if size <= _LARGEST_DENSE or scale == 0:
        hessian = [landscape.hessian_times(unit) for unit in np.eye(size)] if scale else [[0.0]]
        eigenvalues = np.linalg.eigvalsh(hessian)
        return float(eigenvalues[0]), float(eigenvalues[-1])

    from scipy.sparse.linalg import LinearOperator, eigsh

    def highest_of(sign: float, shift: float) -> float:
        # The solver's tolerance is relative, so the shift keeps the answer away from zero.
        def times(vector: np.ndarray) -> np.ndarray:
            return sign * landscape.hessian_times(vector.ravel()) / scale + shift * vector.ravel()

        operator = LinearOperator((size, size), times, dtype=float)
        (value,), _ = eigsh(operator, 1, which="LA", v0=start, ncv=40, tol=_SOLVER_TOLERANCE)
        return float(value - shift)

    highest = highest_of(1, 1)
    lowest = -highest_of(-1, abs(highest) + 1) if lowest_too else math.nan
    return float(lowest * scale), float(highest * scale)
