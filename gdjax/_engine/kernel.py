"""Small loops as one CPU kernel, which saves a call for each operation in each step.

`can_hold` says which programs are plain enough. From JAX 0.12, XLA makes such a kernel itself;
before, `while_loop` has to ask for it.
"""

import functools
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from gdjax._problem.fingerprint import equations
from gdjax._types import Function

IS_AUTOMATIC = jax.__version_info__ >= (0, 12)

# Such a kernel cannot hold a scatter, a sort or a call to a library.
_PLAIN_OPERATIONS = frozenset(
    """
    abs add add_any and broadcast_in_dim concatenate cond convert_element_type cos custom_jvp_call
    div dot_general dynamic_slice dynamic_update_slice eq exp expm1 ge gt integer_pow iota is_finite
    jit le log log1p logistic lt max min mul ne neg not or pad pow reduce_and reduce_max reduce_min
    reduce_sum rem reshape rsqrt select_n sign sin slice split sqrt square squeeze stack
    stop_gradient sub tanh transpose unstack while
    """.split()  # noqa: SIM905
)


def can_hold(jaxpr: core.Jaxpr) -> bool:
    return all(map(_is_plain, equations(jaxpr)))


def _is_plain(eqn: Any) -> bool:
    shapes = [getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)]
    if any(0 in shape for shape in shapes):  # XLA would leave an empty argument unused.
        return False
    if eqn.primitive.name == "dot_general":  # The kernel's own matrix products are slow.
        return any(sum(n > 1 for n in shape) < 2 for shape in shapes)
    return eqn.primitive.name in _PLAIN_OPERATIONS


def while_loop(condition: Function, body: Function, carry: Any) -> Any:
    """`jax.lax.while_loop`, as one kernel if its operations allow."""
    traced, shapes = jax.make_jaxpr(
        lambda start: jax.lax.while_loop(condition, body, start), return_shape=True
    )(carry)
    loop: Function = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    if can_hold(traced.jaxpr):
        loop = _as_kernel(loop)
    results = loop(traced.consts, *jax.tree.leaves(carry))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _as_kernel(function: Function) -> Function:
    # XLA aborts the process if a kernel has an unused argument. So the kernel returns them all,
    # and the barriers stop JAX from dropping those results again.
    def unmarked(*arguments: Any) -> Any:
        with set_xla_metadata(xla_cpu_small_call="false", inlineable="true"):
            return jax.lax.optimization_barrier((function(*arguments), arguments))

    def marked(*arguments: Any) -> Any:
        with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
            results = jax.jit(unmarked)(*arguments)
        return jax.lax.optimization_barrier(results)[0]

    return marked
