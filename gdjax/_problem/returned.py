"""Reads what a user's function returned: a value, perhaps the next state, and perhaps logs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gdjax._problem.layout import Layout, Role, identity
from gdjax._types import Leaves, PyTree


class Returned(NamedTuple):
    value: Any
    state: PyTree
    logs: Any


def for_loss(result: Any, *, has_state: bool) -> Returned:
    parts = result if isinstance(result, tuple) else (result,)
    if has_state and len(parts) in (2, 3):
        return Returned(*parts, {}) if len(parts) == 2 else Returned(*parts)
    if has_state:
        raise TypeError(
            "With state=, loss must return (value, state) or (value, state, logs), but it returned "
            f"{_outline(result)}."
        )
    if isinstance(result, tuple) and not (len(parts) == 2 and _is_flat_dict(parts[1])):
        raise TypeError(
            "loss must return one scalar, or (value, logs) where logs is a dict of scalars, but it "
            f"returned {_outline(result)}. To return a model's state too, give its start as "
            "state=."
        )
    return Returned(parts[0], None, parts[1] if len(parts) == 2 else {})


def for_score(result: Any, state: PyTree) -> Returned:
    """A score may return all that a loss does, or less. `state` is what it was given."""
    if not (isinstance(result, tuple) and len(result) in (2, 3)):
        return Returned(result, None, {})
    value, *_, last = result
    is_state = state is not None and len(set(map(jax.tree.structure, (last, state)))) == 1
    return Returned(value, None, last if _is_flat_dict(last) and not is_state else {})


def one_number(name: str, value: Any, *, has_data: bool) -> jax.Array:
    if value is None:
        raise TypeError(f"{name} returned None. Add a `return` that gives one number.")
    if not (hasattr(value, "shape") or isinstance(value, int | float | complex)):
        raise TypeError(
            f"{name} must return one scalar, but returned a {type(value).__name__}. A loss gives "
            "other numbers as (value, {name: number}); other scores go in metrics={name: function}."
        )
    value = jnp.asarray(value)
    if value.size != 1 or (value.ndim and has_data):
        raise ValueError(
            f"{name} must return a scalar, but returned shape {value.shape}. Reduce it with "
            "jnp.mean or jnp.sum."
        )
    if jnp.iscomplexobj(value):
        raise TypeError(
            f"{name} must return a real scalar, but returned {value.dtype}. Use "
            "jnp.abs(error) ** 2."
        )
    if name == "loss" and not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"loss must return a float, but returned {value.dtype}, which has no gradient."
        )
    # Half precision could not add up an epoch's losses.
    dtype = value.dtype if value.dtype == jnp.float64 else jnp.float32
    return jax.lax.convert_element_type(value.reshape(()) if value.ndim else value, dtype)


def logs(name: str, returned: Returned) -> dict[str, jax.Array]:
    if not (isinstance(returned.logs, Mapping) and all(isinstance(x, str) for x in returned.logs)):
        raise TypeError(
            f"The logs that {name} returns must be a dict of scalars by name, such as "
            f"{{'accuracy': a}}, but they are {_outline(returned.logs)}."
        )
    return {
        log: one_number(f"For the log {log!r}, {name}", value, has_data=True)
        for log, value in returned.logs.items()
        if not (log == "loss" and value is returned.value)  # The history has that already.
    }


def state_leaves(layout: Layout, state: PyTree) -> Leaves:
    """`layout` is that of the `state` argument."""
    if jax.tree.structure(state) != layout.structure:
        raise TypeError(
            "loss must return a state with the structure of the one that it is given, "
            f"{layout.structure!s:.200}, but it returned {jax.tree.structure(state)!s:.200}. The "
            "order is (value, state) or (value, state, logs)."
        )
    for position, new in zip(
        layout.positions(Role.FIXED), layout.select(state, Role.FIXED), strict=True
    ):
        if identity(new) != identity(old := layout.given[position]):
            raise TypeError(
                f"Only numbers and arrays in the state can change, but the loss turns {old!r:.40} "
                f"into {new!r:.40}."
            )
    return layout.select(state, Role.CARRIED)


def _is_flat_dict(logs: Any) -> bool:
    return isinstance(logs, Mapping) and jax.tree_util.all_leaves(logs.values())


def _outline(result: Any) -> str:
    if isinstance(result, tuple):
        return f"a tuple of ({', '.join(map(_outline, result))})"
    return "an array" if hasattr(result, "shape") else f"a {type(result).__name__}"
