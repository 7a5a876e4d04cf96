"""A whole fit as one JAX function, with its derivative."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from gdjax._cache import Cache
from gdjax._core import fit, lockstep, loop
from gdjax._core.loop import LoopShape
from gdjax._core.rewind import rewind
from gdjax._core.runner import where
from gdjax._core.state import DIVERGED, NEVER, Ending, Records, Run, Scores, Start, Stop
from gdjax._core.task import Settings, Task
from gdjax._tracing import jax_settings
from gdjax._transform.implicit import at_the_minimum
from gdjax._transform.replay import replay
from gdjax._transform.runner import TracedRunner
from gdjax._types import Array


class Inputs(NamedTuple):
    task: Task
    start: Start
    settings: Settings
    is_refused: Array | None  # whether a traced input is one that a plain call would refuse


class Plan(NamedTuple):
    """What the function is compiled for, besides its inputs' shapes."""

    budget: int
    shape: LoopShape
    throw: bool
    implicit: bool


_programs: Cache[Callable[..., Ending]] = Cache(64)


def run_whole(inputs: Inputs, plan: Plan) -> Ending:
    """It is jitted and kept, so that a `grad` or `vmap` with no `jit` around it compiles once."""
    arrays, structure = jax.tree.flatten(inputs)
    key = inputs.task.key, jax.tree.structure(inputs[1:]), plan, jax_settings.present()
    return _programs.get(key, lambda: _build(structure, plan))(*arrays)


def _build(structure: Any, plan: Plan) -> Callable[..., Ending]:
    @jax.custom_jvp
    def fitted(*arrays: Array) -> Ending:
        inputs = structure.unflatten(arrays)
        with inputs.task.placement.precision():
            return _fit(inputs, plan)

    # The fast loop cannot be reversed, and its verdicts have no derivative. So it finds where the
    # run ends, and a second function, which agrees with it, is differentiated in its place.
    @functools.partial(fitted.defjvp, symbolic_zeros=True)
    def _(arrays: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Ending, Ending]:
        ending = fitted(*arrays)
        varied = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def differentiable_fit(changed: dict[int, Array]) -> Ending:
            inputs = structure.unflatten(changed.get(i, array) for i, array in enumerate(arrays))
            runner = TracedRunner(inputs.task, inputs.start, plan.budget, plan.shape)
            with inputs.task.placement.precision():
                if plan.implicit:
                    return at_the_minimum(runner, inputs.settings, inputs.start.params, ending)
                return _along_the_steps(runner, inputs.settings, plan, ending.steps)

        points, directions = ({i: values[i] for i in varied} for values in (arrays, tangents))
        _, slopes = jax.jvp(differentiable_fit, (points,), (directions,))
        return ending, _with_nan_slopes(slopes, _would_raise(ending, plan), directions.values())

    def gdjax_minimize(*arrays: Array) -> Ending:
        return _with_nan_for_errors(fitted(*arrays), plan)

    return jax.jit(gdjax_minimize)


def _fit(inputs: Inputs, plan: Plan) -> Ending:
    runner = TracedRunner(inputs.task, inputs.start, plan.budget, plan.shape)
    start, first = fit.init(runner, inputs.settings)
    if inputs.is_refused is not None:
        start = fit.stop_where(jnp, inputs.is_refused, start, Stop.BAD_INPUT)
    # A constant `stop_step` spares `vmap` a select at every step. So a run with a bad start steps
    # like the others, and what it reaches is discarded. With gtol it cannot be constant anyway.
    free = start._replace(stop_step=jnp.int32(NEVER)) if inputs.settings.gtol is None else start
    has_started = start.stop == Stop.RUNNING
    until = jnp.int32(plan.budget) * lockstep.for_any(has_started)
    run, records = loop.advance(inputs.task, plan.shape, free, until)
    run = where(jnp, has_started, run, start)
    return fit.finish(
        runner, rewind(runner, run), _prepend_first_entry(start, first, records, plan)
    )


def _along_the_steps(runner: TracedRunner, settings: Settings, plan: Plan, steps: Array) -> Ending:
    # The end is known, so the stop rules are off. Endless patience still keeps the best parameters.
    patience = None if settings.patience is None else jnp.int32(NEVER)
    start, first = fit.init(runner, settings._replace(gtol=None, patience=patience))
    run, records = replay(runner.task, start, steps, plan.budget, plan.shape.steps > 0)
    return fit.report(runner, run, _prepend_first_entry(start, first, records, plan))


def _prepend_first_entry(start: Run, first: Scores, later: Records, plan: Plan) -> Records:
    def joined(length: int, head: Array, tail: Array) -> Array:
        return jnp.concatenate([head[None], tail[:length]])

    history = jax.tree.map(functools.partial(joined, plan.shape.entries), first, later.history)
    kept = zip(start.scored_params, later.trajectory, strict=False)
    return Records(history, [joined(plan.budget, head, tail) for head, tail in kept])


def _with_nan_for_errors(ending: Ending, plan: Plan) -> Ending:
    """With NaN past the end of the records, and in place of the error that a plain call raises."""

    def until(last: Array, timeline: Array) -> Array:
        time = jnp.expand_dims(jnp.arange(len(timeline)), range(1, timeline.ndim))
        return jnp.where(time <= last, timeline, jnp.nan)

    history = jax.tree.map(functools.partial(until, ending.entries), ending.records.history)
    trajectory = [until(ending.steps, timeline) for timeline in ending.records.trajectory]
    factor = jnp.where(_would_raise(ending, plan), jnp.nan, 1)
    ending = ending._replace(records=Records(history, trajectory))
    return _map_answers(lambda x: x * factor.astype(x.dtype), ending)


def _with_nan_slopes(slopes: Ending, is_failed: Array, directions: Iterable[Array]) -> Ending:
    """A failed run may end at its start, whose derivative of 0 would pass for a minimum's.

    So it gets a term of NaN in every input, which stays linear for reverse mode.
    """
    total = sum(x.real.sum() for x in directions if x.dtype != jax.dtypes.float0)
    term = jnp.where(is_failed, total * jnp.where(is_failed, jnp.nan, 0), 0)
    return _map_answers(lambda x: x + term.astype(x.dtype), slopes)


def _would_raise(ending: Ending, plan: Plan) -> Array:
    """A plain call refuses bad input whatever `throw` says."""
    return fit.is_among(ending.stop, DIVERGED if plan.throw else (Stop.BAD_INPUT,))


def _map_answers(function: Callable[[Array], Array], ending: Ending) -> Ending:
    params, loss, validation_loss = jax.tree.map(
        function, (ending.params, ending.loss, ending.validation_loss)
    )
    return ending._replace(params=params, loss=loss, validation_loss=validation_loss)
