"""Lays out the runs of a call: which value of each setting every run gets."""

import dataclasses
import difflib
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from gdjax._problem.arguments import Arguments, is_traced_scalar, non_negative, scalar, whole_number
from gdjax._problem.layout import identity
from gdjax._problem.optax_calls import is_ready
from gdjax._problem.params import in_native_order
from gdjax._problem.signature import parameters_of

MAX_RUNS = 1_000_000

# The arguments that a grid can vary, each with the value that counts as not given.
_ARGUMENTS = {
    "learning_rate": None,
    "seed": 0,
    "batch_size": None,
    "optimizer": optax.sgd,
    "params": None,
    "data": None,
    "validation_data": None,
}


class Unset:
    """The value of a keyword that one run of a list leaves to the function's default."""


@dataclasses.dataclass(frozen=True)
class Axis:
    """One setting: run `i` gets `values[index[i]]`."""

    title: str | None  # its name in the grid, or None for an argument
    values: Any
    index: np.ndarray

    def __getitem__(self, run: int) -> Any:
        return self.values[self.index[run]]

    @property
    def varies(self) -> bool:
        if isinstance(self.values, np.ndarray):
            return len(self.values) > 1
        kinds = (
            list(map(identity, jax.tree.leaves(value, lambda node: isinstance(node, Iterator))))
            for value in self.values
        )
        first = next(kinds)
        return any(kind != first for kind in kinds)


# By full name: an argument's, `optimizer.<keyword>` or `loss.<keyword>`.
Grid = dict[str, Axis]


def single_run(arguments: Arguments) -> Grid:
    return _with_arguments({}, arguments, runs=1)


def expand(grid: Any, arguments: Arguments) -> Grid:
    if isinstance(grid, Mapping):
        axes = _product(grid)
    elif isinstance(grid, Sequence) and all(isinstance(run, Mapping) for run in grid):
        axes = _listed(grid)
    else:
        raise TypeError(
            "grid must be a dict of sequences, such as {'learning_rate': [0.01, 0.1]}, or a list "
            f"of dicts, but got {grid!r:.60}."
        )
    if not axes:
        raise ValueError(
            f"grid is empty. Give values for one or more of: {', '.join(_ARGUMENTS)}, or a keyword "
            "of the optimizer or the loss."
        )
    spellings = _spellings(axes, arguments)
    named: Grid = {}
    for title, axis in axes.items():
        name = _full_name(title, spellings)
        if name in named:
            raise ValueError(f"grid gives {name} twice, as {named[name].title!r} and {title!r}.")
        named[name] = axis
    return _with_arguments(named, arguments, runs=len(axis.index))


def families(grid: Grid) -> np.ndarray:
    """A number for each run, equal for runs that differ only in a numeric learning rate."""
    rates = (isinstance(x, float) or identity(x) for x in grid["learning_rate"].values)
    return group_numbers(grid, _identities(grid) | {"learning_rate": rates})


def differ_only_in_seed(grid: Grid) -> bool:
    """Whether some two runs do."""
    if not grid["seed"].varies:
        return False
    others = {name: kinds for name, kinds in _identities(grid).items() if name != "seed"}
    return group_numbers(grid, others).max() < group_numbers(grid, _identities(grid)).max()


def _identities(grid: Grid) -> dict[str, Iterable[Hashable]]:
    return {
        name: range(len(x.values)) if isinstance(x.values, np.ndarray) else map(identity, x.values)
        for name, x in grid.items()
    }


def group_numbers(grid: Grid, kinds: Mapping[str, Iterable[Hashable]]) -> np.ndarray:
    """A number for each run, equal where the kinds of its values are, along every axis."""
    group = np.zeros(len(grid["seed"].index), int)
    for name, keys in kinds.items():
        if len(grid[name].values) > 1:
            numbers: dict[Hashable, int] = {}
            numbered = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
            group = np.unique(
                group * len(numbers) + numbered[grid[name].index], return_inverse=True
            )[1]
    return group


def _product(grid: Mapping[str, Any]) -> Grid:
    sequences = {title: _sequence(title, values) for title, values in grid.items()}
    shape = [len(values) for values in sequences.values()]
    _refuse_too_many(math.prod(shape))
    indices = np.indices(shape).reshape(len(shape), math.prod(shape))
    return {
        title: Axis(title, values, index)
        for (title, values), index in zip(sequences.items(), indices, strict=True)
    }


def _listed(runs: Sequence[Mapping[str, Any]]) -> Grid:
    _refuse_too_many(len(runs))
    axes = {}
    for title in dict.fromkeys(title for run in runs for title in run):
        # Runs that name the same object share it, so that a data set is copied once.
        values = [run.get(title, Unset) for run in runs]
        distinct = {id(value): value for value in values}
        position = {key: number for number, key in enumerate(distinct)}
        index = np.array([position[id(value)] for value in values])
        axes[title] = Axis(title, list(distinct.values()), index)
    return axes


def _sequence(title: str, values: Any) -> Any:
    if isinstance(values, jax.Array) or hasattr(values, "to_numpy"):
        values = np.asarray(values)
    is_array = isinstance(values, np.ndarray) and values.ndim > 0
    is_list = isinstance(values, Sequence) and not isinstance(values, str) and not is_ready(values)
    if not (is_array or is_list):
        raise TypeError(
            f"grid[{title!r}] must be a sequence of values, such as a list, but got "
            f"{values!r:.60}. Put a single value in a list."
        )
    if len(values) == 0:
        raise ValueError(f"grid[{title!r}] is empty. Give it at least one value.")
    return values


def _refuse_too_many(runs: int) -> None:
    if runs > MAX_RUNS:
        raise ValueError(
            f"grid has {runs:,} runs, and the limit is {MAX_RUNS:,}. Use fewer values, or a list "
            "of dicts that samples the combinations."
        )


def _spellings(axes: Grid, arguments: Arguments) -> dict[str, list[str]]:
    """Each name that this grid may use, with the full names it could mean."""
    optimizers = axes["optimizer"].values if "optimizer" in axes else [arguments.optimizer]
    makers = [arguments.optimizer if o is Unset else o for o in optimizers]
    data = axes["data"].values[0] if "data" in axes else arguments.data
    data_arguments = 0 if data is None else len(data) if isinstance(data, tuple) else 1
    functions = [("optimizer", maker, 1) for maker in makers if callable(maker)]
    spellings = {name: [name] for name in _ARGUMENTS}
    for owner, function, taken in [*functions, ("loss", arguments.loss, 1 + data_arguments)]:
        for position, parameter in enumerate(parameters_of(function).values()):
            by_name = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and position >= taken
            if (by_name or parameter.kind is parameter.KEYWORD_ONLY) and (
                name := f"{owner}.{parameter.name}"
            ) not in (*spellings, "loss.key", "optimizer.learning_rate"):
                spellings[name] = [name]
                if parameter.name not in _ARGUMENTS:
                    spellings.setdefault(parameter.name, []).append(name)
    return spellings | {"optimizer.learning_rate": ["learning_rate"]}


def _full_name(title: str, spellings: Mapping[str, list[str]]) -> str:
    if title not in spellings:
        names = [name for name in spellings if "." not in name]
        guesses = difflib.get_close_matches(str(title), spellings, n=1)
        guess = f" Did you mean {guesses[0]!r}?" if guesses else ""
        raise ValueError(f"grid cannot vary {title!r}.{guess} It can vary: {', '.join(names)}.")
    if len(spellings[title]) > 1:
        raise ValueError(
            f"grid name {title!r} is ambiguous: write {' or '.join(spellings[title])}."
        )
    return spellings[title][0]


def _with_arguments(axes: Grid, arguments: Arguments, runs: int) -> Grid:
    grid = dict(axes)
    for name, default in _ARGUMENTS.items():
        argument = getattr(arguments, name)
        if name not in axes:
            grid[name] = Axis(None, [argument], np.zeros(runs, int))
            continue
        values = axes[name].values
        if not isinstance(values, np.ndarray) and any(value is Unset for value in values):
            values = [argument if value is Unset else value for value in values]
            grid[name] = dataclasses.replace(axes[name], values=values)
        # A start must be passed by position, so a grid may replace it.
        elif name != "params" and identity(argument) != identity(default):
            raise ValueError(f"{name} is given twice, as an argument and in grid. Keep one.")
    return {name: _checked(name, axis) for name, axis in grid.items()}


def _checked(name: str, axis: Axis) -> Axis:
    if name in ("params", "data", "validation_data"):  # They are checked as they are read.
        return axis
    is_vector = isinstance(axis.values, np.ndarray) and axis.values.ndim == 1
    values = axis.values.tolist() if is_vector else axis.values
    return dataclasses.replace(axis, values=[_checked_value(name, value) for value in values])


def _checked_value(name: str, value: Any) -> Any:
    if name == "learning_rate":
        if value is None or callable(value) or (isinstance(value, str) and value == "auto"):
            return value
        return non_negative(name, value, ", an optax schedule or 'auto' (gd.sweep takes several)")
    if name == "seed" and not is_traced_scalar(value, np.integer):
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"seed must be one integer, but got a traced {jax.typeof(value)}. Map over "
                "jnp.arange(runs), or make one from a PRNG key with jax.random.bits(key)."
            )
        return whole_number(name, value, 0, 2**32 - 1)
    if name == "batch_size" and value is not None:
        return whole_number(name, value, 1)
    if name == "optimizer" and not (callable(value) or is_ready(value)):
        raise TypeError(
            "optimizer must be a function such as optax.adam, or a ready optimizer such as "
            f"optax.lbfgs(), but got {value!r:.60}."
        )
    return scalar(in_native_order(value))
