"""Gives a user's loss or metric, whatever its signature, the one that the core calls."""

import annotationlib
import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gdjax._core.task import Context
from gdjax._data.data import Data
from gdjax._problem.guards.broadcast import refuse_accidental_broadcast
from gdjax._problem.params import Layout
from gdjax._tracing.traced import Traced, float_shape, trace
from gdjax._types import Function, Leaves


def _signature(function: Function) -> inspect.Signature:
    # An annotation may name a type that is imported only for a type checker.
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    try:
        return _signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return {}


def _fixed_by_partial(function: Function) -> set[str]:
    function = inspect.unwrap(function, stop=lambda inner: isinstance(inner, functools.partial))
    if not isinstance(function, functools.partial):
        return set()
    return function.keywords.keys() | _fixed_by_partial(function.func)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A function of the parameters and a batch that returns one number."""

    name: str
    function: Function
    layout: Layout
    data: Data | None
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # keywords, compiled in
    varying: tuple[str, ...] = ()  # keywords that each run sets to a float
    ignored: frozenset[str] = frozenset()  # those of them that the function is not given

    @functools.cached_property
    def open_parameters(self) -> dict[str, inspect.Parameter]:
        """Those that the parameters and the data, which arrive by position, do not fill."""
        parameters = parameters_of(self.function)
        positional = 1 + (len(self.data.arguments(self.data.row_shapes)) if self.data else 0)
        by_position = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return {name: p for name, p in parameters.items() if name not in by_position[:positional]}

    @property
    def key_parameter(self) -> inspect.Parameter | None:
        return self.open_parameters.get("key")

    def scorer(
        self, name: str, function: Function, data: Data | None, swept: Collection[str]
    ) -> Objective:
        """A score for this loss's runs. `swept` are the keywords of the loss that a grid sets."""
        scorer = Objective(name, function, self.layout, data)
        unfixed = set(swept) - _fixed_by_partial(function)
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

    def __call__(self, params: Leaves, batch: Leaves, context: Context) -> jax.Array:
        """Without a key it scores: an optional key is left out, and a required one is fixed."""
        tree = self.layout.rebuild(self.layout.as_given(params))
        arguments = tree, *(self.data.arguments(batch) if self.data else ())
        given = {**self.fixed, **context.keywords}
        keywords = {name: value for name, value in given.items() if name not in self.ignored}
        key, wanted = context.key, self.key_parameter
        if wanted and (key is not None or wanted.default is wanted.empty):
            keywords["key"] = jax.random.key(0) if key is None else key
        try:
            value = self.function(*arguments, **keywords)
        except (TypeError, ValueError, IndexError) as error:
            self._refuse_signature(arguments, keywords)
            error.add_note(self._describe_call(params, batch))
            raise
        return self._one_number(value)

    def trace(self, params: Leaves, rows: int, *, training: bool = False) -> Traced:
        """For batches of `rows` rows, or 0 without data: `traced(params, batch, context)`."""
        keywords = {name: float_shape() for name in self.varying}
        # A fresh function, or JAX would remember the shape under another generator.
        key = jax.eval_shape(lambda: jax.random.key(0)) if training and self.key_parameter else None

        def trace_for(rows: int) -> Traced:
            batch = self.data.batch_shapes(rows) if self.data else []
            return trace(self.name, self, params, batch, Context(keywords, key))

        traced = trace_for(rows)
        refuse_accidental_broadcast(self.name, traced, rows, trace_for)
        return traced

    def _describe_call(self, params: Leaves, batch: Leaves) -> str:
        shapes = [f"{name} {x.shape}" for name, x in zip(self.layout.names, params, strict=True)]
        text = f"{self.name} was called with {textwrap.shorten(', '.join(shapes), 200)}"
        if not batch:
            return f"{text}."
        return (
            f"{text}, and data of shapes {', '.join(str(x.shape) for x in batch)}. A DataFrame "
            "arrives as one plain array; pass dict(df) to read its columns by name."
        )

    def _refuse_signature(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        try:
            _signature(self.function).bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(
                f"{self.name} is called with the parameters and {len(arguments) - 1} data "
                f"argument(s), but it takes ({', '.join(parameters_of(self.function))}): {error}. "
                "A tuple such as data=(X, y) gives one argument for each array; any other data "
                "is one argument. A PRNG key goes to a parameter named key."
            ) from None

    def _one_number(self, value: Any) -> jax.Array:
        if value is None:
            raise TypeError(f"{self.name} returned None. Add a `return` that gives one number.")
        if not (hasattr(value, "shape") or isinstance(value, int | float | complex)):
            raise TypeError(
                f"{self.name} must return one scalar, but returned a {type(value).__name__}. "
                "Put other scores in metrics={name: function}."
            )
        value = jnp.asarray(value)
        if value.size != 1 or (value.ndim and self.data):
            raise ValueError(
                f"{self.name} must return a scalar, but returned shape {value.shape}. Reduce it "
                "with jnp.mean or jnp.sum."
            )
        if jnp.iscomplexobj(value):
            raise TypeError(
                f"{self.name} must return a real scalar, but returned {value.dtype}. Use "
                "jnp.abs(error) ** 2."
            )
        if self.name == "loss" and not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(
                f"loss must return a float, but returned {value.dtype}, which has no gradient."
            )
        # Half precision could not add up an epoch's losses.
        dtype = value.dtype if value.dtype == jnp.float64 else jnp.float32
        return jax.lax.convert_element_type(value.reshape(()) if value.ndim else value, dtype)
