"""Finds the learning-rate schedules in an optimizer, and the first step at which one goes wrong."""

import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gdjax._tracing.traced import Traced
from gdjax._types import Function

_STEPS_AT_ONCE = 512
# A schedule that ends at zero can round to just below it.
_ROUNDING = 1e-6


class Schedule(NamedTuple):
    function: Function
    period: Any  # the most steps of a run for each of the schedule's own
    any_sign: bool = False  # whether it may be negative throughout, as for scale_by_schedule

    def __call__(self, step: jax.Array) -> jax.Array:
        rate = jnp.asarray(self.function(step // self.period), jnp.float32)
        if self.any_sign:
            rate = jnp.where(
                self.function(jnp.int32(0)) + self.function(jnp.int32(1)) < 0, -rate, rate
            )
        return rate.min()


def schedules_in(optimizer: Any, learning_rate: Any) -> list[Schedule]:
    """optax keeps a schedule only in closures, so this looks through them for its names."""
    found = list(_search(optimizer.update, 1, set()))
    return found or ([Schedule(learning_rate, 1)] if _is_schedule(learning_rate) else [])


def _is_schedule(rate: Any) -> bool:
    return callable(rate) and not hasattr(rate, "update")  # A stateful one takes no step number.


def _search(node: Any, period: Any, seen: set[int]) -> Iterator[Schedule]:
    if id(node) in seen:
        return
    seen.add(id(node))
    held = _contents(node)
    period *= held.get("sync_period", 1)  # of optax.contrib.sam
    if "_every_k_schedule" in held:  # of optax.MultiSteps, where it may grow
        period *= jax.vmap(held["_every_k_schedule"])(2 ** jnp.arange(24) - 1).max()
    rate: Any = held.get("learning_rate")
    rate = getattr(rate, "schedule_fn", rate)  # optax.inject_hyperparams wraps it
    if _is_schedule(rate):
        first = int("weight_lr_power" in held)  # optax.contrib.schedule_free counts from 1
        yield Schedule(lambda count: rate(jnp.maximum(count, first)), period)
    elif (scale := held.get("step_size_fn")) and "learning_rate" not in _contents(scale):
        yield Schedule(scale, period, any_sign=True)
    for value in held.values():
        yield from _search(value, period, seen)


def _contents(node: Any) -> dict[Any, Any]:
    if isinstance(node, types.FunctionType) and is_optax(node):
        cells = zip(node.__code__.co_freevars, node.__closure__ or (), strict=True)
        return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    if isinstance(node, types.MethodType):
        return {"self": node.__self__}
    if isinstance(node, optax.MultiSteps):
        return vars(node)
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def is_optax(function: types.FunctionType) -> bool:
    # Not `__module__`, which functools.wraps copies onto a user's wrapper.
    return function.__globals__.get("__name__", "").startswith("optax.")


class BadRate(NamedTuple):
    step: Any  # past the budget if there is none
    rate: Any


def refuse_bad_rate(found: BadRate, steps: int) -> None:
    """`found` may have an entry for each of several runs."""
    for step, rate in zip(*map(np.ravel, found), strict=True):
        if 0 <= step < steps:
            raise ValueError(
                f"A learning rate must be finite and >= 0, but the schedule gives {rate:.3g} at "
                f"step {step} (counting from 0) of {steps:,}. Make it last for the whole budget, "
                "or use one of optax's, such as optax.linear_schedule, which keeps its last value."
            )


def first_bad_rate(rate: Traced, floats: Mapping[str, Any], steps: jax.Array) -> BadRate:
    """Inside compiled code: the first rate within `steps` that is negative or not finite."""

    def look(carry: Any) -> Any:
        first, _, highest = carry
        numbers = first + jnp.minimum(
            jnp.arange(_STEPS_AT_ONCE, dtype=jnp.int32), steps - 1 - first
        )
        rates = jax.vmap(lambda step: rate(step, floats)[0])(numbers)
        highest = jnp.maximum(highest, jnp.max(rates, where=jnp.isfinite(rates), initial=0))
        is_bad = ~jnp.isfinite(rates) | (rates < -_ROUNDING * highest)
        step = jnp.min(numbers, where=is_bad, initial=steps)
        return numbers[-1] + 1, BadRate(step, rates[is_bad.argmax()]), highest

    start = jnp.int32(0), BadRate(steps, jnp.float32(0)), jnp.float32(0)
    return jax.lax.while_loop(lambda c: (c[0] < steps) & (c[1].step == steps), look, start)[1]
