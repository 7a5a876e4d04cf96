"""`sweep`: many runs at once."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import optax

from gdjax._host.driver import Pauses, solve
from gdjax._problem import iterables
from gdjax._problem.arguments import Arguments, check_arguments, flag
from gdjax._problem.grid import Grid, differ_only_in_seed, expand, families
from gdjax._problem.problem import build_problems
from gdjax._result.errors import with_result
from gdjax._result.sweep import Sweep
from gdjax._tracing import jax_settings
from gdjax._tuning import prune as pruning
from gdjax._tuning.search import with_chosen_rates
from gdjax._types import Function, LearningRate, OptimizerLike, PyTree

# The shares of the budget at which the runs alive are repacked. Fixed, so that results repeat.
_REPACKS = (1 / 64, 1 / 16, 1 / 4, 1 / 2)


@jax_settings.for_call("sweep")
def sweep(
    loss: Function,
    params: PyTree,
    data: PyTree = None,
    *,
    grid: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    prune: bool = False,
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
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
) -> Sweep:
    """Run `minimize` for every setting in `grid`, side by side and on all cores.

    A run that diverges raises nothing and disturbs no other.

    >>> import gdjax as gd
    >>> rates = {"learning_rate": [0.2, 0.5, 1.05]}
    >>> runs = gd.sweep(lambda x: (x - 1) ** 2 + 1, 3, grid=rates, steps=10)
    >>> runs.best.settings
    {'learning_rate': 0.5}
    >>> print(runs[2].status)
    diverged

    Args:
        loss: A JAX function of the parameters and a batch, as for `minimize`.
        params: The start: a number, an array or any pytree. None if the grid gives it.
        data: Arrays, DataFrames, sparse matrices or a pytree of them, with rows along the first
            axis. Or an iterable of such batches, which all runs share.
        grid: A dict of sequences (all combinations, the last name fastest) or a list of dicts (one
            run each). It can name `learning_rate`, `seed`, `batch_size`, `optimizer`, `params`,
            `data`, `validation_data`, and any keyword of the optimizer function or of the loss.
            Write `optimizer.eps` or `loss.eps` where a bare name could mean either.
        prune: Whether to drop runs that fall behind, though a slow starter might have won.
        state: What the model changes but descent does not train. Each run has its own copy.
        optimizer: A function such as `optax.adam`, or a ready optimizer such as `optax.lbfgs()`.
        optimizer_state: That of an earlier `Result`, which every run starts with.
        learning_rate: A number, an optax schedule or "auto", if the grid does not vary it.
        steps: How many updates each run makes. Give this or `epochs`.
        epochs: How many passes each run makes over the data.
        batch_size: Rows in a step: None for batch descent, 1 for SGD.
        shuffle: Whether each epoch takes the rows in a new order.
        seed: Decides the row orders and the keys.
        gtol: A run stops once its gradient's 2-norm is below this.
        validation_data: Shaped like `data`. Its score decides which run is best.
        validation_loss: `f(params, *validation_data)`, lower is better. The default is the loss.
        metrics: More scores for each run's history, by name.
        record_every: Steps between entries of each history. None is an epoch.
        patience: A run stops after this many entries without a better validation loss.
        min_delta: The gain in validation loss that resets `patience`.
        trajectory: Whether to keep each run's parameters after every step.
        project: `params -> params`, applied to the start and after each update.
        progress: Whether to show a bar. None shows one in a terminal or notebook after a second.
        checkpoint: A folder to save to every few seconds. The same call again carries on from it.
        devices: JAX devices, on one host or several, that share the runs. None is JAX's default.

    Raises:
        Interrupted: Ctrl-C was pressed. Its `.result` is the sweep so far.
    """
    arguments = check_arguments(locals())
    with iterables.opened(arguments) as arguments:
        return _sweep(arguments, grid, flag("prune", prune))


def _sweep(arguments: Arguments, grid: Any, prune: bool) -> Sweep:
    if prune and arguments.feed and arguments.steps is None:
        iterables.refuse_without_steps("prune=True")
    runs = expand(grid, arguments)
    incomparable = _why_incomparable(runs, arguments)
    if prune and incomparable:
        raise ValueError(f"prune=True needs runs that can be compared, but {incomparable}")
    problems = build_problems(arguments, runs)
    if not any(problem.task.draws_from_seed for problem in problems):
        _refuse_idle_seeds(runs)
    pauses = Pauses(_REPACKS)
    if prune:
        action = functools.partial(pruning.prune, families=families(runs))
        pauses = Pauses(pruning.SCHEDULE, action, prunes=True)
    outcomes, error = solve(problems, runs, pauses, with_chosen_rates)
    result = Sweep(outcomes, [problem.members for problem in problems], runs, incomparable)
    if error:
        raise with_result(error, result)
    return result


def _refuse_idle_seeds(grid: Grid) -> None:
    if differ_only_in_seed(grid):
        raise ValueError(
            f"The grid varies seed ({grid['seed'].values!r:.40}), but these runs would be "
            "identical: a seed decides only the order of shuffled mini-batches and the key of a "
            "loss that draws from one. To vary the start, give a grid of starts: "
            "grid={'params': [init(jax.random.key(seed)) for seed in range(5)]}."
        )


def _why_incomparable(grid: Grid, arguments: Arguments) -> str | None:
    varying = [name for name, axis in grid.items() if axis.varies]
    if "data" in varying or "validation_data" in varying:
        return "the runs use different data. Compare them yourself, from .table()."
    keywords = [grid[name].title for name in varying if name.startswith("loss.")]
    if keywords and arguments.validation_loss is None:
        return (
            f"{keywords[0]} changes the loss itself, so the lowest value need not be the best fit. "
            "Give validation_data and a validation_loss function, which all runs share."
        )
    return None
