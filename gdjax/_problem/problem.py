"""Sorts the runs of a grid into problems: groups of runs that share one compiled program."""

import copy
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gdjax._core.state import Start
from gdjax._core.task import Batching, Calendar, Settings, Task, entries_in
from gdjax._data.data import Data, place
from gdjax._data.source import Source, conform
from gdjax._data.stream import Reader
from gdjax._problem import params
from gdjax._problem.arguments import MAX_STEPS, Arguments, is_real
from gdjax._problem.grid import Axis, Grid, Unset, group_numbers
from gdjax._problem.layout import Layout, identity
from gdjax._problem.model_state import settled
from gdjax._problem.objective import Objective
from gdjax._problem.optax_calls import is_ready
from gdjax._problem.optimizer import Choice, given_state
from gdjax._problem.signature import parameters_of
from gdjax._problem.sources import read_sources
from gdjax._problem.task import Functions, build_task
from gdjax._tracing.traced import bytes_of, has_tracer

MAX_BYTES = 8 * 2**30

# The grid names that change the loss at the start.
_START_NAMES = ("params", "data", "loss.")


@dataclasses.dataclass(frozen=True)
class Problem:
    members: np.ndarray  # its runs' places in the grid
    task: Task
    settings: Settings  # one entry a run
    functions: Functions
    starts: Start  # one entry a run
    steps: int  # with an iterable and `epochs`, only an upper bound
    history_names: tuple[str, ...]  # in the order of the leaves of `Scores`
    arguments: Arguments
    auto: bool  # whether a search sets the learning rates
    # For messages about bad values.
    sources: Sequence[Source]
    validation_sources: Sequence[Source]
    starts_alike: bool  # whether every run of the call has the same loss at its start
    # With a sweep's largest batch size, if this one's is less. A sum depends on the batch size.
    common_task: Task | None = None

    @property
    def layout(self) -> Layout:
        return self.functions.loss.layout

    @property
    def calendar(self) -> Calendar:
        return self.arguments.feed or self.task.batching

    @property
    def is_open_ended(self) -> bool:
        return self.arguments.feed is not None and self.arguments.steps is None

    @property
    def entries(self) -> int:
        """Of the history, as far as they are known ahead."""
        return 0 if self.is_open_ended else entries_in(self.calendar, self.steps)

    @property
    def scheduled_steps(self) -> int:
        """Those that a schedule has counted before the start."""
        state, counters = self.starts.optimizer_state, self.task.optimizer.traits.counters
        if state is None or has_tracer(state):
            return 0
        return max((int(state[counter][0].max(initial=0)) for counter in counters), default=0)

    @property
    def readers(self) -> list[Reader]:
        sets = self.task.data, self.task.validation
        return [data.reader for data in sets if isinstance(data, Data) and data.reader]

    def at_rates(self, runs: np.ndarray, rates: np.ndarray) -> Problem:
        """A problem of these runs, which may repeat, each with a new learning rate."""
        settings, starts = jax.tree.map(lambda x: x[runs], (self.settings, self.starts))
        settings.optimizer["learning_rate"] = params.as_floats(rates)
        settings = settings._replace(number=np.arange(len(runs), dtype=np.int32))
        return dataclasses.replace(
            self, members=self.members[runs], settings=settings, starts=starts
        )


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
        self.starts = params.Starts(grid["params"].values, arguments.state)
        self.sources = read_sources(arguments, grid)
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
        if problem.task.batching.size in (0, largest) or self.arguments.feed:
            return problem
        common_task = self._problem(members, traced_names, largest).task
        return dataclasses.replace(problem, common_task=common_task)

    def _problem(
        self, members: np.ndarray, traced_names: frozenset[str], batch_size: int | None
    ) -> Problem:
        arguments, grid, first = self.arguments, self.grid, members[0]
        source, validation_source = (
            self.sources[name][grid[name].index[first]] for name in self.sources
        )
        _refuse_missing_data(arguments, batch_size, source, validation_source)
        in_batches = bool(source and batch_size and batch_size < source.rows)
        batching = _batching(arguments, source, batch_size if batch_size and in_batches else 0)
        can_stream = in_batches and bool(validation_source or not arguments.metrics)
        training, sources, dataset = self._data("data", members, None, batching, can_stream)
        scored_in_batches = in_batches and not (arguments.metrics or arguments.validation_loss)
        validation, held_out, validation_set = self._data(
            "validation_data", members, source, batching, scored_in_batches
        )

        fixed, varying = self._keywords("optimizer", members, traced_names)
        _refuse_wrong_keywords(grid["optimizer"][first], {**fixed, **varying})
        optimizer = Choice(grid["optimizer"][first], fixed, tuple(varying))
        loss_fixed, loss_varying = self._keywords("loss", members, traced_names)

        def objective(layout: Layout, shapes: Start) -> Objective:
            keywords = loss_fixed, tuple(loss_varying)
            return Objective(
                "loss", arguments.loss, layout, shapes, training, *keywords, is_trained_on=True
            )

        loss, starts = settled(objective, self.starts, grid["params"].index[members], batching)
        swept = [name.removeprefix("loss.") for name in grid if name.startswith("loss.")]
        functions, runs = Functions(loss, swept, optimizer), len(members)
        task, history_names = build_task(arguments, functions, batching, validation, runs)
        if arguments.optimizer_state is not None:
            state = given_state(task.optimizer, arguments.optimizer_state)
            starts = starts._replace(optimizer_state=[params.for_each(runs, x) for x in state])

        patience, min_delta = arguments.patience, [arguments.min_delta] * runs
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
            min_delta=params.as_array(min_delta, task.score_dtype) if patience else None,
            least_step=np.zeros(runs, np.int32) if task.takes_step else None,
        )
        steps = arguments.steps or (arguments.epochs or 0) * batching.steps_per_epoch
        return Problem(
            members=members,
            task=task,
            settings=settings,
            functions=functions,
            starts=starts,
            steps=arguments.feed.budget if arguments.feed else steps,
            history_names=history_names,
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
        self,
        name: str,
        members: np.ndarray,
        like: Source | None,
        batching: Batching,
        in_batches: bool,
    ) -> tuple[Data | None, list[Source], np.ndarray]:
        """The data sets that these runs use, and which of them each run gets."""
        used, index = np.unique(self.grid[name].index[members], return_inverse=True)
        sources = [source for position in used if (source := self.sources[name][position])]
        if not sources:
            return None, [], index.astype(np.int32)
        sizes = batching.sizes_in(sources[0].rows)
        # Only sparse rows are laid out for a batch size.
        cut = tuple(sizes) if sources[0].matrices else ()
        key = name, used.tobytes(), like and like.key, in_batches, cut
        if key not in self.placed:
            if like:
                sources = [conform(x, like, row_shapes=not batching.is_fed) for x in sources]
            self.placed[key] = (
                place(sources, self.arguments.devices, sizes, in_batches=in_batches),
                sources,
            )
        return *self.placed[key], index.astype(np.int32)


def _is_float(value: Any) -> bool:
    return isinstance(value, float | jax.core.Tracer)


def _is_auto(name: str, value: Any) -> bool:
    return name == "learning_rate" and isinstance(value, str)


def _batching(arguments: Arguments, source: Source | None, size: int) -> Batching:
    rows = source.rows if source else 0
    if arguments.feed:  # Its first batch sets the size in which validation data are scored.
        return Batching(rows, rows, shuffle=False, is_fed=True)
    return Batching(rows, size, arguments.shuffle and size > 0, arguments.record_every or 0)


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
        columns, optimizer = len(problem.history_names), task.optimizer
        weights = runs * bytes_of(optimizer.param_shapes)
        needs["history"] += runs * (problem.entries + 1) * columns * task.score_dtype.itemsize
        needs["trajectory"] += weights * (problem.steps + 1) * problem.arguments.trajectory
        needs["parameters and optimizer state"] += runs * task.bytes_per_run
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
