"""Chooses tile, block and chunk sizes from a problem's shapes alone, so that results repeat."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from gdjax._core import score
from gdjax._core.loop import LoopShape
from gdjax._core.task import Task
from gdjax._host import kernel
from gdjax._problem.problem import Problem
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
_ACCELERATOR_BLOCK_STEPS = 32
_ACCELERATOR_BLOCK_ELEMENTS = 2**26  # so many take far longer than a word with the host
_HISTORY_ELEMENTS = 2**17
_TRAJECTORY_ELEMENTS = 2**18
_PART_ELEMENTS = 2**22  # of a score, worth a thread of their own
_SHORT_SUM = 2**14


class TileShape(NamedTuple):
    """What a tile's programs are compiled for."""

    width: int  # its runs on each device
    in_turns: bool  # whether each takes a chunk in turn, rather than all step together under `vmap`
    shares_seed: bool
    loop: LoopShape


def weights(task: Task) -> int:
    return max(1, sum(math.prod(leaf.shape) for leaf in task.optimizer.param_shapes))


def step_elements(task: Task) -> int:
    """Roughly how many numbers one run's step computes."""
    return weights(task) + max(loss.elements for loss in task.step_loss.values())


def _batch_elements(task: Task) -> int:
    data = task.data
    return (task.batching.size or data.rows) * data.row_elements if data else 0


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
    return not task.batching.size and all(f.largest <= _SHORT_SUM for f in task.functions)


def tiles_at_once(task: Task) -> int:
    """How many devices run a tile each in one call."""
    return 1 if task.splits_rows else len(task.placement.devices)


def tile_width(task: Task, runs: int) -> int:
    """How many runs one compiled call advances on each device."""
    placement = task.placement
    runs = math.ceil(runs / tiles_at_once(task))
    if runs == 1 or task.calls_python or any(f.draws_from_rbg for f in traced_in(task)):
        return 1
    if not placement.on_cpu:
        return math.ceil(runs / max(1, math.ceil(runs / np.floor(_widest_in_memory(task)))))
    if not task.batching.size and runs > placement.threads and reading_dominates(task, runs):
        return runs  # Each tile would read all the data, and XLA shares one product among cores.
    rounds = math.ceil(runs / _widest_in_cache(task) / placement.threads)
    return math.ceil(runs / (rounds * placement.threads))


def _widest_in_cache(task: Task) -> int:
    """The runs whose arrays fit in a core's cache. More if they share a large batch, read once."""
    shared = _shared_elements(task)
    if weights(task) > max(_LONE_WEIGHTS, shared):
        return 1
    by_step = max(_TILE_ELEMENTS, shared) / (_touched_elements(task) - shared)
    by_weights = max(_TILE_WEIGHTS, shared) / weights(task)
    return 2 ** max(0, round(math.log2(min(by_step, by_weights))))


def _widest_in_memory(task: Task) -> float:
    """On an accelerator. A gradient keeps the forward pass's arrays, and makes as many again."""
    own_rows = _batch_elements(task) * _block(task, 1, own_rows=True)
    elements = 3 * max(function.elements for function in task.functions) + own_rows
    run_bytes = elements * task.score_dtype.itemsize + 2 * task.bytes_per_run
    return max(1, task.placement.memory / 4 / run_bytes)


def tile_shape(problem: Problem, width: int) -> TileShape:
    task, seeds = problem.task, problem.settings.seed
    in_turns = width > 1 and _takes_turns(task, width)
    shares_seed = task.draws_from_seed and width > 1 and bool((seeds == seeds[0]).all())
    own_rows = (task.batching.shuffle and not shares_seed) or not _shared_elements(task)
    entries = max(16, min(2**15, _HISTORY_ELEMENTS // width))
    steps = max(1, min(2**12, _TRAJECTORY_ELEMENTS // (width * weights(task))))
    block = _block(task, 1 if in_turns else width, own_rows)
    loop = _loop_shape(task, block, entries, steps * problem.arguments.trajectory)
    return TileShape(width, in_turns, shares_seed, loop)


def whole_loop_shape(problem: Problem) -> LoopShape:
    """For one run that takes all its steps in one call."""
    block = _block(problem.task, 1, own_rows=True)
    steps = max(1, problem.steps) * problem.arguments.trajectory
    return _loop_shape(problem.task, block, problem.entries, steps)


def _loop_shape(task: Task, block: int, entries: int, steps: int) -> LoopShape:
    # A step that is discarded must not reach the user's Python.
    fixed_trips = block > 1 and not (task.placement.on_cpu or task.calls_python)
    return LoopShape(block, entries, steps, fixed_trips)


def _takes_turns(task: Task, width: int) -> bool:
    """Whether a kernel for each run costs less than the calls in one step under `vmap`."""
    is_cheap = width <= _TURNS_WIDTH and width * _touched_elements(task) <= _TURNS_ELEMENTS
    streams = any(data and data.stream_elements for data in (task.data, task.validation))
    in_memory = task.placement.is_one_cpu and not streams
    return is_cheap and in_memory and all(kernel.can_hold(f.jaxpr) for f in task.functions)


def _block(task: Task, runs: int, own_rows: bool) -> int:
    """How many steps make a block, for runs that step together."""
    data, (rows, size, _, record_every, is_fed) = task.data, task.batching
    batch = max(1, _batch_elements(task)) * (runs if own_rows else 1)
    if data and size and data.stream_elements:
        fitting, record_every = data.stream_elements // batch, 0
    elif not (task.placement.on_cpu or task.calls_python):
        work = batch + runs * step_elements(task)
        fitting = min(_ACCELERATOR_BLOCK_STEPS, _ACCELERATOR_BLOCK_ELEMENTS // work)
    elif is_fed or not (data and size):
        return 1
    elif runs == 1 and step_elements(task) < batch and rows * batch // size > _LARGE_DATA_ELEMENTS:
        fitting = _LARGE_BLOCK_ELEMENTS // batch
    else:
        fitting = min(_BLOCK_ELEMENTS // batch, _BLOCK_ROWS // size)
    fitting = min(fitting, record_every or fitting)  # An entry of the history ends a block.
    if is_fed or not size:
        return max(1, fitting)
    # Blocks of even length, so that the last of an epoch gathers few rows in vain.
    return math.ceil(rows // size / math.ceil(rows // size / max(1, fitting)))


def score_parts(task: Task, width: int) -> list[score.Part]:
    """Cut a long score of the training data into parts for the cores."""
    _, groups = score.grouping(task, task.data)
    work = _touched_elements(task) * task.batching.steps_per_epoch / _PART_ELEMENTS
    is_whole = work < 1 or width > 1 or task.skips_bad_batches
    parts = 1 if is_whole else min(groups, 32, 2 * math.ceil(work / 2))
    edges = (np.int32(groups * part // parts) for part in range(parts + 1))
    return list(itertools.starmap(score.Part, itertools.pairwise(edges)))
