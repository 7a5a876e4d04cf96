"""Chooses tile, block and chunk sizes from a problem's shapes alone, so that results repeat."""

import itertools
import math

import numpy as np

from gdjax._core import score
from gdjax._core.loop import Geometry
from gdjax._core.order import page_epochs
from gdjax._data import stream
from gdjax._host import kernel
from gdjax._problem.task import Task
from gdjax._tracing.traced import traced_in

# Each is a count of numbers, unless it names another unit.
_TILE_ELEMENTS = 2**21  # that a tile's step computes
_TILE_WEIGHTS = 2**16  # these and their optimizer state should stay in a core's cache
_LONE_WEIGHTS = 2**13  # these fill a core's vectors on their own
_LARGE_BATCH = 2**16  # XLA shares a product with so many among the cores
_TURNS_WIDTH = 8
_TURNS_ELEMENTS = 2**12
_BLOCK_ELEMENTS = 2**14
_BLOCK_ROWS = 512
_LARGE_DATA_ELEMENTS = 2**22  # gathering from so many waits on memory
_LARGE_BLOCK_ELEMENTS = 2**19  # XLA gathers so many on all cores
_WINDOW_ROWS = 2**16  # shuffled for one chunk
_HISTORY_ELEMENTS = 2**17
_TRAJECTORY_ELEMENTS = 2**18
_PART_ELEMENTS = 2**22  # of a score, worth a thread of their own
_SHORT_SUM = 2**14


def weights(task: Task) -> int:
    return max(1, sum(math.prod(leaf.shape) for leaf in task.optimizer.param_shapes))


def step_elements(task: Task) -> int:
    """Roughly how many numbers one run's step computes."""
    return weights(task) + max(loss.elements for loss in task.step_loss.values())


def _batch_elements(task: Task) -> int:
    data = task.data
    return (task.plan.batch_size or data.rows) * data.row_elements if data else 0


def _touched_elements(task: Task) -> int:
    return step_elements(task) + _batch_elements(task)


def _shared_elements(task: Task) -> int:
    """How many numbers a tile's step reads once for all its runs."""
    return _batch_elements(task) if task.data and task.data.datasets == 1 else 0


def reading_dominates(task: Task, runs: int) -> bool:
    """Whether a step of these runs is mostly one large product with a batch that they share."""
    return _shared_elements(task) > max(_LARGE_BATCH, 2 * runs * step_elements(task))


def sums_are_short(task: Task) -> bool:
    """With mini-batches they are not: a score adds up the losses of many."""
    return not task.plan.batch_size and all(f.largest <= _SHORT_SUM for f in task.functions)


def tiles_at_once(task: Task) -> int:
    """How many devices run a tile each in one call."""
    return 1 if task.plan.splits_rows else len(task.plan.placement.devices)


def tile_width(task: Task, runs: int) -> int:
    """How many runs one compiled call advances on each device."""
    placement = task.plan.placement
    runs = math.ceil(runs / tiles_at_once(task))
    if runs == 1 or task.calls_python or any(f.draws_from_rbg for f in traced_in(task)):
        return 1
    if not placement.on_cpu:
        return runs
    if not task.plan.batch_size and runs > placement.threads and reading_dominates(task, runs):
        return runs  # Each tile would read all the data, and XLA shares one product among cores.
    rounds = math.ceil(runs / _widest_in_cache(task) / placement.threads)
    return math.ceil(runs / (rounds * placement.threads))


def _widest_in_cache(task: Task) -> int:
    """A tile reads a batch once for all its runs, so a large batch pays for a wider one."""
    shared = _shared_elements(task)
    if weights(task) > max(_LONE_WEIGHTS, shared):
        return 1
    by_step = max(_TILE_ELEMENTS, shared) / (_touched_elements(task) - shared)
    by_weights = max(_TILE_WEIGHTS, shared) / weights(task)
    return 2 ** max(0, round(math.log2(min(by_step, by_weights))))


def geometry(task: Task, width: int, own_orders: bool) -> Geometry:
    lockstep = width > 1 and not _takes_turns(task, width)
    return Geometry(
        width=width,
        lockstep=lockstep,
        block=_block(task, width if lockstep else 1, own_orders),
        epochs=_window(task, width, own_orders),
        steps=max(1, min(2**12, _TRAJECTORY_ELEMENTS // (width * weights(task)))),
        own_orders=own_orders,
    )


def _takes_turns(task: Task, width: int) -> bool:
    """Whether a kernel for each run costs less than the calls in one step under `vmap`."""
    is_cheap = width <= _TURNS_WIDTH and width * _touched_elements(task) <= _TURNS_ELEMENTS
    in_memory = task.plan.placement.is_one_cpu and not task.readers
    return is_cheap and in_memory and all(kernel.can_hold(f.jaxpr) for f in task.functions)


def _block(task: Task, runs: int, own_orders: bool) -> int:
    """How many batches to gather at once, for runs that step together."""
    data, size = task.data, task.plan.batch_size
    if not (data and size):
        return 1
    batch = _batch_elements(task) * (runs if own_orders or not _shared_elements(task) else 1)
    if data.reader:
        fitting = stream.BLOCK_ELEMENTS // batch
    elif runs == 1 and step_elements(task) < batch and data.elements > _LARGE_DATA_ELEMENTS:
        fitting = _LARGE_BLOCK_ELEMENTS // batch
    else:
        fitting = min(_BLOCK_ELEMENTS // batch, _BLOCK_ROWS // size)
    return max(1, min(fitting, data.rows // size))


def _window(task: Task, width: int, own_orders: bool) -> int:
    """How many epochs a chunk can hold: their row orders, or else their history."""
    if not (task.data and task.plan.shuffle):
        return max(16, min(2**15, _HISTORY_ELEMENTS // width))
    page = page_epochs(task.data.rows)
    return page if own_orders else page * max(1, _WINDOW_ROWS // (page * task.data.rows))


def score_parts(task: Task, width: int) -> list[score.Part]:
    """Cut a long score of the training data into parts for the cores."""
    plan, (_, groups) = task.plan, score.grouping(task, task.data)
    work = _touched_elements(task) * plan.steps_per_epoch / _PART_ELEMENTS
    is_whole = work < 1 or width > 1 or task.skips_bad_batches
    parts = 1 if is_whole else min(groups, 32, 2 * math.ceil(work / 2))
    edges = (np.int32(groups * part // parts) for part in range(parts + 1))
    return list(itertools.starmap(score.Part, itertools.pairwise(edges)))
