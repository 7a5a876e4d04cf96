"""Chooses tile, block and chunk sizes from a problem's shapes alone, so that results repeat."""

import math

from gdjax._engine.loop import Geometry
from gdjax._engine.order import page_epochs
from gdjax._problem import memory
from gdjax._problem.model import Model

_TILE_ELEMENTS = 2**15  # a tile's step should stay in a core's cache
_BLOCK_ELEMENTS = 2**14
_BLOCK_ROWS = 512
_WINDOW_ROWS = 2**16
_HISTORY_ELEMENTS = 2**16
_TRAJECTORY_ELEMENTS = 2**18
import os
for _k in list(globals()):
    if _k in os.environ and _k.startswith("_") and _k[1:].isupper(): globals()[_k]=int(os.environ[_k])


def weights(model: Model) -> int:
    return sum(math.prod(leaf.shape) for leaf in model.optimizer.param_shapes)


def step_elements(model: Model) -> int:
    """Roughly how many numbers one run's step touches."""
    return weights(model) + max(loss.elements for loss in model.step_loss.values()) + 1


def tile_width(model: Model, runs: int) -> int:
    """How many runs share one `vmap`."""
    if any(loss.calls_python for loss in model.step_loss.values()):
        return 1
    if memory.default_device().platform != "cpu":
        return runs
    widest = max(1, _TILE_ELEMENTS // step_elements(model))
    cores = memory.cores()
    tiles = math.ceil(runs / widest / cores) * cores
    width = math.ceil(runs / tiles)
    # A few runs side by side are slower than one after another; many fill whole vectors.
    return 1 if widest < 8 else width if width < 8 else math.ceil(width / 8) * 8


def geometry(model: Model, width: int, own_orders: bool) -> Geometry:
    plan, block = model.plan, 1
    epochs = max(16, min(2**14, _HISTORY_ELEMENTS // width))
    if model.data and plan.batch_size:
        batch = sum(math.prod(x.shape) for x in model.data.batch_shapes(plan.batch_size))
        batch *= width if own_orders or model.data.stacked else 1
        fitting = min(_BLOCK_ELEMENTS // max(batch, 1), _BLOCK_ROWS // plan.batch_size)
        block = max(1, min(fitting, model.data.rows // plan.batch_size))
        page = page_epochs(model.data.rows)
        if plan.shuffle:
            epochs = page * (1 if own_orders else max(1, _WINDOW_ROWS // (page * model.data.rows)))
    steps = max(1, min(2**12, _TRAJECTORY_ELEMENTS // (width * max(weights(model), 1))))
    return Geometry(width, block, epochs, steps, own_orders)
