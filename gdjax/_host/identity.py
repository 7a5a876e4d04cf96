"""What tells one problem from another, as plain JSON values. Checkpoints store these names."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from gdjax._data.source import pieces
from gdjax._problem.layout import Role
from gdjax._problem.problem import Problem
from gdjax._tracing.fingerprint import digest, portable
from gdjax._tracing.traced import traced_in

# Raise this when gdjax traces the same problem differently, or older checkpoints would be refused.
_TRACING = 3

# What a message calls the facts that are not named after an argument.
_FACT_TITLES = {
    "rows": "the number of rows",
    "validation_rows": "the number of validation rows",
    "projects": "whether there is a project function",
    "iterable": "whether data is an iterable",
    "history": "the list of the history's columns",
    "params": "the shape of params",
    "carried": "the list of the leaves of params that are state",
    "state": "the shape of the model's state",
    "optimizer_state": "the optimizer's state",
}


def facts(problem: Problem) -> dict[str, Any]:
    """What all saved work must share with its problem. They cost nothing to find."""
    task, arguments = problem.task, problem.arguments
    no_runs = problem.layout.as_given([leaf[:0] for leaf in problem.starts.params])
    is_fed = task.batching.is_fed
    return {
        "iterable": is_fed,
        "rows": None if is_fed else task.batching.rows or None,
        "validation_rows": task.validation and task.validation.rows,
        "batch_size": None if is_fed else task.batching.size or None,
        "shuffle": task.batching.shuffle,
        "gtol": arguments.gtol,
        "patience": arguments.patience,
        "min_delta": arguments.min_delta,
        "record_every": arguments.record_every,
        "trajectory": arguments.trajectory,
        "metrics": list(arguments.metrics),
        "history": list(problem.history_names),
        "projects": arguments.project is not None,
        "params": [[leaf.dtype.name, *leaf.shape[1:]] for leaf in no_runs],
        "carried": problem.layout.positions(Role.CARRIED),
        "state": [[leaf.dtype.name, *leaf.shape[1:]] for leaf in problem.starts.state],
        "optimizer_state": list(task.optimizer.traits.state_kinds),
    }


def real_rows(problem: Problem) -> dict[str, np.ndarray]:
    """For each run, what `facts` would say were its data not padded."""
    sets = {
        "rows": (problem.sources, problem.settings.dataset),
        "validation_rows": (problem.validation_sources, problem.settings.validation_set),
    }
    return {
        fact: np.array([source.real_rows for source in sources])[index]
        for fact, (sources, index) in sets.items()
        if sources and sources[0].is_padded
    }


def digests(problem: Problem, *, prunes: bool) -> dict[str, Any]:
    """What a checkpoint must share too, as it may be found by accident. It reads all the data."""
    is_fed, starts = problem.task.batching.is_fed, problem.starts
    sources = *(() if is_fed else problem.sources), *problem.validation_sources
    dense = (piece for x in sources for array in x.arrays for _, piece in pieces(array))
    matrices = (matrix for source in sources for matrix in source.matrices.values())
    entries = (array for x in matrices for array in (x.data, x.indices.astype(np.int32)))
    functions = traced_in(problem.task)
    code = json.dumps(portable(tuple(function.key for function in functions))).encode()
    return {
        "start": digest(
            jax.tree.leaves(starts._replace(params=problem.layout.as_given(starts.params)))
        ),
        "data": digest(itertools.chain(dense, entries)),
        "captured": digest(array for function in functions for array in function.captured),
        "code": digest([np.frombuffer(code, np.uint8)]),
        "traced_by": f"jax {jax.__version__}, optax {optax.__version__}, gdjax {_TRACING}",
        # Pruning happens at shares of the budget, so a pruned sweep cannot be extended.
        "pruned_budget": problem.steps if prunes else None,
        "auto": problem.auto,
        "batch": [list(x.shape) for x in problem.sources[0].arrays] if is_fed else None,
    }


def refuse_other_facts(name: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for fact, value in now.items():
        if then[fact] != value:
            raise _changed(name, _FACT_TITLES.get(fact, fact), then[fact], value)


def refuse_other_digests(name: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    reasons = {
        "start": "its start differs",
        "data": "its data differ",
        "pruned_budget": "it differs in prune, or in the budget of a pruned sweep",
    }
    if now["auto"] and not then["auto"]:
        raise mismatch(name, "its learning rate was given, and is now 'auto'")
    # Other versions trace the same function differently. Then its saved loss has to vouch for it.
    # So does a first batch of another shape.
    if (then["traced_by"], then["batch"]) == (now["traced_by"], now["batch"]):
        reasons["code"] = "its loss, optimizer, schedule, projection or metrics differ"
        reasons["captured"] = "an array that its loss reads differs"
    for key, reason in reasons.items():
        if then[key] != now[key]:
            raise mismatch(name, reason)


def refuse_differences(name: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Among the arrays that both have."""
    for what in now:
        if what in then and not np.array_equal(then[what], now[what]):
            raise _changed(name, what, then[what], now[what])


def _changed(name: str, what: str, then: Any, now: Any) -> ValueError:
    return mismatch(name, f"{what} was {then!s:.80} and is now {now!s:.80}")


def mismatch(name: str, difference: str) -> ValueError:
    return ValueError(
        f"{name} belongs to another problem: {difference}. Nothing was changed. Repeat the earlier "
        "arguments to carry on, or leave it out to start a new run."
    )
