"""Checks a call that is inside a JAX transformation, runs it, and makes its `Result`."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._data.columns import is_on_disk
from gdjax._data.source import flatten
from gdjax._devices import InheritedPlacement
from gdjax._host import sizing
from gdjax._problem.arguments import Arguments
from gdjax._problem.grid import single_run
from gdjax._problem.guards.readings import integer_checks
from gdjax._problem.guards.uphill import uphill_arrays
from gdjax._problem.iterables import holds_batches
from gdjax._problem.problem import Problem, build_problems
from gdjax._problem.schedules import first_bad_rate, refuse_bad_rate
from gdjax._result.message import Circumstances
from gdjax._result.result import Naming, Result
from gdjax._tracing.traced import has_tracer
from gdjax._transform.program import Inputs, Plan, run_whole
from gdjax._types import Array


def minimize_traced(
    arguments: Arguments, for_the_host: dict[str, Any], *, throw: bool, implicit: bool
) -> Result:
    """`for_the_host` holds the arguments that must not be given here."""
    _refuse_what_needs_the_host(arguments, for_the_host)
    arguments = dataclasses.replace(
        arguments, devices=InheritedPlacement(arguments.devices.devices)
    )
    grid = single_run(arguments)
    (problem,) = build_problems(arguments, grid)
    start, settings = jax.tree.map(lambda x: x[0], (problem.starts, problem.settings))
    faults = list(_faults(problem, settings.optimizer))
    is_refused = functools.reduce(operator.or_, faults) if faults else None
    plan = Plan(problem.steps, sizing.whole_loop_shape(problem), throw, implicit)
    ending = run_whole(Inputs(problem.task, start, settings, is_refused), plan)
    return Result._of(
        problem.layout.ending_as_given(ending),
        Naming.of(problem),
        {"learning_rate": grid["learning_rate"][0]},
        Circumstances(
            uphill=_uphill(problem, settings.optimizer),
            is_implicit=implicit,
            takes_step=problem.task.takes_step,
        ),
    )


def _refuse_what_needs_the_host(arguments: Arguments, for_the_host: dict[str, Any]) -> None:
    given = {name: value is not None for name, value in for_the_host.items()}
    given["progress=True"] = bool(arguments.progress)
    given["learning_rate='auto'"] = isinstance(arguments.learning_rate, str)
    for name in ("data", "validation_data"):
        data = getattr(arguments, name)
        given[f"A file as {name}"] = any(map(is_on_disk, flatten(data)[0]))
        given[f"An iterable as {name}"] = holds_batches(data, arguments.loss)
    if refused := [name for name, is_given in given.items() if is_given]:
        raise TypeError(
            f"{refused[0]} needs the host, so it cannot be used inside jax.jit, jax.vmap or "
            "jax.grad. Leave it out, or call gd.minimize outside the transformation."
        )


def _faults(problem: Problem, floats: dict[str, Array]) -> Iterator[Array]:
    """The checks of a plain call. They raise if their inputs are known, and else give a flag."""
    numbers: Any = floats.get("learning_rate"), problem.arguments.gtol, problem.arguments.min_delta
    for number in filter(has_tracer, numbers):
        yield ~(jnp.isfinite(number) & (number >= 0))
    if schedule := problem.task.optimizer.lowest_rate:
        steps = problem.scheduled_steps + problem.steps
        inputs: Any = schedule, floats, np.int32(steps)
        if has_tracer(inputs):
            yield first_bad_rate(*jax.lax.stop_gradient(inputs)).step < steps
        else:
            with jax.core.eval_context():
                refuse_bad_rate(first_bad_rate(*inputs), steps)
    for check in integer_checks(problem):
        if has_tracer(check.inputs):
            yield check.fails()
        else:
            with jax.core.eval_context():
                check.refuse()


def _uphill(problem: Problem, floats: dict[str, Array]) -> tuple[str, ...]:
    if has_tracer(problem.task.optimizer):
        return ()
    # Any small rate shows which way the optimizer goes.
    known = {name: np.array(1e-3, x.dtype) if has_tracer(x) else x for name, x in floats.items()}
    with jax.core.eval_context():
        return uphill_arrays(problem.task, known, problem.layout.names, is_suspect=False)
