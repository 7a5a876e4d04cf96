"""Traces an optimizer. Those traces are what runs, so they are also what finds compiled code."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gdjax._cache import Cache
from gdjax._core.optimizer import Optimizer, StateLayout, Traits
from gdjax._core.task import ByShape
from gdjax._problem import optax_calls
from gdjax._problem.guards.gradients import have_gradients
from gdjax._problem.layout import Layout, refuse_moved
from gdjax._problem.params import as_array, for_jax
from gdjax._problem.schedules import Schedule, is_optax, schedules_in
from gdjax._tracing import jax_settings, keys
from gdjax._tracing.traced import Traced, float_shape, shape_of, trace
from gdjax._types import Leaves, OptimizerLike, PyTree

_NAME = "The optimizer or its schedule"
_MOST_WIDENINGS = 8
_CYCLE_FIELDS = ".mini_step", ".steps_since_sync"  # of optax.MultiSteps and optax.contrib.sam

_traces: Cache[Optimizer] = Cache(256)


class Choice(NamedTuple):
    """An optimizer as the user chose it."""

    source: OptimizerLike
    fixed: Mapping[str, Any]  # keywords, compiled in
    varying: tuple[str, ...]  # keywords that each run sets to a float

    def trace(
        self, layout: Layout, shapes: Leaves, losses: ByShape, *, projects: bool
    ) -> Optimizer:
        def trace_anew() -> Optimizer:
            return _Tracer(self, layout, shapes, losses, projects).trace()

        if not self._is_plain_optax() or any(loss.opaque for loss in losses.values()):
            return trace_anew()
        # Adam on a small network takes as long to trace as a thousand of its steps.
        choice = self.source, repr(self.fixed), self.varying
        params = layout.structure, layout.roles, layout.param_state, tuple(shapes)
        loss_keys = tuple((shape, loss.key) for shape, loss in losses.items())
        return _traces.get(
            (choice, params, loss_keys, projects, jax_settings.present()), trace_anew
        )

    def _is_plain_optax(self) -> bool:
        """Whether it is one of optax's own functions with plain numbers, which cannot go stale."""
        source = self.source
        is_own = (
            isinstance(source, types.FunctionType) and is_optax(source) and not source.__closure__
        )
        return is_own and all(isinstance(x, int | float | None) for x in self.fixed.values())


class _CallsLoss(Exception):
    """The optimizer has to be traced together with the loss."""


class _Tracer:
    def __init__(
        self,
        choice: Choice,
        layout: Layout,
        shapes: Leaves,
        losses: ByShape,
        projects: bool,
    ) -> None:
        self.choice, self.layout, self.shapes = choice, layout, shapes
        self.losses, self.projects = losses, projects
        self.floats = {name: float_shape() for name in choice.varying}
        self.has_gradient = have_gradients(next(iter(losses.values())))
        # Tracing finds these out.
        self.state: PyTree = None  # its shapes
        self.next_state: PyTree = None
        self.has_schedule = self.adds_raw_gradient = False

    def trace(self) -> Optimizer:
        # A state that starts as a plain 0 may turn into a float or an array, and a loop's may not.
        for _ in range(_MOST_WIDENINGS):
            init, updates = trace(_NAME, self._init, self.shapes, self.floats), self._updates()
            widened = jax.tree.map(_holding, self.state, self.next_state)
            if jax.tree.leaves(widened) == jax.tree.leaves(self.state):
                break
            self.state = widened
        else:
            raise ValueError("The optimizer's state must keep its shapes from step to step.")
        evaluation_params = lowest_rate = None
        if optax_calls.evaluates_elsewhere(self.state):
            evaluation_params = trace(_NAME, self._evaluation_params, self.shapes, self.flat_state)
        if self.has_schedule:
            step = jax.ShapeDtypeStruct((), jnp.int32)
            lowest_rate = trace(_NAME, self._lowest_rate, step, self.floats)
        entries = jax.tree.leaves_with_path(self.state)
        paths = [jax.tree_util.keystr(path) for path, _ in entries]
        in_cycle = [path.endswith(_CYCLE_FIELDS) for path in paths]
        # optax.inject_hyperparams reads its rate from its state, which an earlier run's would set.
        is_setting = [".hyperparams[" in path and bool(self.floats) for path in paths]
        is_integer = [jnp.issubdtype(x.dtype, jnp.signedinteger) for _, x in entries]
        traits = Traits(
            counters=tuple(i for i, flag in enumerate(is_integer) if flag and not in_cycle[i]),
            state_layout=self.state_layout,
            hyperparameters=tuple(i for i, flag in enumerate(is_setting) if flag),
            updates_in_cycles=any(in_cycle),
            has_gradient=self.has_gradient,
            param_shapes=tuple(self.shapes),
            state_shapes=tuple(self.flat_state),
            state_kinds=tuple(_class_names(self.structure)),
            skips_bad_batches=optax_calls.skips_bad_batches(self.state),
            adds_raw_gradient=self.adds_raw_gradient,
        )
        return Optimizer(init, updates, evaluation_params, lowest_rate, traits)

    @property
    def structure(self) -> Any:
        return jax.tree.structure(self.state)

    @property
    def state_layout(self) -> StateLayout:
        return StateLayout(self.structure, tuple(map(keys.key_type, jax.tree.leaves(self.state))))

    @property
    def flat_state(self) -> Leaves:
        shapes = jax.tree.leaves(self.state)
        return [jax.eval_shape(jax.random.key_data, x) if keys.key_type(x) else x for x in shapes]

    def _updates(self) -> dict[Any, Traced]:
        def trace_with(loss: Traced | None) -> Traced:
            inputs = (list(map(jax.typeof, loss.captured)), *loss.arguments[1:]) if loss else ()
            value: Any = next(iter(self.losses.values())).jaxpr.outvars[0].aval
            arguments = self.shapes, self.flat_state, self.floats, shape_of(value), self.shapes
            return trace(_NAME, functools.partial(self._update, loss), *arguments, inputs)

        with contextlib.suppress(_CallsLoss):
            return {None: trace_with(None)}
        return {shape: trace_with(loss) for shape, loss in self.losses.items()}

    def _build(self, floats: Mapping[str, Any]) -> Any:
        return optax_calls.build(self.choice.source, {**self.choice.fixed, **floats})

    def _schedules(self, optimizer: Any) -> list[Schedule]:
        return schedules_in(optimizer, self.choice.fixed.get("learning_rate"))

    def _init(self, params: Leaves, floats: Mapping[str, Any]) -> Leaves:
        optimizer = self._build(floats)
        state = _as_arrays(optimizer.init(self.layout.for_optax(params)))
        optax_calls.refuse_unsupported(state, projects=self.projects)
        self.has_schedule = bool(self._schedules(optimizer))
        if self.state is None:
            self.state = jax.tree.map(shape_of, state)
        return self._flatten(state)

    def _update(
        self,
        loss: Traced | None,
        params: Leaves,
        flat_state: Leaves,
        floats: Mapping[str, Any],
        value: jax.Array,
        gradient: Leaves,
        loss_inputs: tuple[Any, ...],
    ) -> tuple[Leaves, Leaves]:
        def loss_at(point: PyTree) -> jax.Array:
            if loss is None:
                raise _CallsLoss
            captured, *arguments = loss_inputs
            present = dataclasses.replace(loss, captured=captured)
            return present(self.layout.from_optax(point), *arguments)[0]

        tree, grad = self.layout.for_optax(params), self.layout.for_optax(gradient)
        state = self.state_layout.rebuild(flat_state)
        updates, state = optax_calls.update(self._build(floats), tree, state, value, grad, loss_at)
        if jax.tree.structure(state) != self.structure:
            raise ValueError(
                "The optimizer's state must keep its structure from step to step, but init gives "
                f"{self.structure!s:.200} and update {jax.tree.structure(state)!s:.200}. Start it "
                "from zeros of the later structure, such as optax.tree.zeros_like(params)."
            )
        state = _as_arrays(state)
        self.next_state = jax.tree.map(shape_of, state)
        self.adds_raw_gradient = not set(map(id, gradient)).isdisjoint(
            map(id, jax.tree.leaves(updates))
        )
        return self._moved(params, optax.apply_updates(tree, updates)), self._flatten(state)

    def _evaluation_params(self, params: Leaves, flat_state: Leaves) -> Leaves:
        tree, state = self.layout.for_optax(params), self.state_layout.rebuild(flat_state)
        return self._moved(params, optax_calls.evaluation_params(tree, state))

    def _lowest_rate(self, step: jax.Array, floats: Mapping[str, Any]) -> jax.Array:
        return jnp.stack([at(step) for at in self._schedules(self._build(floats))]).min()

    def _moved(self, params: Leaves, to: PyTree) -> Leaves:
        """An array with no gradient stays as it is: weight decay would still shrink it."""
        triples = zip(params, self.layout.from_optax(to), self.has_gradient, strict=True)
        return [new.astype(old.dtype) if moves else old for old, new, moves in triples]

    def _flatten(self, state: PyTree) -> Leaves:
        def flat(array: jax.Array, like: Any) -> jax.Array:
            if keys.key_type(array):
                return keys.unwrapped(array)
            if shape_of(array) == like or _holding(like, array) != like:
                return array  # If it does not fit, it is traced again with a wider state.
            return jnp.broadcast_to(array.astype(like.dtype), like.shape)

        return jax.tree.leaves(jax.tree.map(flat, state, self.state))


def _class_names(structure: Any) -> Iterator[str]:
    """Those of the named tuples in a state, such as ScaleByAdamState, from the outside in."""
    kind, _ = structure.node_data() or (type(None), None)
    if issubclass(kind, tuple) and kind is not tuple:
        yield kind.__name__
    for child in structure.children():
        yield from _class_names(child)


def _as_arrays(state: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), state)


def _holding(old: Any, new: Any) -> jax.ShapeDtypeStruct:
    """The shape and type that an entry of the state needs in order to hold its next value."""

    if old == new:
        return old

    def rank(array: Any) -> int:
        kinds = jnp.number, jnp.inexact, jnp.complexfloating
        return sum(jnp.issubdtype(array.dtype, kind) for kind in kinds)

    dtype = new.dtype if rank(new) > rank(old) else old.dtype
    return jax.ShapeDtypeStruct(jnp.broadcast_shapes(old.shape, new.shape), dtype)


def given_state(optimizer: Optimizer, state: PyTree) -> Leaves:
    """The `optimizer_state` argument as a flat list, if it fits this optimizer."""
    traits = optimizer.traits
    if optimizer.evaluates_elsewhere:
        raise ValueError(
            "optimizer_state cannot be used with a schedule-free or SAM optimizer: Result.params "
            "are not the parameters that it steps from. Use resume, or leave optimizer_state out."
        )
    leaves, structure = jax.tree.flatten(state)
    leaves = [as_array(keys.unwrapped(for_jax(leaf))) for leaf in leaves]
    # A plain list is how `load` gives it.
    kinds = traits.state_kinds if type(state) is list else tuple(_class_names(structure))
    shapes, wanted = [x.shape for x in leaves], [x.shape for x in traits.state_shapes]
    # What `init` gives as a plain number may grow into an array.
    fits = len(shapes) == len(wanted) and all(
        shape in (other, ()) for shape, other in zip(shapes, wanted, strict=True)
    )
    if kinds != traits.state_kinds or not fits:
        raise ValueError(
            "optimizer_state must come from the same optimizer on parameters of the same shapes, "
            f"so hold {', '.join(traits.state_kinds)} with arrays {wanted!s:.150}, but it holds "
            f"{', '.join(kinds) or type(state).__name__} with {shapes!s:.150}. A schedule adds a "
            "count to the state, so give one to both runs or to neither."
        )
    own = traits.state_layout.structure.unflatten([0] * len(wanted))
    names = (
        [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(x)]
        for x in (state, own)
    )
    if type(state) is not list:
        refuse_moved("optimizer_state", *names)
    pairs = zip(leaves, traits.state_shapes, strict=True)
    return [x.astype(like.dtype) + np.zeros(like.shape, like.dtype) for x, like in pairs]
