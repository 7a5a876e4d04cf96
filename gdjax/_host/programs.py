"""Compiles the core for a tile of runs, once for all tasks that compute the same thing."""

import contextlib
import dataclasses
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from gdjax._cache import Cache
from gdjax._core import lockstep, loop, score, step
from gdjax._core.state import Records, Run, Scores
from gdjax._core.task import Settings, Task
from gdjax._devices import DEVICES_AXIS
from gdjax._host import sizing
from gdjax._host.sizing import TileShape
from gdjax._problem.schedules import BadRate, first_bad_rate
from gdjax._tracing import jax_settings
from gdjax._types import Array, Function, Leaves, PyTree


@dataclasses.dataclass
class Programs:
    """Each takes the task's arrays, then what each run has, then what the runs share."""

    begin: Function  # (params, settings), budget -> run, scores, bad rate
    advance: Function  # (run,), until -> run, records
    score: Function  # (params, settings, start if needed), part -> scores
    chunk_steps: int = 1  # how many steps took a comfortable time when last run
    sound_schedule: Hashable = None  # the budget and the inputs of the last that passed its check


_programs: Cache[Programs] = Cache(64)


def programs_for(task: Task, shape: TileShape, settings: Settings) -> Programs:
    key = task.key, shape, jax.tree.structure(settings), jax_settings.present()
    return _programs.get(key, lambda: _compile(task, shape, settings))


def _compile(task: Task, shape: TileShape, settings: Settings) -> Programs:
    def begin(
        task: Task, params: Leaves, settings: Settings, budget: Array
    ) -> tuple[Run, Scores, BadRate | None]:
        rate = task.optimizer.lowest_rate
        bad_rate = first_bad_rate(rate, settings.optimizer, budget) if rate else None
        return *step.begin(task, params, settings), bad_rate

    def advance(task: Task, run: Run, until: Array) -> tuple[Run, Records]:
        if shape.shares_seed:  # Then one row order serves the whole tile.
            seed = lockstep.highest(run.settings.seed)
            run = run._replace(settings=run.settings._replace(seed=seed))
        return loop.advance(task, shape.loop, run, until)

    def tiled(array: Any, dimensions: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        lanes = shape.width * sizing.tiles_at_once(task)
        return jax.ShapeDtypeStruct((lanes, *dimensions), array.dtype)

    params = [tiled(leaf, leaf.shape) for leaf in task.optimizer.param_shapes]
    settings = jax.tree.map(lambda column: tiled(column, ()), settings)
    integer, start = jax.ShapeDtypeStruct((), np.int32), params if task.skips_bad_batches else []

    # Compiling releases the GIL, so it overlaps with lowering the next program.
    with ThreadPoolExecutor(2) as pool, task.placement.precision():

        def submit(function: Function, each: PyTree, shared: PyTree, in_turns: bool = False) -> Any:
            lowered = _lower(function, task, shape.width, in_turns, each, shared)
            return lowered, pool.submit(_build, lowered, task, shape.width)

        lowered, beginning = submit(begin, (params, settings), integer)
        run = jax.tree.map(lambda x: tiled(x, x.shape[1:]), lowered.out_info[0])
        _, advancing = submit(advance, (run,), integer, in_turns=shape.in_turns)
        _, scoring = submit(score.assess, (params, settings, start), score.Part(integer, integer))
        return Programs(beginning.result(), advancing.result(), scoring.result())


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
