"""PRNG keys travel as plain integers, which the host can stack, slice and save."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gdjax._types import Leaves


def key_type(array: Any) -> Any:
    """Its dtype if it holds keys, or else None."""
    return array.dtype if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else None


def unwrapped(array: Any) -> Any:
    return array if key_type(array) is None else jax.random.key_data(array)


def wrapped(arrays: Leaves, key_types: Sequence[Any]) -> Leaves:
    pairs = zip(arrays, key_types, strict=True)
    return [x if kind is None else jax.random.wrap_key_data(x, dtype=kind) for x, kind in pairs]
