"""The JAX settings that a call runs under."""

import contextlib
from collections.abc import Hashable, Iterator

import jax
from jax.extend import core

# People turn these on to see whether anything compiles, so they must not make it do so.
_ONLY_REPORT = frozenset({"jax_log_compiles", "jax_explain_cache_misses", "jax_logging_level"})


def present() -> Hashable:
    """Every setting, since any may change what is traced or compiled."""
    return tuple(value for name, value in jax.config.values.items() if name not in _ONLY_REPORT)


def is_transformed() -> bool:
    """Whether this code runs inside `jit`, `vmap`, `grad` or the like."""
    with jax.core.eval_context():
        untransformed = core.get_opaque_trace_state()
    return core.get_opaque_trace_state() != untransformed


@contextlib.contextmanager
def for_call(verb: str, *, transformable: bool = False) -> Iterator[None]:
    """Refuses the settings that cannot work, and for this thread suspends those that misfire."""
    if is_transformed() and not transformable:
        raise TypeError(
            f"gd.{verb} cannot be called inside jax.jit, jax.vmap or jax.grad, as it needs the "
            "host. Call it outside. gd.minimize works inside them, and jax.vmap runs many."
        )
    if jax.config.jax_disable_jit:
        raise ValueError(
            f"gd.{verb} cannot run under jax.disable_jit, as it always compiles. To step through "
            "the loss, call jax.value_and_grad(loss)(params, *data) yourself. To see values during "
            "a run, put jax.debug.print in the loss."
        )
    with suspended():
        yield


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """gdjax looks for NaN itself, holds infinity on purpose, and places its own arrays."""
    no_mesh = contextlib.nullcontext() if is_transformed() else jax.set_mesh(None)
    with jax.debug_nans(False), jax.debug_infs(False), no_mesh:
        yield
