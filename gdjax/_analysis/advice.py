"""What to add to the error when a run diverges. It may take time, so only an error pays for it."""

import contextlib
import itertools
from collections.abc import Iterator

import jax
import numpy as np
import optax

from gdjax._analysis.diagnose import curvatures
from gdjax._analysis.landscape import Landscape
from gdjax._data.source import Source, pieces
from gdjax._problem.problem import Problem
from gdjax._result.result import Result

# A column this large makes the loss about a hundred times steeper than a standardised one does.
_LARGE = 10
_LARGE_TARGET = 100  # harmless to a linear model, but not to a network


def advice(problem: Problem, result: Result) -> Iterator[str]:
    arguments, rate = problem.arguments, result.settings["learning_rate"]
    is_plain = (
        arguments.optimizer is optax.sgd and isinstance(rate, float) and not arguments.project
    )
    if is_plain and not problem.task.batching.size:
        # Not every loss can be differentiated twice, or in float64.
        with contextlib.suppress(Exception), jax.enable_x64(True):
            landscape = Landscape(arguments.loss, arguments.params, arguments.data)
            if (curvature := curvatures(landscape, lowest_too=False)[1]) * rate >= 2:
                yield (
                    "At the start, batch descent is stable only for a learning_rate below "
                    f"{2 / curvature:.5g}, and this one is {rate:g}."
                )
    for source in problem.sources:
        yield from itertools.islice(_large_columns(source), 1)


def _large_columns(source: Source) -> Iterator[str]:
    for leaf, array in enumerate(source.arrays):
        if leaf in source.matrices:
            continue
        _, sample = next(pieces(array))
        # By custom the first array holds the features, and later integers are labels.
        if sample.size and (sample.dtype.kind == "f" or (leaf == 0 and sample.ndim == 2)):
            finite = np.nan_to_num(np.abs(sample).astype(float), posinf=0)
            sizes = np.sqrt(np.mean(finite**2, axis=0))
            if sizes.max() > (_LARGE_TARGET if leaf else _LARGE):
                column = source.label(leaf).column(np.unravel_index(sizes.argmax(), sizes.shape))
                yield (
                    f"The values in {column} are around {sizes.max():.3g} in size: scale them, as "
                    "in (X - X.mean(0)) / X.std(0)."
                )
