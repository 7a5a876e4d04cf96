"""Digests that tell one problem from another across processes, for checkpoints."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from gdjax._data.source import pieces
from gdjax._host.job import Job
from gdjax._tracing.fingerprint import digest, portable
from gdjax._tracing.traced import traced_in

# Raise this when gdjax traces the same problem differently, or older checkpoints would be refused.
_TRACING = 2


def of(job: Job, *, prunes: bool) -> dict[str, Any]:
    problem = job.problem
    sources = *problem.sources, *problem.validation_sources
    functions = traced_in(problem.task)
    return {
        "grid": digest([problem.members, *jax.tree.leaves(problem.settings)]),
        "start": digest(problem.layout.as_given(problem.starts)),
        "data": digest(x for s in sources for array in s.arrays for _, x in pieces(array)),
        "captured": digest(array for function in functions for array in function.captured),
        # Pruning happens at shares of the budget, so a pruned sweep cannot be extended.
        "pruned_budget": problem.steps if prunes else None,
        "code": digest([np.frombuffer(_code(job).encode(), np.uint8)]),
        "auto": problem.auto,
        "traced_by": f"jax {jax.__version__}, optax {optax.__version__}, gdjax {_TRACING}",
    }


def difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    reasons = {
        "grid": "its learning rate, seed or grid differs",
        "start": "its start differs",
        "data": "its data differ",
        "pruned_budget": "it differs in prune, or in the budget of a pruned sweep",
    }
    if now["auto"] and not then.get("auto", True):
        return "its learning rate was given, and is now 'auto'"
    # Other versions trace the same function differently. Then its saved loss has to vouch for it.
    if then["traced_by"] == now["traced_by"]:
        reasons["code"] = "its loss, optimizer, schedule, projection or metrics differ"
        reasons["captured"] = "an array that its loss reads differs"
    return next((reason for key, reason in reasons.items() if then[key] != now[key]), None)


def _code(job: Job) -> str:
    return portable(tuple(function.key for function in traced_in(job.problem.task)))
