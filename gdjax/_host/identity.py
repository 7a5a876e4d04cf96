"""What tells one problem from another, as plain JSON values. Checkpoints store these names."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from gdjax._data.source import pieces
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
    "params": "the shape of params",
    "optimizer_state": "the optimizer's state",
}


def facts(problem: Problem) -> dict[str, Any]:
    """What all saved work must share with its problem. They cost nothing to find."""
    task, arguments = problem.task, problem.arguments
    no_runs = problem.layout.as_given([leaf[:0] for leaf in problem.starts])
    return {
        "rows": task.batching.rows or None,
        "validation_rows": task.validation and task.validation.rows,
        "batch_size": task.batching.size or None,
        "shuffle": task.batching.shuffle,
        "gtol": arguments.gtol,
        "patience": arguments.patience,
        "trajectory": arguments.trajectory,
        "metrics": list(arguments.metrics),
        "projects": arguments.project is not None,
        "params": [[leaf.dtype.name, *leaf.shape[1:]] for leaf in no_runs],
        "optimizer_state": list(task.optimizer.traits.state_kinds),
    }


def digests(problem: Problem, *, prunes: bool) -> dict[str, Any]:
    """What a checkpoint must share too, as it may be found by accident. It reads all the data."""
    sources, functions = (*problem.sources, *problem.validation_sources), traced_in(problem.task)
    code = json.dumps(portable(tuple(function.key for function in functions))).encode()
    return {
        "start": digest(problem.layout.as_given(problem.starts)),
        "data": digest(x for s in sources for array in s.arrays for _, x in pieces(array)),
        "captured": digest(array for function in functions for array in function.captured),
        "code": digest([np.frombuffer(code, np.uint8)]),
        "traced_by": f"jax {jax.__version__}, optax {optax.__version__}, gdjax {_TRACING}",
        # Pruning happens at shares of the budget, so a pruned sweep cannot be extended.
        "pruned_budget": problem.steps if prunes else None,
        "auto": problem.auto,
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
    if then["traced_by"] == now["traced_by"]:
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
