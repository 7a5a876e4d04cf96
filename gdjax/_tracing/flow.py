"""Carries a fact about each value through a traced program, into the programs that it calls."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

# An equation's number, after those of the calls that lead to it. Inner programs can be shared.
Place = tuple[int, ...]

# These call one program with their operands, and return its results.
CALLS = frozenset({"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"})


def opened(program: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """An inner program, and the arrays that it captured."""
    return (
        (program.jaxpr, program.consts) if isinstance(program, core.ClosedJaxpr) else (program, ())
    )


def inner_programs(eqn: core.JaxprEqn) -> list[tuple[core.Jaxpr, Sequence[Any]]]:
    values = jax.tree.leaves(dict(eqn.params), is_leaf=lambda x: not isinstance(x, dict | tuple))
    return [opened(x) for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def scan_parts(eqn: Any) -> tuple[slice, slice, slice]:
    """Where a scan's constants, carry and scanned arrays are among its operands."""

    def unscanned(outer: Any, inner: Any) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    body, _ = opened(eqn.params["jaxpr"])
    both, carried = unscanned(eqn.invars, body.invars), unscanned(eqn.outvars, body.outvars)
    return slice(both - carried), slice(both - carried, both), slice(both, None)


class Flow[Fact]:
    """None stands for a value of which nothing is known."""

    def __init__(self) -> None:
        self._within: list[core.JaxprEqn] = []  # the present equation, after the calls around it

    @property
    def line(self) -> str:
        """The line of the user's code that the present equation comes from."""
        lines = (source_info_util.summarize(eqn.source_info) for eqn in reversed(self._within))
        return next(filter(None, lines), "an unknown line")

    def constant(self, value: Any, *, captured: bool) -> Fact | None:
        """The fact about a number in the code, or about an array that it captured."""
        raise NotImplementedError

    def apply(self, eqn: Any, operands: list[Fact | None], place: Place) -> Fact | None:
        """The fact about each result of an equation."""
        raise NotImplementedError

    def enters(self, eqn: Any) -> bool:
        """Whether to follow the facts into this call, rather than `apply` it whole."""
        return True

    def follow(
        self,
        jaxpr: core.Jaxpr,
        captured: Sequence[Any],
        inputs: Sequence[Fact | None],
        place: Place = (),
    ) -> list[Fact | None]:
        constants = (self.constant(array, captured=True) for array in captured)
        facts = dict(zip(jaxpr.invars, inputs, strict=False))
        facts.update(zip(jaxpr.constvars, constants, strict=False))

        def read(atom: Any) -> Fact | None:
            if isinstance(atom, core.Literal):
                return self.constant(atom.val, captured=False)
            return facts.get(atom)

        for number, eqn in enumerate(jaxpr.eqns):
            self._within.append(eqn)
            results = self._results(eqn, list(map(read, eqn.invars)), (*place, number))
            self._within.pop()
            facts.update(zip(eqn.outvars, results, strict=False))
        return list(map(read, jaxpr.outvars))

    def _results(self, eqn: Any, operands: list[Fact | None], place: Place) -> list[Fact | None]:
        name = eqn.primitive.name
        if name in CALLS and self.enters(eqn):
            return self.follow(*inner_programs(eqn)[0], operands, place)
        if name == "scan":
            constants, carry, scanned = scan_parts(eqn)
            unknown: list[Fact | None] = [None] * len(operands[carry])
            inputs = [*operands[constants], *unknown, *operands[scanned]]
            return [*unknown, *self.follow(*inner_programs(eqn)[0], inputs, place)[len(unknown) :]]
        if name in ("cond", "while"):
            for number, program in enumerate(inner_programs(eqn)):
                self.follow(*program, operands[1:] if name == "cond" else [], (*place, number))
        return [self.apply(eqn, operands, place)] * len(eqn.outvars)
