"""Sorts the runs of a grid into problems: groups of runs that share one compiled program."""

import copy
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gdjax._core.task import Settings, Task
from gdjax._data.data import Data, place
from gdjax._data.source import Source, conform, read
from gdjax._data.stream import Reader
from gdjax._problem import params
from gdjax._problem.arguments import Arguments, is_real
from gdjax._problem.grid import Axis, Grid, Unset, group_numbers
from gdjax._problem.guards.integers import IntegerCheck, Start, readings
from gdjax._problem.objective import Objective, parameters_of
from gdjax._problem.optax_calls import is_ready
from gdjax._problem.optimizer import Choice
from gdjax._problem.params import Layout, identity
from gdjax._problem.task import build_task
from gdjax._tracing.traced import bytes_of, has_tracer, shape_of
from gdjax._types import Leaves

MAX_STEPS = 2**31 - 2
MAX_BYTES = 8 * 2**30

# The grid names that change the loss at the start.
_START_NAMES = ("params", "data", "loss.")


@dataclasses.dataclass(frozen=True)
class Problem:
    members: np.ndarray  # its runs' places in the grid
    task: Task
    settings: Settings  # one entry a run
    layout: Layout
    starts: Leaves  # one entry a run
    steps: int
    arguments: Arguments
    auto: bool  # whether a search sets the learning rates
    # For messages about bad values.
    sources: Sequence[Source]
    validation_sources: Sequence[Source]
    starts_alike: bool  # whether every run of the call has the same loss at its start
    # With a sweep's largest batch size, if this one's is less. A sum depends on the batch size.
    common_task: Task | None = None

    @property
    def epochs(self) -> int:
        return self.task.batching.epochs_in(self.steps)

    @property
    def readers(self) -> list[Reader]:
        sets = self.task.data, self.task.validation
        return [data.reader for data in sets if isinstance(data, Data) and data.reader]

    @property
    def history_names(self) -> tuple[str, ...]:
        """In the order of the leaves of `Scores`."""
        validation = ["validation_loss"] if self.task.validation else []
        return "loss", *validation, *self.arguments.metrics

    def at_rates(self, runs: np.ndarray, rates: np.ndarray) -> Problem:
        """A problem of these runs, which may repeat, each with a new learning rate."""
        settings, starts = jax.tree.map(lambda x: x[runs], (self.settings, self.starts))
        settings.optimizer["learning_rate"] = params.as_floats(rates)
        settings = settings._replace(number=np.arange(len(runs), dtype=np.int32))
        return dataclasses.replace(
            self, members=self.members[runs], settings=settings, starts=starts
        )

    def integer_checks(self) -> Iterator[IntegerCheck]:
        """One for each function that may misread an integer."""
        first, keywords = jax.tree.map(lambda x: x[0], (self.starts, self.settings.loss))
        start = Start(first, keywords, list(self.task.optimizer.traits.has_gradient))
        sources = self.sources, self.validation_sources
        for reading in readings(self.task, self.arguments.metrics, *sources):
            if check := IntegerCheck.if_needed(reading, start):
                yield check


def build_problems(arguments: Arguments, grid: Grid) -> list[Problem]:
    builder = _Builder(arguments, grid)
    everyone = np.arange(len(grid["seed"].index))
    with arguments.devices.precision():
        problems = list(builder.problems(everyone, builder.float_names))
    _refuse_too_large(problems)
    return problems


class _Builder:
    def __init__(self, arguments: Arguments, grid: Grid) -> None:
        self.arguments, self.grid = arguments, grid
        self.starts = params.Starts(grid["params"].values)
        self.sources = {name: _read_data(name, grid[name]) for name in ("data", "validation_data")}
        self.placed: dict[Hashable, tuple[Data, list[Source]]] = {}
        # Integers stay concrete: they may be sizes. One among floats, as in [0, 0.1], is a float.
        self.float_names = frozenset(
            name
            for name, axis in grid.items()
            if (name == "learning_rate" or "." in name)
            and any(_is_float(value) or _is_auto(name, value) for value in axis.values)
        )

    def problems(self, runs: np.ndarray, traced_names: frozenset[str]) -> Iterator[Problem]:
        """Try with these floats traced. If that fails, compile in those that must be concrete."""
        for members in self._groups(runs, traced_names):
            try:
                yield self._problem_with_common_task(members, traced_names)
            except TypeError, ValueError:
                if _is_auto("learning_rate", self.grid["learning_rate"][members[0]]):
                    self._refuse_auto(members[:1])
                # The function may need a value concrete, as `if l2 > 0` does.
                if not traced_names or not self._builds(members[:1], frozenset()):
                    raise
                usable = {
                    name for name in traced_names if self._builds(members[:1], frozenset({name}))
                }
                yield from self.problems(
                    members, frozenset(usable if usable < traced_names else ())
                )

    def _refuse_auto(self, run: np.ndarray) -> None:
        """Raise if "auto" alone is why this run cannot be built."""
        rates = Axis(None, [0.01], np.zeros_like(self.grid["seed"].index))
        with_number = copy.copy(self)
        with_number.grid = self.grid | {"learning_rate": rates}
        if with_number._builds(run, frozenset()) and not self._builds(run, frozenset()):
            raise TypeError(
                "learning_rate='auto' needs an optimizer function that can take its rate as a "
                "traced JAX value, and this one cannot. Sweep over a grid of rates instead."
            )

    def _builds(self, members: np.ndarray, traced_names: frozenset[str]) -> bool:
        try:
            self._problem(members, traced_names, self.grid["batch_size"][members[0]])
        except TypeError, ValueError:
            return False
        return True

    def _groups(self, runs: np.ndarray, traced_names: frozenset[str]) -> list[np.ndarray]:
        if len(runs) == 1:
            return [runs]
        kinds = {name: self._kinds(name, traced_names) for name in self.grid if name != "seed"}
        group = np.unique(group_numbers(self.grid, kinds)[runs], return_inverse=True)[1]
        return np.split(runs[np.argsort(group, kind="stable")], np.bincount(group).cumsum()[:-1])

    def _kinds(self, name: str, traced_names: frozenset[str]) -> Iterable[Hashable]:
        """For each value of an axis, a key that is equal where the values can share a program."""
        if name == "params":
            return self.starts.kinds
        if name in self.sources:
            return (source and source.key for source in self.sources[name])
        values = self.grid[name].values
        return (
            float if name in traced_names and is_real(value) else identity(value)
            for value in values
        )

    def _problem_with_common_task(
        self, members: np.ndarray, traced_names: frozenset[str]
    ) -> Problem:
        sizes = self.grid["batch_size"]
        problem = self._problem(members, traced_names, sizes[members[0]])
        largest = None if None in sizes.values else max(sizes.values)
        if problem.task.batching.size in (0, largest):
            return problem
        common_task = self._problem(members, traced_names, largest).task
        return dataclasses.replace(problem, common_task=common_task)

    def _problem(
        self, members: np.ndarray, traced_names: frozenset[str], batch_size: int | None
    ) -> Problem:
        arguments, grid, first = self.arguments, self.grid, members[0]
        layout, starts = self.starts.stack(grid["params"].index[members])
        source, validation_source = (
            self.sources[name][grid[name].index[first]] for name in self.sources
        )
        _refuse_missing_data(arguments, batch_size, source, validation_source)
        in_batches = bool(source and batch_size and batch_size < source.rows)
        can_stream = in_batches and bool(validation_source or not arguments.metrics)
        training, sources, dataset = self._data("data", members, None, can_stream)
        scored_in_batches = in_batches and not (arguments.metrics or arguments.validation_loss)
        validation, held_out, validation_set = self._data(
            "validation_data", members, source, scored_in_batches
        )

        fixed, varying = self._keywords("optimizer", members, traced_names)
        _refuse_wrong_keywords(grid["optimizer"][first], {**fixed, **varying})
        shapes = [shape_of(leaf, leaf.shape[1:]) for leaf in starts]
        optimizer = Choice(grid["optimizer"][first], fixed, tuple(varying))
        loss_fixed, loss_varying = self._keywords("loss", members, traced_names)
        loss = Objective("loss", arguments.loss, layout, training, loss_fixed, tuple(loss_varying))
        swept = [name.removeprefix("loss.") for name in grid if name.startswith("loss.")]
        batch_size = batch_size if batch_size and in_batches else 0
        task = build_task(
            arguments, loss, swept, optimizer, shapes, validation, batch_size, len(members)
        )

        runs, patience = len(members), arguments.patience
        gtol = None if arguments.gtol is None else [arguments.gtol] * runs
        settings = Settings(
            number=np.arange(runs, dtype=np.int32),
            optimizer=varying,
            loss=loss_varying,
            seed=params.as_array(grid["seed"].values, np.uint32)[grid["seed"].index[members]],
            dataset=dataset,
            validation_set=validation_set,
            gtol=gtol and params.as_array(gtol, task.score_dtype),
            patience=np.full(runs, min(patience, MAX_STEPS), np.int32) if patience else None,
        )
        return Problem(
            members=members,
            task=task,
            settings=settings,
            layout=layout,
            starts=starts,
            steps=arguments.steps or (arguments.epochs or 0) * task.batching.steps_per_epoch,
            arguments=arguments,
            auto=_is_auto("learning_rate", grid["learning_rate"][first]),
            sources=sources,
            validation_sources=held_out,
            starts_alike=not any(x.title for k, x in grid.items() if k.startswith(_START_NAMES)),
        )

    def _keywords(
        self, owner: str, members: np.ndarray, traced_names: frozenset[str]
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The keywords for the optimizer or the loss: those compiled in, and each run's floats."""
        fixed, varying = {}, {}
        for name, axis in sorted(self.grid.items()):
            full_name = "optimizer.learning_rate" if name == "learning_rate" else name
            prefix, _, keyword = full_name.partition(".")
            if prefix != owner or not keyword or (value := axis[members[0]]) is Unset:
                continue
            if _is_auto(name, value):
                varying[keyword] = params.as_floats(np.zeros(len(members)))  # until the search
            elif name in traced_names and (is_real(value) or has_tracer(value)):
                values = [axis.values[position] for position in axis.index[members]]
                varying[keyword] = params.as_floats(params.as_array(values, float))
            elif value is not None or name != "learning_rate":
                fixed[keyword] = value
        return fixed, varying

    def _data(
        self, name: str, members: np.ndarray, like: Source | None, in_batches: bool
    ) -> tuple[Data | None, list[Source], np.ndarray]:
        """The data sets that these runs use, and which of them each run gets."""
        used, index = np.unique(self.grid[name].index[members], return_inverse=True)
        sources = [source for position in used if (source := self.sources[name][position])]
        if not sources:
            return None, [], index.astype(np.int32)
        key = name, used.tobytes(), like and like.key, in_batches
        if key not in self.placed:
            if like:
                sources = [conform(source, like) for source in sources]
            self.placed[key] = (
                place(sources, self.arguments.devices, in_batches=in_batches),
                sources,
            )
        return *self.placed[key], index.astype(np.int32)


def _is_float(value: Any) -> bool:
    return isinstance(value, float | jax.core.Tracer)


def _is_auto(name: str, value: Any) -> bool:
    return name == "learning_rate" and isinstance(value, str)


def _read_data(name: str, axis: Axis) -> list[Source | None]:
    sources: list[Source | None] = []
    for i, value in enumerate(axis.values):
        title = f"grid[{name!r}][{i}]" if axis.title else name
        sources.append(None if value is None else read(value, title, sources[0] if i else None))
    return sources


def _refuse_missing_data(
    arguments: Arguments, batch_size: int | None, training: Source | None, validation: Source | None
) -> None:
    for name in ("patience", "validation_loss"):
        if getattr(arguments, name) is not None and validation is None:
            raise ValueError(f"{name} needs validation_data, such as (X_val, y_val).")
    if training is None and batch_size is not None:
        raise ValueError(f"batch_size={batch_size} needs data to cut into batches, such as (X, y).")
    if training is None and validation is not None and arguments.validation_loss is None:
        raise ValueError("validation_data needs data too, or a validation_loss that takes it.")


def _refuse_wrong_keywords(optimizer: Any, keywords: Mapping[str, Any]) -> None:
    if is_ready(optimizer):
        if keywords:
            raise ValueError(
                f"A ready optimizer, such as optax.adam(0.01), takes no {' or '.join(keywords)}. "
                "Pass the function instead: optimizer=optax.adam, learning_rate=0.01."
            )
        return
    if "learning_rate" not in keywords:
        raise ValueError(
            "learning_rate is needed: give a number such as 0.01, an optax schedule or 'auto'. "
            "Only a ready optimizer, such as optax.lbfgs(), needs none."
        )
    if unknown := keywords.keys() - {"learning_rate", *parameters_of(optimizer)}:
        raise ValueError(
            f"The optimizer {getattr(optimizer, '__name__', optimizer)} takes no {min(unknown)}. "
            "Use a list of dicts as the grid to give each optimizer its own keywords."
        )


def _refuse_too_large(problems: Sequence[Problem]) -> None:
    needs = {"history": 0, "trajectory": 0, "parameters and optimizer state": 0}
    for problem in problems:
        task, runs = problem.task, len(problem.members)
        columns = 1 + (task.validation is not None) + len(task.metrics)
        weights = runs * bytes_of(task.optimizer.param_shapes)
        needs["history"] += runs * (problem.epochs + 1) * columns * task.score_dtype.itemsize
        needs["trajectory"] += weights * (problem.steps + 1) * problem.arguments.trajectory
        needs["parameters and optimizer state"] += runs * task.optimizer.bytes_per_run
    if (total := sum(needs.values())) > MAX_BYTES:
        largest = max(needs, key=lambda name: needs[name])
        advice = "drop trajectory=True" if largest == "trajectory" else "use fewer runs"
        raise ValueError(
            f"This call needs {total / 2**30:,.1f} GiB, mostly for its {largest}, and the limit is "
            f"{MAX_BYTES // 2**30} GiB. Use fewer steps or epochs, or {advice}."
        )
    # A chunk starts from one copy and makes another, and a third is kept for `rewind`.
    needed, placement = 3 * needs["parameters and optimizer state"], problems[0].task.placement
    if needed > placement.memory:
        raise ValueError(
            f"This call needs {needed / 2**30:,.1f} GiB for its parameters and optimizer state, "
            f"and a device has {placement.memory / 2**30:,.1f} GiB. Use fewer runs."
        )
    if (steps := max(problem.steps for problem in problems)) > MAX_STEPS:
        raise ValueError(f"A run would take {steps:,} steps, and the limit is {MAX_STEPS:,}.")
