"""Gives a user's loss or metric, whatever its signature, the one that the core calls."""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gdjax._core.state import Start
from gdjax._core.task import ByShape, Context, Output
from gdjax._data.data import Data
from gdjax._data.sparse import resized
from gdjax._problem import returned, signature
from gdjax._problem.guards.broadcast import refuse_accidental_broadcast
from gdjax._problem.layout import Layout, Role
from gdjax._tracing import keys
from gdjax._tracing.traced import Traced, batch_key, float_shape, rows_in, trace
from gdjax._types import Function, Leaves, PyTree


@dataclasses.dataclass
class Findings:
    """What tracing a function has shown so far. Each trace of an `Objective` adds to its own."""

    logs: list[str] = dataclasses.field(default_factory=list)  # their names
    changed: set[int] = dataclasses.field(default_factory=set)  # leaves of `params`, in place
    next_state: Leaves = dataclasses.field(default_factory=list)  # its shapes, after a step
    traces: dict[Hashable, Traced] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A function of `(params, batch, context)` that returns an `Output`."""

    name: str
    function: Function
    layout: Layout
    shapes: Start  # of one run
    data: Data | None
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # keywords, compiled in
    varying: tuple[str, ...] = ()  # keywords that each run sets to a float
    ignored: frozenset[str] = frozenset()  # those of them that the function is not given
    is_trained_on: bool = False  # whether steps call it, and not only scores
    findings: Findings = dataclasses.field(default_factory=Findings)

    @functools.cached_property
    def open_parameters(self) -> dict[str, inspect.Parameter]:
        return signature.open_parameters(self.function, self._data_arguments)

    @functools.cached_property
    def filled(self) -> set[str]:
        """The parameters that get their values from gdjax, by name."""
        absent = {"state": self.layout.state is None, "mask": self.data is None}
        names = signature.filled_by_name(self.function, self._data_arguments)
        return {name for name in names if not absent.get(name)} - {*self.fixed, *self.varying}

    @property
    def _data_arguments(self) -> int:
        return len(self.data.arguments(self.data.row_shapes)) if self.data else 0

    def scorer(
        self, name: str, function: Function, data: Data | None, swept: Collection[str]
    ) -> Objective:
        """A score for this loss's runs. `swept` are the keywords of the loss that a grid sets."""
        scorer = Objective(name, function, self.layout, self.shapes, data)
        unfixed = set(swept) - signature.fixed_by_partial(function)
        shared = scorer.open_parameters.keys() & unfixed
        # One that takes **keywords may hand them to a function that has a default.
        forwards = any(p.kind is p.VAR_KEYWORD for p in scorer.open_parameters.values())
        for keyword in sorted(unfixed if forwards else shared):
            parameter = scorer.open_parameters.get(keyword, self.open_parameters[keyword])
            if keyword not in shared or parameter.default is not parameter.empty:
                default = "..." if parameter.default is parameter.empty else repr(parameter.default)
                called = getattr(function, "__name__", "f").replace("<lambda>", "f")
                raise ValueError(
                    f"The grid sets {keyword}, but {name} would score every run at its default, "
                    f"{keyword}={default}. Say which is meant. For each run's value, give it no "
                    f"default: lambda params, *data, {keyword}: {called}(params, *data, {keyword}="
                    f"{keyword}). For one value, as when {keyword} is a penalty: "
                    f"functools.partial({called}, {keyword}={default})."
                )
        # A run of a list may leave a keyword to the loss's default.
        fixed = {
            keyword: self.fixed.get(keyword, self.open_parameters[keyword].default)
            for keyword in sorted(shared.difference(self.varying))
        }
        ignored = frozenset(self.varying) - shared
        return dataclasses.replace(scorer, fixed=fixed, varying=self.varying, ignored=ignored)

    def __call__(
        self, params: Leaves, batch: Leaves, context: Context, *, training: bool = False
    ) -> Output:
        layout = self.layout
        tree = layout.rebuild(layout.as_given(params), context.state or None)
        arguments = tree, *(self.data.arguments(batch) if self.data else ())
        keywords, before = self._keywords(batch, context, training), layout.leaves_now(tree)
        try:
            result = self.function(*arguments, **keywords)
        except (TypeError, ValueError, IndexError) as error:
            self._refuse_signature(arguments, keywords)
            error.add_note(self._describe_call(params, batch))
            raise

        if self.is_trained_on:
            parts = returned.for_loss(result, has_state=layout.state is not None)
        else:
            # A new copy, since an Equinox state cannot be read once it has been updated.
            given = layout.rebuild_state(context.state) if "state" in self.filled else None
            parts = returned.for_score(result, given)
        value = returned.one_number(self.name, parts.value, has_data=self.data is not None)
        state, rewritten = context.state, {}
        if training:
            changed = self._changed_in_place(tree, before)
            state = self._next_state([changed.get(i, x) for i, x in enumerate(before)], parts.state)
            # An `nnx.Param` goes on from its new value, as it does under `nnx.Optimizer`.
            rewritten = {
                number: jnp.asarray(changed[position], params[number].dtype)
                for number, position in enumerate(layout.positions(Role.TRAINED))
                if position in changed and position in layout.declared
            }
        logs, names = returned.logs(self.name, parts), self.findings.logs
        names += [name for name in logs if name not in names]
        # A log may exist only in steps, or only in scores.
        values = [jnp.asarray(logs.get(name, jnp.nan), value.dtype) for name in names]
        return Output(value, state, values, rewritten)

    def trace_for(self, sizes: Collection[int], *, training: bool = False) -> ByShape:
        """For batches of these row counts, or [0] without data."""
        batches = (
            [x for rows in sizes for x in self.data.shapes_for_loss(rows)] if self.data else [[]]
        )
        return {batch_key(batch): self.trace(batch, training=training) for batch in batches}

    def trace(self, batch: Leaves, *, training: bool = False) -> Traced:
        """For batches of these shapes."""
        # Unless the loss can tell a score from a step, one trace serves for both.
        training |= self.is_trained_on and not self.filled & {"key", "training"}
        findings, shape = self.findings, batch_key(batch)
        if traced := findings.traces.get((shape, training, len(findings.logs))):
            return traced
        context = Context(
            keywords={name: float_shape() for name in self.varying},
            state=self.shapes.state,
            step=jax.ShapeDtypeStruct((), jnp.int32) if "step" in self.filled else None,
        )
        if training and "key" in self.filled:
            # A fresh function, or JAX would remember the shape under another generator.
            context = context._replace(key=jax.eval_shape(lambda: jax.random.key(0)))

        def trace_with(rows: int) -> Traced:
            call = functools.partial(self, training=training)
            return trace(self.name, call, self.shapes.params, resized(batch, rows), context)

        traced = trace_with(rows_in(batch))
        refuse_accidental_broadcast(self.name, traced, rows_in(batch), trace_with)
        findings.traces[shape, training, len(findings.logs)] = traced
        return traced

    def _keywords(self, batch: Leaves, context: Context, training: bool) -> dict[str, Any]:
        given = {**self.fixed, **context.keywords}
        keywords = {name: value for name, value in given.items() if name not in self.ignored}
        if "training" in self.filled:
            keywords["training"] = training
        if "state" in self.filled:
            keywords["state"] = self.layout.rebuild_state(context.state)
        if "step" in self.filled:
            keywords["step"] = context.step
        if "mask" in self.filled and self.data:
            keywords["mask"] = self.data.mask(batch)
        # In a score, an optional key is left out, and a required one is fixed.
        if "key" in self.filled and (
            training or signature.is_required(self.open_parameters["key"])
        ):
            keywords["key"] = context.key if training else jax.random.key(0)
        return keywords

    def _changed_in_place(self, tree: PyTree, before: Leaves) -> dict[int, Any]:
        """The new leaves of `tree`, by position."""
        after = self.layout.leaves_now(tree)
        changed = {i: x for i, x in enumerate(after) if x is not before[i] and x is not None}
        if changed:  # Some pytrees make new leaves whenever they are read.
            again = self.layout.leaves_now(tree)
            self.findings.changed |= {i for i in changed if again[i] is after[i]}
        return changed

    def _next_state(self, leaves_of_params: Leaves, state: PyTree) -> Leaves:
        layout, is_first = self.layout, not self.findings.traces
        leaves = [leaves_of_params[position] for position in layout.positions(Role.CARRIED)]
        leaves += returned.state_leaves(layout.state, state) if layout.state else []
        arrays = (keys.unwrapped(jnp.asarray(leaf)) for leaf in leaves)
        pairs = list(zip(arrays, self.shapes.state, strict=True))
        for number, (new, old) in enumerate(pairs):
            # A plain 0 may turn out to stand for an array of zeros.
            if new.shape != old.shape and (old.shape or not is_first):
                raise ValueError(
                    f"The loss must keep the shapes of its state, whatever the batch, but it "
                    f"changes {layout.state_names[number]} from {old.shape} to {new.shape}."
                )
        if is_first:
            self.findings.next_state = [
                jax.ShapeDtypeStruct(new.shape, jnp.result_type(old.dtype, new))
                for new, old in pairs
            ]
        return [jax.lax.convert_element_type(new, old.dtype) for new, old in pairs]

    def _describe_call(self, params: Leaves, batch: Leaves) -> str:
        shapes = [f"{name} {x.shape}" for name, x in zip(self.layout.names, params, strict=True)]
        text = f"{self.name} was called with {textwrap.shorten(', '.join(shapes), 200)}"
        if not (batch and self.data):
            return f"{text}."
        if self.data.matrices:
            hint = "Sparse rows arrive as a BCOO, which takes X @ w but no jax.numpy function."
        elif isinstance(self.data.arguments(batch)[0], list):
            hint = "A list is one pytree of data; if it holds batches, pass iter(...) of it."
        else:
            hint = (
                "A DataFrame arrives as one plain array; pass dict(df) to read its columns by name."
            )
        return f"{text}, and data of shapes {', '.join(str(x.shape) for x in batch)}. {hint}"

    def _refuse_signature(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        try:
            signature.signature(self.function).bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(
                f"{self.name} is called with the parameters and {len(arguments) - 1} data "
                f"argument(s), but it takes ({', '.join(signature.parameters_of(self.function))}): "
                f"{error}. A tuple such as data=(X, y) gives one argument for each array; any "
                "other data is one argument. After the data, key, training, step and mask are "
                "filled by name, and so is state if state= is given."
            ) from None
