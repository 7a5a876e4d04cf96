"""Chooses tile, block and chunk sizes from a problem's shapes alone, so that results repeat."""

import itertools
import math

import numpy as np

from gdjax._engine import kernel, score
from gdjax._engine.loop import Geometry
from gdjax._engine.order import page_epochs
from gdjax._problem import stream
from gdjax._problem.model import Model

_TILE_ELEMENTS = 2**21
_TILE_WEIGHTS = 2**16  # these and their optimizer state should stay in a core's cache
_LONE_WEIGHTS = 2**13  # these fill a core's vectors on their own
_LARGE_BATCH = 2**16
_BLOCK_ELEMENTS = 2**14
_BLOCK_ROWS = 512
_LARGE_DATA_ELEMENTS = 2**22  # gathering from so many waits on memory
_LARGE_BLOCK_ELEMENTS = 2**19  # XLA gathers so many on all cores
_WINDOW_ROWS = 2**16
_HISTORY_ELEMENTS = 2**17
_TRAJECTORY_ELEMENTS = 2**18
_PART_ELEMENTS = 2**22
_SHORT_SUM = 2**14
_KERNEL_ELEMENTS = 2**15
_TURNS_ELEMENTS = 2**12
_TURNS_WIDTH = 8


def weights(model: Model) -> int:
    return max(1, sum(math.prod(leaf.shape) for leaf in model.optimizer.param_shapes))


def step_elements(model: Model) -> int:
    """Roughly how many numbers one run's step touches."""
    return weights(model) + max(loss.elements for loss in model.step_loss.values())


def batch_elements(model: Model) -> int:
    data = model.data
    return (model.plan.batch_size or data.rows) * data.row_elements if data else 0


def reading_dominates(model: Model, runs: int) -> bool:
    """Whether a step of these runs is mostly one large product with a batch that they share."""
    is_shared = model.data is not None and model.data.datasets == 1
    return is_shared and batch_elements(model) > max(_LARGE_BATCH, 2 * runs * step_elements(model))


def sums_are_short(model: Model) -> bool:
    """With mini-batches they are not: a score adds up the losses of many."""
    return not model.plan.batch_size and all(f.largest <= _SHORT_SUM for f in model.functions)


def tiles_at_once(model: Model) -> int:
    """How many devices run a tile each in one call."""
    return 1 if model.plan.splits_rows else len(model.plan.placement.devices)


def tile_width(model: Model, runs: int) -> int:
    """How many runs share one `vmap`."""
    placement = model.plan.placement
    runs = math.ceil(runs / tiles_at_once(model))
    if runs == 1 or any(loss.calls_python for loss in model.step_loss.values()):
        return 1
    if not placement.on_cpu:
        return runs
    if not model.plan.batch_size and runs > placement.threads and reading_dominates(model, runs):
        return runs  # Each tile would read all the data, and XLA shares one product among cores.
    data, step, batch = model.data, step_elements(model), batch_elements(model)
    # A tile reads a batch once for all its runs, so a large batch pays for a wider one.
    shared, step = (0, step + batch) if data and data.datasets > 1 else (batch, step)
    if weights(model) > max(_LONE_WEIGHTS, shared):
        return 1
    fitting = min(max(_TILE_ELEMENTS, shared) / step, max(_TILE_WEIGHTS, shared) / weights(model))
    widest = 2 ** max(0, round(math.log2(fitting)))
    tiles = math.ceil(runs / widest / placement.threads) * placement.threads
    width = math.ceil(runs / tiles)
    return width if width < 32 else math.ceil(width / 8) * 8


def _takes_turns(model: Model, width: int) -> bool:
    """Whether a kernel for each run costs less than the calls in one step under `vmap`."""
    elements = width * (step_elements(model) + batch_elements(model))
    is_cheap = width <= _TURNS_WIDTH and elements <= _TURNS_ELEMENTS
    in_memory = model.plan.placement.is_one_cpu and not model.readers
    return is_cheap and in_memory and all(kernel.can_hold(f.jaxpr) for f in model.functions)


def geometry(model: Model, width: int, own_orders: bool) -> Geometry:
    plan, data, block = model.plan, model.data, 1
    lockstep = width > 1 and not _takes_turns(model, width)
    epochs = max(16, min(2**15, _HISTORY_ELEMENTS // width))
    if data and plan.batch_size:
        copies = width if lockstep and (own_orders or data.datasets > 1) else 1
        batch = batch_elements(model) * copies
        fitting = min(_BLOCK_ELEMENTS // batch, _BLOCK_ROWS // plan.batch_size)
        if data.reader:
            fitting = stream.BLOCK_ELEMENTS // batch
        elif width == 1 and step_elements(model) < batch and data.elements > _LARGE_DATA_ELEMENTS:
            fitting = _LARGE_BLOCK_ELEMENTS // batch
        block = max(1, min(fitting, data.rows // plan.batch_size))
        page = page_epochs(data.rows)
        if plan.shuffle:
            epochs = page * (1 if own_orders else max(1, _WINDOW_ROWS // (page * data.rows)))
    steps = max(1, min(2**12, _TRAJECTORY_ELEMENTS // (width * weights(model))))
    is_small = not lockstep and step_elements(model) + batch_elements(model) < _KERNEL_ELEMENTS
    one_kernel = is_small and plan.placement.is_one_cpu and not kernel.IS_AUTOMATIC
    return Geometry(width, lockstep, block, epochs, steps, own_orders, one_kernel)


def score_parts(model: Model, width: int) -> list[score.Part]:
    """Cut a long score of the training data into parts for the cores."""
    plan, (_, groups) = model.plan, score.grouping(model, model.data)
    work = (step_elements(model) + batch_elements(model)) * plan.steps_per_epoch / _PART_ELEMENTS
    parts = 1 if work < 1 or width > 1 else min(groups, 32, 2 * math.ceil(work / 2))
    edges = np.linspace(0, groups, parts + 1).astype(np.int32)
    return list(itertools.starmap(score.Part, itertools.pairwise(edges)))
