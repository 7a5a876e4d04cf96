"""What a Flax NNX module says about its own leaves. Flax is never imported here."""

import enum
import sys
from typing import Any, NamedTuple

import jax

from gdjax._types import PyTree


class Kind(enum.Enum):
    PARAM = enum.auto()
    VARIABLE = enum.auto()  # any other, such as BatchNorm's statistics or dropout's key
    ATTRIBUTE = enum.auto()  # a bare array in a module, which NNX does not train
    REPEAT = enum.auto()  # of a variable that the module holds in two places
    OUTSIDE = enum.auto()  # of any module


class Ties(NamedTuple):
    """As a pytree, a module that holds one variable twice falls apart into two."""

    first: tuple[int, ...]  # for each variable or bare leaf, where it first occurs

    def tie(self, tree: PyTree) -> PyTree:
        nodes, structure = jax.tree.flatten(tree, _is_variable)
        return jax.tree.unflatten(structure, [nodes[position] for position in self.first])


def read(params: PyTree) -> tuple[list[Kind], Ties | None] | None:
    """The kind of each leaf, or None unless there is an `nnx.Param` among them."""
    if not (nnx := sys.modules.get("flax.nnx")):
        return None
    parts = jax.tree.leaves(params, lambda node: isinstance(node, nnx.Module | nnx.Variable))
    nodes = [(node, part) for part in parts for node in jax.tree.leaves(part, _is_variable)]
    kinds, first, seen = [], [], dict[int, int]()
    for position, (node, part) in enumerate(nodes):
        first.append(seen.setdefault(id(node), position) if _is_variable(node) else position)
        if first[-1] != position:
            kind = Kind.REPEAT
        elif _is_variable(node):
            kind = Kind.PARAM if isinstance(node, nnx.Param) else Kind.VARIABLE
        else:
            kind = Kind.OUTSIDE if node is part else Kind.ATTRIBUTE
        kinds += [kind] * len(jax.tree.leaves(node))
    if Kind.PARAM not in kinds:
        return None
    return kinds, Ties(tuple(first)) if Kind.REPEAT in kinds else None


class ParamState(NamedTuple):
    """A module's parameters as `nnx.Optimizer` gives them to optax, whose masks go by path."""

    structure: Any
    order: tuple[int, ...]  # for each of its leaves, which of the trained arrays it is

    @classmethod
    def of(cls, numbered: PyTree) -> ParamState | None:
        """`numbered` has each trained array's number in its place. None unless it is a module."""
        nnx = sys.modules["flax.nnx"]
        if not isinstance(numbered, nnx.Module):
            return None
        order, structure = jax.tree.flatten(nnx.as_pure(nnx.state(numbered, nnx.Param)))
        return cls(structure, tuple(order))


def _is_variable(node: Any) -> bool:
    return isinstance(node, sys.modules["flax.nnx"].Variable)
