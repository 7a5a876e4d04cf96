"""Which programs XLA can turn into one CPU kernel, saving a call for each operation in a loop."""

from typing import Any

from jax.extend import core

from gdjax._tracing.fingerprint import equations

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
    if eqn.primitive.name == "dot_general":  # The kernel's own matrix products are slow.
        return any(sum(n > 1 for n in shape) < 2 for shape in shapes)
    return eqn.primitive.name in _PLAIN_OPERATIONS
