"""Finds the parameters to which a loss gives no gradient at all."""

from typing import Any

import jax
from jax.extend import core

from gdjax._cache import Cache
from gdjax._tracing.traced import Traced

_KEEP_ZEROS = frozenset({"broadcast_in_dim", "convert_element_type", "reshape"})

_found: Cache[tuple[bool, ...]] = Cache(256)


def have_gradients(loss: Traced) -> tuple[bool, ...]:
    """For each array of parameters, whether the loss gives it a gradient. Refuses if none has."""
    found = _found.get((loss.key, len(loss.arguments[0])), lambda: _trace(loss))
    if not any(found):
        raise ValueError(
            "The loss has no gradient in any parameter, so descent cannot move. A comparison, "
            "argmax, rounding, astype(int) and stop_gradient all pass on none. Train on a smooth "
            "loss, such as cross-entropy, and put a score such as accuracy in metrics."
        )
    return found


def _trace(loss: Traced) -> tuple[bool, ...]:
    def gradient(*arguments: Any) -> Any:
        return jax.grad(lambda params: loss(params, *arguments[1:])[0])(arguments[0])

    jaxpr = jax.make_jaxpr(gradient)(*loss.arguments).jaxpr
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def is_zero(atom: Any) -> bool:
        if isinstance(atom, core.Literal):
            return bool(atom.val == 0)
        maker = makers.get(atom)
        return bool(maker and maker.primitive.name in _KEEP_ZEROS and is_zero(maker.invars[0]))

    return tuple(not is_zero(atom) for atom in jaxpr.outvars)
