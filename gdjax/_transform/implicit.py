"""Differentiates a minimum, rather than the steps that found it.

The gradient is zero there whatever the inputs, so the minimum moves with them as a linear system in
the Hessian says. That is solved with Hessian-vector products, and keeps a few vectors.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.scipy.sparse.linalg import cg, gmres

from gdjax._core import score
from gdjax._core.state import Ending, Stop
from gdjax._core.step import projected_gradient
from gdjax._core.task import Settings
from gdjax._transform.runner import TracedRunner
from gdjax._types import Array, Function, Leaves

_GMRES_VECTORS = 64


def at_the_minimum(
    runner: TracedRunner, settings: Settings, start: Leaves, ending: Ending
) -> Ending:
    """`ending`, with the derivatives of the minimum. Its records have none."""
    task, ending = runner.task, jax.lax.stop_gradient(ending)
    has_gradient = task.optimizer.traits.has_gradient

    def completed(moving: Leaves) -> Leaves:
        """An array with no gradient stays at its start, and so is no unknown."""
        arrays, still = iter(moving), task.projected(start)
        return [
            next(arrays) if flag else leaf for flag, leaf in zip(has_gradient, still, strict=True)
        ]

    def only_moving(params: Leaves) -> Leaves:
        return [leaf for flag, leaf in zip(has_gradient, params, strict=True) if flag]

    def gradient(moving: Leaves) -> Leaves:
        params = completed(moving)
        slope = score.training_gradient(task, ending.chosen._replace(params=params), settings)
        return only_moving(projected_gradient(task, params, slope.gradient))

    # With patience, the parameters returned may be earlier than those that converged.
    is_minimum = (ending.stop == Stop.CONVERGED) & (ending.loss == ending.end_loss)
    solve = functools.partial(_solve, is_minimum, is_symmetric=task.project is None)
    moving = jax.lax.custom_root(
        gradient,
        only_moving(ending.params),
        solve=lambda _, found: found,
        tangent_solve=lambda times, right: jax.lax.custom_linear_solve(times, right, solve, solve),
    )
    params = completed(moving)
    scores = runner.score(settings, ending.chosen._replace(params=params))
    return ending._replace(
        params=params,
        loss=scores.loss,
        validation_loss=scores.validation_loss,
        end_loss=scores.loss,
    )


def _solve(is_minimum: Array, times: Function, right: Leaves, *, is_symmetric: bool) -> Leaves:
    """The x with `times(x) == right`. NaN if there is none, or if this is no minimum."""
    rounding = max(float(jnp.finfo(leaf.dtype).eps) for leaf in right)
    # The solvers square their numbers, which would underflow for a small right side.
    size = optax.tree.max([abs(leaf).max(initial=0) for leaf in right])
    unit = [leaf / jnp.where(size > 0, size, 1).astype(leaf.dtype) for leaf in right]
    if is_symmetric:
        unknowns = sum(leaf.size for leaf in right)
        solution, _ = cg(times, unit, tol=rounding, maxiter=100 + 10 * unknowns)
    else:
        solution, _ = gmres(
            times, unit, tol=10 * rounding, restart=_GMRES_VECTORS, solve_method="incremental"
        )
    missed = optax.tree.norm(optax.tree.sub(times(solution), unit))
    is_solved = is_minimum & (missed <= rounding ** (1 / 3) * optax.tree.norm(unit))
    return [leaf * jnp.where(is_solved, size, jnp.nan).astype(leaf.dtype) for leaf in solution]
