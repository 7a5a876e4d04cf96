"""Compiles the core for a tile of runs, once for all models that compute the same thing."""

import contextlib
import dataclasses
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gdjax._cache import Cache
from gdjax._core import loop, score, step
from gdjax._core.loop import Chunk, Geometry
from gdjax._core.state import Run, Scores
from gdjax._devices import DEVICES_AXIS
from gdjax._host import sizing
from gdjax._problem.problem import Settings
from gdjax._problem.schedules import first_bad_rate
from gdjax._problem.task import Task
from gdjax._tracing import jax_settings
from gdjax._types import Function, Leaves


@dataclasses.dataclass
class Programs:
    """Each takes the model's arrays first. What belongs to runs has a first axis of runs."""

    begin: Function  # (params, settings, budget) -> run, scores, params to show, bad rate
    advance: Function  # (run, chunk) -> run, records, params to show
    assess: Function  # (params, settings, starts if needed, part) -> scores
    chunk_steps: int = 1  # how many steps took a comfortable time when last run
    sound_schedule: Hashable = None  # the budget and the inputs of the last that passed its check


_programs: Cache[Programs] = Cache(64)


def programs_for(task: Task, geometry: Geometry, settings: Settings) -> Programs:
    keywords = tuple(settings.optimizer), tuple(settings.loss)
    key = task.key, geometry, keywords, jax_settings.present()
    return _programs.get(key, lambda: _compile(task, geometry, settings))


def order_padding(task: Task, geometry: Geometry) -> int:
    """Room past the last epoch for a block, and for a stream's look at the next."""
    return 2 * geometry.block * (task.plan.batch_size or 0)


def _compile(task: Task, geometry: Geometry, settings: Settings) -> Programs:
    lanes = geometry.width * sizing.tiles_at_once(task)

    def shown(task: Task, run: Run) -> Leaves | None:
        return step.evaluation_params(task, run) if task.optimizer.evaluates_elsewhere else None

    def begin(task: Task, params: Leaves, settings: Settings, budget: jax.Array) -> Any:
        run, scores = step.begin(task, params, settings)
        bad_rate = None
        if rate := task.optimizer.lowest_rate:
            bad_rate = first_bad_rate(lambda step: rate(step, settings.optimizer)[0], budget)
        return run, scores, shown(task, run), bad_rate

    def advance(task: Task, run: Run, chunk: Chunk) -> Any:
        run, records = loop.advance(task, geometry, run, chunk)
        return run, records, shown(task, run)

    def assess(
        task: Task, params: Leaves, settings: Settings, start: Leaves, part: score.Part
    ) -> Scores:
        loss = score.training_loss(task, params, settings, part, start)
        zero = jnp.zeros_like(loss)
        others = Scores(loss, zero if task.validation else None, [zero] * len(task.metrics))
        if len(jax.tree.leaves(others)) == 1:
            return others
        return jax.lax.cond(
            part.first == 0, lambda: score.scores(task, params, settings, loss), lambda: others
        )

    def tiled(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((lanes, *shape), dtype)

    params = [tiled(leaf.shape, leaf.dtype) for leaf in task.optimizer.param_shapes]
    settings = jax.tree.map(lambda column: tiled((), column.dtype), settings)
    integer, order = jax.ShapeDtypeStruct((), np.int32), None
    if task.plan.shuffle and task.plan.rows:
        length = geometry.epochs * task.plan.rows + order_padding(task, geometry)
        order = jax.ShapeDtypeStruct(
            (lanes, length) if geometry.own_orders else (length,), np.int32
        )
    chunk = Chunk(integer, integer, order, integer)
    starts, part = params if task.skips_bad_batches else [], score.Part(integer, integer)
    chunk_axes = Chunk(None, None, 0 if geometry.own_orders else None, None)

    # Compiling releases the GIL, so it overlaps with lowering the next program.
    with ThreadPoolExecutor(2) as pool:

        def start(function: Function, axes: Any, *shapes: Any, in_turns: bool = False) -> Any:
            lowered = _lower(function, task, geometry.width, in_turns, axes, shapes)
            return lowered, pool.submit(_build, lowered, task, geometry.width)

        lowered, beginning = start(begin, (0, 0, None), params, settings, integer)
        run = jax.tree.map(lambda x: tiled(x.shape[1:], x.dtype), lowered.out_info[0])
        _, advancing = start(advance, (0, chunk_axes), run, chunk, in_turns=not geometry.lockstep)
        _, assessing = start(assess, (0, 0, 0, None), params, settings, starts, part)
        return Programs(beginning.result(), advancing.result(), assessing.result())


def _lower(
    function: Function, task: Task, width: int, in_turns: bool, axes: Any, shapes: Any
) -> Any:
    """Lift a function of one run to a tile on each device. `axes` is 0 for what belongs to runs."""
    arrays, structure = jax.tree.flatten(task)
    placement = task.plan.placement

    def for_tile(arrays: Leaves, *arguments: Any) -> Any:
        def for_run(*arguments: Any) -> Any:
            return function(jax.tree.unflatten(structure, arrays), *arguments)

        def for_lane(lane: Any) -> Any:
            return for_run(
                *_by_axis(lambda axis, x: x if axis is None else x[lane], axes, arguments)
            )

        if width == 1:  # Under `vmap`, it would take both branches of a user's `cond`.
            return jax.tree.map(lambda x: x.reshape(1, *x.shape), for_lane(0))
        if in_turns:
            return jax.lax.map(for_lane, np.arange(width, dtype=np.uint32))
        return jax.vmap(for_run, axes, axis_name=loop.RUNS_AXIS)(*arguments)

    for_tile.__name__ = f"gdjax_{function.__name__}"
    lifted: Function = for_tile
    if sizing.tiles_at_once(task) > 1:
        whole, split = PartitionSpec(), PartitionSpec(DEVICES_AXIS)
        specs = _by_axis(lambda axis, _: whole if axis is None else split, axes, shapes)
        lifted = jax.shard_map(
            for_tile,
            mesh=placement.mesh,
            in_specs=(whole, *specs),
            out_specs=split,
            check_vma=False,
        )
    # Every host gets all results, so that the code between chunks is the same on each.
    everywhere = placement.everywhere
    jitted = jax.jit(lifted, in_shardings=everywhere, out_shardings=everywhere)
    return jitted.lower([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays], *shapes)


def _by_axis(function: Function, axes: Any, tree: Any) -> Any:
    def apply(axis: int | None, part: Any) -> Any:
        return jax.tree.map(lambda leaf: function(axis, leaf), part)

    return jax.tree.map(apply, axes, tree, is_leaf=lambda axis: axis is None)


def _build(lowered: Any, task: Task, width: int) -> Function:
    options = {}
    if task.plan.placement.on_cpu:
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
