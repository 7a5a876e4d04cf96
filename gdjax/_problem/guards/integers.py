"""Refuses data that a function would silently misread: bad indices, and integers that wrap."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._cache import Cache
from gdjax._core.task import Context
from gdjax._data import columns, sparse
from gdjax._data.data import Data
from gdjax._data.source import Source, stacked
from gdjax._problem.guards.ranges import SUMS, Hazard, Hazards, Origin
from gdjax._problem.guards.rehearsal import HARMLESS, MATTERS, Incident, rehearse
from gdjax._tracing import jax_settings
from gdjax._tracing.raised import RunError, catching_run_errors
from gdjax._tracing.traced import Traced
from gdjax._types import Function, Leaves

_GROUP_ELEMENTS = 2**20
_OPERATIONS = {
    "add": "addition",
    "sub": "subtraction",
    "mul": "product",
    "convert_element_type": "conversion",
    "dot_general": "matrix product",
    "reduce_sum": "sum",
    "shift_left": "shift",
}

_rehearsals: Cache[Function] = Cache(64)


class Reading(NamedTuple):
    """One of the user's functions, and what it reads."""

    name: str
    function: Traced
    data: Any  # a `Data`, or None
    sources: Sequence[Source]


class Probe(NamedTuple):
    """The start of any one run, near which a function is rehearsed."""

    params: Leaves
    state: Leaves
    keywords: dict[str, Any]
    jitters: Sequence[bool]  # for each array, whether training moves it


@dataclasses.dataclass(frozen=True)
class IntegerCheck:
    reading: Reading
    hazards: list[Hazard]
    origins: list[Origin]
    start: Probe

    @classmethod
    def if_needed(cls, reading: Reading, start: Probe) -> IntegerCheck | None:
        """None if the limits of the integers show that nothing can go wrong."""
        sources = reading.sources
        arrays = list(sources[0].arrays) if sources else []
        if len(sources) > 1:
            arrays = [np.concatenate([x.arrays[i][:] for x in sources]) for i in range(len(arrays))]
        search = Hazards(reading.function, arrays)
        for leaf, array in (search.origins[origin] for origin in search.as_floats):
            # Timestamps fit in int32, but not in the float32 that a loss may turn them into.
            is_wide = array.dtype.kind in "iu" and array.dtype.itemsize > 2
            if leaf is not None and is_wide and isinstance(array, np.ndarray):
                columns.refuse_too_fine(*stacked(sources, leaf))
        hazards = list(search.found.values())
        return cls(reading, hazards, search.origins, start) if hazards else None

    @property
    def inputs(self) -> tuple[Leaves, Any, Probe]:
        data = self.reading.data
        return self.reading.function.captured, data and (data.arrays, data.matrices), self.start

    def refuse(self) -> None:
        """Raises if an integer is misread."""
        # The jitter may take the function outside its domain. Then the start itself has to do.
        if not self._passes():
            still = self.start._replace(jitters=[False] * len(self.start.params))
            dataclasses.replace(self, start=still)._passes()

    def fails(self) -> jax.Array:
        """Whether an integer is misread, for inputs that are traced."""
        batches, everything = np.concatenate(list(self._groups())), np.ones(len(self.hazards), bool)
        key = "traced", self._key(batches)
        program = _rehearsals.get(key, lambda: jax.jit(self._program()))
        _, verdicts = program(*jax.lax.stop_gradient(self.inputs), 0, batches, everything)
        return verdicts.max() == MATTERS

    def _passes(self) -> bool:
        """Raises if a hazard matters. False if the function cannot be judged at this point."""
        everything, is_sure = np.ones(len(self.hazards), bool), True
        for dataset in range(max(1, len(self.reading.sources))):
            for batches in self._groups():
                try:
                    _, verdicts = self._rehearse(dataset, batches, everything)
                except RunError:
                    return False
                if verdicts.max() == MATTERS:
                    rows = batches[verdicts.argmax()]
                    raise ValueError(self._explain(dataset, rows, batches.shape))
                is_sure &= verdicts.max() == HARMLESS
        return is_sure

    def _groups(self) -> Iterator[np.ndarray]:
        """Row numbers, as (batches, rows). Batches and groups overlap to keep one shape."""
        function, data = self.reading.function, self.reading.data
        if data is None:
            yield np.zeros((1, 0), np.int32)
            return
        size = function.arguments[1][0].shape[0]
        batches = math.ceil(data.rows / size)
        group = max(1, min(batches, _GROUP_ELEMENTS // (size * data.row_elements)))
        for first in range(0, batches, group):
            starts = np.minimum((first + np.arange(group)) * size, data.rows - size)
            yield (starts[:, None] + np.arange(size)).astype(np.int32)

    def _rehearse(self, dataset: int, batches: np.ndarray, chosen: np.ndarray) -> Any:
        arguments = *self.inputs, np.int32(dataset), batches, chosen
        program = _rehearsals.get(
            self._key(batches), lambda: jax.jit(self._program()).lower(*arguments).compile()
        )
        with catching_run_errors():
            results = jax.device_get(program(*arguments))
        if (data := self.reading.data) and data.reader:
            data.reader.rest()
            data.reader.raise_error()
        return results

    def _key(self, batches: np.ndarray) -> Hashable:
        function, data = self.reading.function, self.reading.data
        hazards = tuple(hazard[:4] for hazard in self.hazards)
        shapes = data and data.key, tuple(self.start.keywords), batches.shape
        return function.key, hazards, shapes, jax_settings.present()

    def _program(self) -> Function:
        """It may be kept, so it holds none of the arrays."""
        function, data = self.reading.function, self.reading.data
        bare = dataclasses.replace(function, captured=[])
        bare_data = data and dataclasses.replace(data, arrays=[], matrices={})
        return functools.partial(_rehearse_batches, bare, bare_data, self.hazards)

    def _explain(self, dataset: int, rows: np.ndarray, shape: tuple[int, ...]) -> str:
        """`rows` are a batch in which some hazard matters."""

        def rehearse_alone(number: int, part: np.ndarray) -> tuple[Incident, bool]:
            batches = np.broadcast_to(np.resize(part, shape[1]), shape)
            chosen = np.arange(len(self.hazards)) == number
            incidents, verdicts = self._rehearse(dataset, batches, chosen)
            return Incident(*(field[0] for field in incidents[number])), verdicts[0] == MATTERS

        alone = [rehearse_alone(number, rows) for number in range(len(self.hazards))]
        number = max(range(len(alone)), key=lambda i: (alone[i][1], alone[i][0].occurs))
        hazard = self.hazards[number]
        # Halve the batch until one row is left. A fault that needs several rows has no row.
        while len(rows) > 1 and hazard.eqn.primitive.name not in SUMS:
            halves = (half for half in np.array_split(rows, 2) if rehearse_alone(number, half)[1])
            if (half := next(halves, None)) is None:
                break
            rows = half
        incident, _ = rehearse_alone(number, rows)
        row = int(rows[0]) if len(rows) == 1 else None
        cause = self._cause(hazard, dataset, row, incident.value)
        return _message(self.reading.name, hazard, cause, int(incident.size))

    def _cause(self, hazard: Hazard, dataset: int, row: int | None, value: Any) -> str:
        """Such as "data[1] holds the integer 4 in row 7"."""
        name = self.reading.name
        number = f"the integer {value:.0f}" if np.isfinite(value) else str(value)
        origins = [self.origins[origin] for origin in sorted(hazard.origins)]
        in_row = "" if row is None else f" in row {row} (counting from 0)"
        labels = []
        for leaf, array in origins:
            if leaf is None:
                if len(matches := _matches(array, value)):
                    return (
                        f"An array of shape {array.shape} that {name} captured holds {number} in "
                        f"row {matches[0, 0]} (counting from 0)"
                    )
                continue
            source = self.reading.sources[dataset]
            labels.append(source.label(leaf).name)
            if row is not None and len(at := _matches(source.arrays[leaf][row : row + 1], value)):
                return f"{source.label(leaf).column(tuple(at[0, 1:]))} holds {number}{in_row}"
        if labels:
            return f"From {' and '.join(labels)}{in_row}, {name} computes {number}"
        return f"{name} uses {number}"


def _rehearse_batches(
    function: Traced,
    data: Data | None,
    hazards: Sequence[Hazard],
    captured: Leaves,
    arrays: Any,
    start: Probe,
    dataset: jax.Array,
    batches: jax.Array,
    chosen: jax.Array,
) -> tuple[list[Incident], jax.Array]:
    function, rows = dataclasses.replace(function, captured=captured), []
    if data:
        data = dataclasses.replace(data, arrays=arrays[0], matrices=arrays[1])
        taken = data.take(dataset, batches.ravel())
        rows = [x.reshape(*batches.shape, *x.shape[1:]) for x in taken]
    params = list(map(_jittered, start.params, start.jitters, strict=True))
    context = Context(start.keywords, start.state, jnp.int32(0), jax.random.key(0))

    def for_batch(batch: Any, slopes: bool) -> Any:
        top = sparse.rungs(data.matrices, batches.shape[1])[-1] if data else 0
        unpacked = data.unpacked(dataset, batch[1], top) if data else []
        arguments = params, unpacked, context.only_for(function)
        return rehearse(function, hazards, arguments, chosen, slopes=slopes)

    try:
        return jax.lax.map(functools.partial(for_batch, slopes=True), (batches, rows))
    except TypeError, ValueError, NotImplementedError:  # A metric need not be differentiable.
        return jax.lax.map(functools.partial(for_batch, slopes=False), (batches, rows))


def _matches(array: Any, value: Any) -> np.ndarray:
    return np.argwhere(np.isclose(np.asarray(array, float), value, rtol=0, equal_nan=True))


def _jittered(array: jax.Array, jitters: Any) -> jax.Array:
    """A start of zeros would hide what the function depends on."""
    noise = 0.1 + 0.05 * jnp.sin(jnp.arange(array.size, dtype=float) ** 1.5).reshape(array.shape)
    jittered = jnp.where(array == 0, noise, array * (1 - noise / 10)).astype(array.dtype)
    return jnp.where(jitters, jittered, array)


def _message(name: str, hazard: Hazard, cause: str, size: int) -> str:
    eqn = hazard.eqn
    if hazard.kind == "overflow":
        operation = _OPERATIONS.get(eqn.primitive.name, eqn.primitive.name)
        is_square = (
            len(eqn.invars) == 2 and eqn.invars[0] is eqn.invars[1] and operation == "product"
        )
        if is_square or operation in ("integer_pow", "square"):
            operation = f"power {eqn.params.get('y', 2)}"
        return (
            f"{cause}, and the {operation} at {hazard.line} does not fit in "
            f"{eqn.outvars[0].aval.dtype}, so {name} would go on with a wrong number. Compute in "
            "floats, with .astype(float), and drop rows with missing values."
        )
    if hazard.kind == "one_hot":
        use, padding = f"a label for one_hot with {size} classes", "Give padding the label -1."
    elif hazard.kind == "scatter":
        use = f"an index into {size} totals"
        padding = "To drop rows on purpose, mask out their values, or give segment_sum the id -1."
    else:
        use = f"an index into a table of size {size}"
        padding = (
            "Drop or mask out the rows of padding and missing ids, such as the -1 of "
            "pandas.factorize. To wrap or clip on purpose, write ids % size or jnp.clip."
        )
    return (
        f"{cause}, which at {hazard.line} is {use} and must be from 0 to {size - 1}. Number the "
        f"ids from 0, as np.unique(ids, return_inverse=True) does, or raise the size. {padding}"
    )
