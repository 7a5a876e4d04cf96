"""Reads which arguments a user's function takes."""

import annotationlib
import functools
import inspect
from collections.abc import Mapping

from gdjax._types import Function

# gdjax fills these by name: the first wherever they occur, and the others if they have no default.
_ALWAYS_FILLED, _FILLED_IF_REQUIRED = ("key", "training", "state"), ("step", "mask")


def signature(function: Function) -> inspect.Signature:
    # An annotation may name a type that is imported only for a type checker.
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    try:
        return signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return {}


def fixed_by_partial(function: Function) -> set[str]:
    function = inspect.unwrap(function, stop=lambda inner: isinstance(inner, functools.partial))
    if not isinstance(function, functools.partial):
        return set()
    return function.keywords.keys() | fixed_by_partial(function.func)


def open_parameters(function: Function, data_arguments: int) -> dict[str, inspect.Parameter]:
    """Those that the parameters and the data, which arrive by position, do not fill."""
    parameters = parameters_of(function)
    by_position = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    taken = by_position[: 1 + data_arguments]
    return {name: parameter for name, parameter in parameters.items() if name not in taken}


def filled_by_name(function: Function, data_arguments: int) -> set[str]:
    names = {
        name
        for name, parameter in open_parameters(function, data_arguments).items()
        if name in _ALWAYS_FILLED or (name in _FILLED_IF_REQUIRED and is_required(parameter))
    }
    return names - fixed_by_partial(function)


def takes_several_arrays(function: Function) -> bool:
    """Whether it wants a batch's arrays as an argument each, rather than the batch as one."""
    return any(
        is_required(parameter) and parameter.kind <= parameter.VAR_POSITIONAL
        for name, parameter in open_parameters(function, 1).items()
        if name not in _ALWAYS_FILLED + _FILLED_IF_REQUIRED
    )


def is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty
