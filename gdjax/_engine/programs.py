"""Compiles the core for a tile of runs, once for all models that compute the same thing."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gdjax._cache import Cache
from gdjax._engine import loop, score, step
from gdjax._engine.loop import Chunk, Geometry
from gdjax._engine.state import Run, Scores
from gdjax._problem import memory
from gdjax._problem.model import Model
from gdjax._problem.problem import Settings
from gdjax._types import Function, Leaves


@dataclasses.dataclass
class Programs:
    """Each takes the model's arrays first. All else has a first axis of runs, apart from `chunk`."""

    begin: Function  # (params, settings) -> run, scores, params to show
    advance: Function  # (run, chunk) -> run, records, params to show
    assess: Function  # (params, settings) -> scores
    chunk_steps: int = 1  # how many steps took a comfortable time when last run


_programs: Cache[Programs] = Cache(64)


def programs_for(model: Model, geometry: Geometry, settings: Settings) -> Programs:
    keywords = tuple(settings.optimizer), tuple(settings.loss)
    key = model.key, geometry, keywords, memory.default_device(), jax.config.jax_enable_x64
    return _programs.get(key, lambda: _compile(model, geometry, settings))


def order_padding(model: Model, geometry: Geometry) -> int:
    return geometry.block * (model.plan.batch_size or 0)


def _compile(model: Model, geometry: Geometry, settings: Settings) -> Programs:
    arrays, structure = jax.tree.flatten(model)
    width = geometry.width

    def shown(model: Model, run: Run) -> Leaves | None:
        return step.evaluation_params(model, run) if model.optimizer.evaluates_elsewhere else None

    def begin(model: Model, params: Leaves, settings: Settings) -> Any:
        run, scores = step.begin(model, params, settings)
        return run, scores, shown(model, run)

    def advance(model: Model, run: Run, chunk: Chunk) -> Any:
        run, records = loop.advance(model, geometry, run, chunk)
        return run, records, shown(model, run)

    def assess(model: Model, params: Leaves, settings: Settings) -> Scores:
        return score.scores(model, params, settings, score.training_loss(model, params, settings))

    def lower(function: Function, axes: tuple[Any, ...], *shapes: Any) -> Any:
        def for_tile(arrays: Leaves, *arguments: Any) -> Any:
            def for_run(*arguments: Any) -> Any:
                return function(structure.unflatten(arrays), *arguments)

            return _over_runs(for_run, axes, width)(*arguments)

        for_tile.__name__ = f"gdjax_{function.__name__}"
        return jax.jit(for_tile).lower(arrays, *shapes)

    def tiled(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((width, *shape), dtype)

    params = [tiled(leaf.shape, leaf.dtype) for leaf in model.optimizer.param_shapes]
    settings = jax.tree.map(lambda column: tiled((), column.dtype), settings)
    integer, order = jax.ShapeDtypeStruct((), np.int32), None
    if model.plan.shuffle and model.plan.rows:
        length = geometry.epochs * model.plan.rows + order_padding(model, geometry)
        order = jax.ShapeDtypeStruct((width, length) if geometry.own_orders else (length,), np.int32)
    chunk_axes = Chunk(None, None, 0 if geometry.own_orders else None, None)

    # Compiling releases the GIL, so it overlaps with lowering the next program.
    with ThreadPoolExecutor(2) as pool:
        first = lower(begin, (0, 0), params, settings)
        run = jax.tree.map(lambda x: tiled(x.shape[1:], x.dtype), first.out_info[0])
        compiled = [
            pool.submit(first.compile),
            pool.submit(
                lower(advance, (0, chunk_axes), run, Chunk(integer, integer, order, integer)).compile,
                _OPTIONS,
            ),
            pool.submit(lower(assess, (0, 0), params, settings).compile),
        ]
        return Programs(*(future.result() for future in compiled))


import os, json
_OPTIONS = json.loads(os.environ.get("OPTS", "{}"))


def _over_runs(function: Function, axes: tuple[Any, ...], width: int) -> Function:
    if width > 1:
        return jax.vmap(function, axes, axis_name=loop.RUNS_AXIS)

    # A lone run skips `vmap`, which would make it take both branches of a user's `cond`.
    def alone(*arguments: Any) -> Any:
        def squeeze(axis: int | None, tree: Any) -> Any:
            return tree if axis is None else jax.tree.map(lambda x: x.reshape(x.shape[1:]), tree)

        results = function(*jax.tree.map(squeeze, axes, arguments, is_leaf=lambda x: x is None))
        return jax.tree.map(lambda x: x.reshape(1, *x.shape), results)

    return alone
