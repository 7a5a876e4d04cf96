"""Compiles the core for a tile of runs, once for all tasks that compute the same thing."""

import contextlib
import dataclasses
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from gdjax._cache import Cache
from gdjax._core import lockstep, loop, score, step
from gdjax._core.state import Iterate, Records, Run, Scores, Start
from gdjax._core.task import Settings, Task
from gdjax._devices import DEVICES_AXIS
from gdjax._host import sizing
from gdjax._host.sizing import TileShape
from gdjax._problem.schedules import BadRate, first_bad_rate
from gdjax._tracing import jax_settings
from gdjax._tracing.traced import shape_of
from gdjax._types import Array, Function, Leaves, PyTree


@dataclasses.dataclass
class Programs:
    """Each takes the task's arrays, then what each run has, then what the runs share."""

    advance: Function  # (run,), (until, window) -> run, records
    # These two are None where only steps are wanted.
    begin: Any  # (start, settings), budget -> run, scores, bad rate
    score: Any  # (iterate, settings, start if needed), part -> scores
    chunk_steps: int = 1  # how many steps took a comfortable time when last run
    sound_schedule: Hashable = None  # the budget and the inputs of the last that passed its check


_programs: Cache[Programs] = Cache(64)


def programs_for(
    task: Task, shape: TileShape, each: tuple[Start, Settings], window: Any, *, steps_only: bool
) -> Programs:
    """Of `each` run's inputs, and of an iterable's `window`, only the shapes count."""
    window = jax.tree.map(shape_of, window)
    inputs = jax.tree.structure(each), tuple(jax.tree.leaves(window))
    key = task.key, shape, inputs, steps_only, jax_settings.present()
    return _programs.get(key, lambda: _compile(task, shape, each, window, steps_only))


def _compile(
    task: Task, shape: TileShape, each: tuple[Start, Settings], window: Any, steps_only: bool
) -> Programs:
    def begin(
        task: Task, start: Start, settings: Settings, budget: Array
    ) -> tuple[Run, Scores, BadRate | None]:
        rate = task.optimizer.lowest_rate
        bad_rate = first_bad_rate(rate, settings.optimizer, budget) if rate else None
        return *step.begin(task, start, settings), bad_rate

    def advance(task: Task, run: Run, shared: tuple[Array, Any]) -> tuple[Run, Records]:
        if shape.shares_seed:  # Then one row order serves the whole tile.
            seed = lockstep.highest(run.settings.seed)
            run = run._replace(settings=run.settings._replace(seed=seed))
        return loop.advance(task, shape.loop, run, *shared)

    def tiled(stacked: Any) -> jax.ShapeDtypeStruct:
        return shape_of(stacked, (shape.width * sizing.tiles_at_once(task), *stacked.shape[1:]))

    start, settings = jax.tree.map(tiled, each)
    integer = jax.ShapeDtypeStruct((), np.int32)

    # Compiling releases the GIL, so it overlaps with lowering the next program.
    with ThreadPoolExecutor(2) as pool, task.placement.precision():

        def lower(function: Function, each: PyTree, shared: PyTree, in_turns: bool = False) -> Any:
            return _lower(function, task, shape.width, in_turns, each, shared)

        def build(lowered: Any) -> Future[Function]:
            return pool.submit(_build, lowered, task, shape.width)

        lowered = lower(begin, (start, settings), integer)
        beginning = None if steps_only else build(lowered)
        run = jax.tree.map(tiled, lowered.out_info[0])
        advancing = build(lower(advance, (run,), (integer, window), shape.in_turns))
        if not beginning:
            return Programs(advancing.result(), None, None)
        scored = Iterate(start.params, start.state, run.step), settings
        needed = start if task.skips_bad_batches else None
        scoring = build(lower(score.assess, (*scored, needed), score.Part(integer, integer)))
        return Programs(advancing.result(), beginning.result(), scoring.result())


def _lower(
    function: Function, task: Task, width: int, in_turns: bool, each: PyTree, shared: PyTree
) -> Any:
    """Lift `function(task, *each, shared)`, a function of one run, to a tile on each device."""
    arrays, structure = jax.tree.flatten(task)

    def for_tile(arrays: Leaves, each: PyTree, shared: PyTree) -> PyTree:
        def for_run(own: PyTree) -> PyTree:
            return function(jax.tree.unflatten(structure, arrays), *own, shared)

        def for_lane(lane: Any) -> PyTree:
            return for_run(jax.tree.map(lambda x: x[lane], each))

        if width == 1:  # Under `vmap`, it would take both branches of a user's `cond`.
            return jax.tree.map(lambda x: x.reshape(1, *x.shape), for_lane(0))
        if in_turns:
            return jax.lax.map(for_lane, np.arange(width, dtype=np.uint32))
        return jax.vmap(for_run)(each)

    for_tile.__name__ = f"gdjax_{function.__name__}"
    lifted: Function = for_tile
    if sizing.tiles_at_once(task) > 1:
        whole, split = PartitionSpec(), PartitionSpec(DEVICES_AXIS)
        lifted = jax.shard_map(
            for_tile,
            mesh=task.placement.mesh,
            in_specs=(whole, split, whole),
            out_specs=split,
            check_vma=False,
        )
    # Every host gets all results, so that the code between chunks is the same on each. Nothing is
    # donated: Ctrl-C and `rewind` need the runs as they were before the call.
    everywhere = task.placement.everywhere
    jitted = jax.jit(lifted, in_shardings=everywhere, out_shardings=everywhere)
    return jitted.lower([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays], each, shared)


def _build(lowered: Any, task: Task, width: int) -> Function:
    options: dict[str, Any] = {}
    if task.placement.on_cpu:
        options["xla_cpu_prefer_vector_width"] = 512  # XLA's default leaves half of AVX-512 idle.
        if width > 1 and not sizing.reading_dominates(task, width):
            # A tile's step is small, and XLA's library kernels cost more to call than they save.
            options["xla_cpu_experimental_ynn_fusion_type"] = ""
        if sizing.sums_are_short(task):
            # Summing in stages makes a long sum accurate, and a short one only slow.
            options["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
    if options:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA may drop an experimental one.
            return lowered.compile(options)
    return lowered.compile()
