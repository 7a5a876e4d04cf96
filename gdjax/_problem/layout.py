"""Where the arrays that a run holds sit in the user's pytrees."""

import dataclasses
import enum
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from gdjax._core.state import Ending
from gdjax._problem.nnx import ParamState, Ties
from gdjax._tracing import keys
from gdjax._types import Leaves, PyTree


class Role(enum.Enum):
    TRAINED = enum.auto()
    CARRIED = enum.auto()  # the loss changes it, and the next step gets the new value
    FIXED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Layout:
    """That of `params`. A run's state is their carried leaves, and then those of `state`."""

    structure: Any
    roles: tuple[Role, ...]  # one for each leaf
    given: tuple[Any, ...]  # the leaves as they came, with None for those that are trained
    key_types: tuple[Any, ...] = ()  # of the carried leaves
    dtypes: tuple[np.dtype, ...] = ()  # of the trained arrays as given, if any was widened
    declared: frozenset[int] = frozenset()  # the leaves whose role their library has set
    ties: Ties | None = None
    param_state: ParamState | None = None
    state: Layout | None = None  # that of the `state` argument

    def positions(self, role: Role) -> list[int]:
        return [position for position, own in enumerate(self.roles) if own is role]

    def as_given(self, trained: Leaves) -> Leaves:
        """In the types that the loss sees and the result has."""
        if not self.dtypes:
            return trained
        with np.errstate(over="ignore"):
            return [leaf.astype(dtype) for leaf, dtype in zip(trained, self.dtypes, strict=True)]

    def ending_as_given(self, ending: Ending) -> Ending:
        trajectory = ending.records.trajectory
        records = ending.records._replace(trajectory=trajectory and self.as_given(trajectory))
        return ending._replace(params=self.as_given(ending.params), records=records)

    def rebuild(self, trained: Leaves, state: Leaves | None = None) -> PyTree:
        """Without a run's `state`, the carried leaves are those of the start."""
        leaves = dict(enumerate(self.given))
        leaves.update(zip(self.positions(Role.TRAINED), trained, strict=True))
        if state is not None:
            carried = keys.wrapped(state[: len(self.key_types)], self.key_types)
            leaves.update(zip(self.positions(Role.CARRIED), carried, strict=True))
        tree = self.structure.unflatten(leaves.values())
        return self.ties.tie(tree) if self.ties else tree

    def rebuild_state(self, state: Leaves) -> PyTree:
        return self.state and self.state.rebuild([], state[len(self.key_types) :])

    def without_state(self) -> Layout:
        """It forgets the values that the carried leaves began with."""
        pairs = zip(self.given, self.roles, strict=True)
        given = tuple(None if role is Role.CARRIED else leaf for leaf, role in pairs)
        state = self.state and self.state.without_state()
        return dataclasses.replace(self, given=given, state=state)

    def trained_only(self, trained: Leaves) -> PyTree:
        """With None for the other leaves."""
        arrays = iter(trained)
        leaves = (next(arrays) if role is Role.TRAINED else None for role in self.roles)
        return self.structure.unflatten(leaves)

    def for_optax(self, trained: Leaves) -> PyTree:
        if not self.param_state:
            return self.trained_only(trained)
        return self.param_state.structure.unflatten(trained[i] for i in self.param_state.order)

    def from_optax(self, tree: PyTree) -> Leaves:
        leaves = jax.tree.leaves(tree)
        return (
            [leaves[i] for i in np.argsort(self.param_state.order)] if self.param_state else leaves
        )

    def select(self, tree: PyTree, role: Role = Role.TRAINED) -> Leaves:
        """The entries of a pytree of this structure that match the leaves with this role."""
        leaves = self.structure.flatten_up_to(tree)
        return [leaves[position] for position in self.positions(role)]

    def leaves_now(self, tree: PyTree) -> Leaves:
        """Of a pytree that `rebuild` made, and that may since have changed in place."""
        leaves, structure = jax.tree.flatten(tree)
        if structure == self.structure:
            return leaves
        # A module's mode is part of its structure, and it may have gained or lost a leaf.
        return list(map(dict(jax.tree.leaves_with_path(tree)).get, self.paths))

    @property
    def paths(self) -> list[Any]:
        tree = self.structure.unflatten([0] * len(self.roles))
        return [path for path, _ in jax.tree.leaves_with_path(tree)]

    @property
    def names(self) -> list[str]:
        """How a user would reach each trained array, such as `params['w']`."""
        return self._names("params", Role.TRAINED)

    @property
    def state_names(self) -> list[str]:
        of_state = self.state._names("state", Role.CARRIED) if self.state else []
        return self._names("params", Role.CARRIED) + of_state

    @property
    def key(self) -> Hashable:
        """Equal for starts that differ only in what a run holds."""
        fixed = tuple(identity(self.given[position]) for position in self.positions(Role.FIXED))
        return self.structure, self.roles, fixed, self.key_types, self.dtypes, self.ties

    def _names(self, root: str, role: Role) -> list[str]:
        paths = self.paths
        return [root + jax.tree_util.keystr(paths[position]) for position in self.positions(role)]


def refuse_moved(owner: str, then: Sequence[str], now: Sequence[str]) -> None:
    """Arrays are matched by position. A new name may be a library's doing, but not a new place."""
    places = {name: position for position, name in enumerate(then)}
    for position, name in enumerate(now):
        if places.get(name, position) != position:
            raise ValueError(
                f"{owner} has other keys, so {name} would get another array's values. It has "
                f"{', '.join(then):.200}."
            )


def identity(value: Any) -> Hashable:
    """Plain values are the same when equal; anything else only when it is the same object."""
    is_plain = isinstance(value, float | int | str | numbers.Number | None)
    return (type(value).__name__, value) if is_plain else id(value)
