"""`minimize`: one run."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax

from gdjax._analysis.advice import advice
from gdjax._core.state import Stop
from gdjax._host.conclude import conclude
from gdjax._host.driver import Pauses, solve
from gdjax._host.job import Job
from gdjax._problem import iterables
from gdjax._problem.arguments import Arguments, check_arguments, flag, function, scalar
from gdjax._problem.grid import single_run
from gdjax._problem.problem import build_problems
from gdjax._result.errors import DivergedError, with_result
from gdjax._result.result import Result
from gdjax._result.status import Status
from gdjax._tracing import jax_settings
from gdjax._transform.call import minimize_traced
from gdjax._tuning.search import with_chosen_rates
from gdjax._types import Function, LearningRate, OptimizerLike, PyTree


@jax_settings.for_call("minimize", transformable=True)
def minimize(
    loss: Function,
    params: PyTree,
    data: PyTree = None,
    *,
    state: PyTree = None,
    optimizer: OptimizerLike = optax.sgd,
    optimizer_state: PyTree = None,
    learning_rate: LearningRate | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    gtol: float | None = None,
    validation_data: PyTree = None,
    validation_loss: Function | None = None,
    metrics: Mapping[str, Function] | None = None,
    record_every: int | None = None,
    patience: int | None = None,
    min_delta: float = 0,
    trajectory: bool = False,
    project: Function | None = None,
    throw: bool = True,
    implicit: bool = False,
    callback: Callable[[Result], bool | None] | None = None,
    progress: bool | None = None,
    resume: Result | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
) -> Result:
    """Minimise `loss` by gradient descent, as compiled code.

    >>> import gdjax as gd
    >>> run = gd.minimize(lambda x: (x - 1) ** 2 + 1, 3, learning_rate=0.2, steps=10)
    >>> print(f"{run.params:.3f}")
    1.012

    It also works inside `jax.jit`, `vmap`, `grad`, `jvp` and `scan`, without the arguments that
    need the host: `callback`, `progress`, `resume`, `checkpoint`, `devices` and a rate of "auto".

    Args:
        loss: A JAX function that returns one number, or `(value, logs)` with a dict of scalars for
            the history. It is called as `loss(params)` without data, `loss(params, *batch)` when
            `data` is a tuple, and `loss(params, batch)` otherwise. These are filled by name: `key`
            (fresh at each step), `training` (False in scores) and `state`; and, if they have no
            default, `step` (the updates done) and `mask` (False for rows of padding).
        params: The start: a number, an array or any pytree, such as a module.
        data: Arrays, DataFrames, sparse matrices or a pytree of them, with rows along the first
            axis. Or an iterable of such batches, of which one pass is an epoch.
        state: What the model changes but descent does not train, such as BatchNorm's statistics.
            The loss then returns `(value, state)` or `(value, state, logs)`.
        optimizer: A function of the learning rate that returns an optax optimizer, such as
            `optax.adam`, or a ready optimizer, such as `optax.lbfgs()`.
        optimizer_state: That of an earlier `Result`, to go on with other data or another loss.
        learning_rate: A number, an optax schedule, or "auto". A ready optimizer takes none.
        steps: How many updates to make. Give this or `epochs`.
        epochs: How many passes to make over the data. Without mini-batches, one step each.
        batch_size: Rows in a step: None for batch descent, 1 for SGD.
        shuffle: Whether each epoch takes the rows in a new order.
        seed: Decides the row orders and the keys.
        gtol: Stop at the first point whose gradient has a 2-norm below this. With mini-batches,
            the gradient on all the data is checked at the end of each epoch.
        validation_data: Shaped like `data`; scored for each entry of the history.
        validation_loss: `f(params, *validation_data)`, lower is better. The default is the loss.
        metrics: More scores for the history, by name, on the validation data or else the data.
        record_every: Steps between entries of the history. None is an epoch.
        patience: Stop after this many entries without a better validation loss, and return the
            best parameters.
        min_delta: The gain in validation loss that resets `patience`.
        trajectory: Whether to keep the parameters at the start and after every step.
        project: `params -> params`, applied to the start and after each update.
        throw: Whether divergence raises. If False, the result is returned. Inside a JAX
            transformation nothing can raise, and `params` and `loss` are NaN instead.
        implicit: Whether derivatives are those of the minimum, rather than of the steps taken. They
            are NaN unless the run meets `gtol`.
        callback: Called with the result so far at each entry. Returning True stops the run.
        progress: Whether to show a bar. None shows one in a terminal or notebook after a second.
        resume: An earlier result of the same problem. `steps` or `epochs` is the new total.
        checkpoint: A folder to save to every few seconds. The same call again carries on from it.
        devices: JAX devices that share each batch. None is JAX's default device.

    Raises:
        DivergedError: The run diverged.
        Interrupted: Ctrl-C was pressed. Like `DivergedError`, it has the work so far as `.result`.
    """
    arguments = check_arguments(locals())
    throw, implicit = flag("throw", throw), flag("implicit", implicit)
    if jax_settings.is_transformed():
        for_the_host = {
            "callback": callback,
            "resume": resume,
            "checkpoint": checkpoint,
            "devices": devices,
        }
        return minimize_traced(arguments, for_the_host, throw=throw, implicit=implicit)
    return _minimize_on_the_host(arguments, throw, callback, resume)


def _minimize_on_the_host(
    arguments: Arguments, throw: bool, callback: Function | None, resume: Result | None
) -> Result:
    if callback is not None:
        function("callback", callback)
    if not isinstance(resume, Result | None):
        raise TypeError(f"resume must be a Result, but got {resume!r:.60}.")
    if resume and not resume._saved:
        raise ValueError(
            "resume needs the Result of a call outside any JAX transformation, as it was returned: "
            "one from gd.load, or one that has passed through JAX as a pytree, lacks what a run "
            "goes on from. To go on from a checkpoint, repeat its call."
        )
    earlier = resume._saved if resume else None
    with iterables.opened(arguments, earlier and earlier.bookmark) as arguments:
        grid = single_run(arguments)
        settings = {"learning_rate": grid["learning_rate"][0]}
        (problem,) = build_problems(arguments, grid)
        on_entry = callback and _calling(callback, settings, resume.steps if resume else 0)
        pauses = Pauses((), on_entry=on_entry)
        (outcome,), error = solve([problem], grid, pauses, with_chosen_rates, earlier)
    result = outcome.result(0, settings)
    if error:
        raise with_result(error, result)
    if throw and result.status == Status.diverged:
        raise DivergedError(" ".join([result.message, *advice(problem, result)]), result)
    return result


def _calling(callback: Function, settings: dict[str, Any], shown: int) -> Callable[[Job], None]:
    """Shows `callback` the result so far, if it has come past step `shown`."""

    def call_back(job: Job) -> None:
        nonlocal shown
        if job.steps_done[0] == job.step > shown:
            shown = job.step
            # Only True stops it: a callback that logs may return a count of characters.
            if scalar(callback(conclude(job).result(0, settings))) is True:
                job.retire(job.alive, Stop.CALLBACK)

    return call_back
