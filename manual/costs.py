"""What an operator costs in time and memory, read off its term at one choice of ranks.

A cost is a sum of products of extents, in which no product that another covers is kept.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from opsem.reference.calls import Call
from opsem.reference.costs import Work, Workload
from opsem.reference.patterns import in_order
from opsem.reference.ranges import equal_sizes, possible
from opsem.spec.display.printing import formula
from opsem.spec.display.statements import result_names
from opsem.spec.ranked import picks_axes, ranked
from opsem.spec.simplify import at, op, rewrite
from opsem.spec.sorts import INT
from opsem.spec.terms import FOLDS, ONE, Kind, Term, conjuncts, const, subterms, variable

_Grid = tuple[Term, ...]
"""Extents, to be multiplied."""
_SIZES = (Kind.AT, Kind.LEN)
_LONGEST = 48
"""In characters. A size with a longer formula tells a reader nothing, and gets a letter."""
_STEPS = {Kind.MAX: "the most steps that an inner loop takes", Kind.SUM: "the steps that an inner loop takes in all"}


@dataclass(frozen=True)
class Complexity:
    time: str
    memory: str
    """Beside the arguments."""
    sorts: bool
    """Whether it groups by key or searches, which may add a logarithmic factor."""
    given: list[str]
    """The ranks and axes at which it was worked out, if the formulas name single axes."""
    letters: list[str]
    """What each letter stands for."""


def _visited(grid: frozenset[Term], parts: Iterable[Term]) -> list[Term]:
    """The extents of a fold's grid, with a closer bound for each that is the longest of several lengths."""
    extents = _extents(grid)
    reads = [part.args for part in subterms(parts) if part.kind is Kind.READ and part.args[0].kind is Kind.VAR]
    for axis in in_order(grid):
        longest = axis.payload.extent
        if longest.kind is Kind.MAX:
            sizes = [at(op(Kind.SHAPE, x), const(i.args.index(axis))) for x, i in reads if axis in i.args]
            if sizes:  # it indexes an argument, and stays in bounds
                extents[extents.index(longest)] = sizes[0]
            elif longest.args[0] in extents:  # segments lie end to end
                extents.remove(longest.args[0])
                extents[extents.index(longest)] = op(Kind.SUM, *longest.args)
    return extents


class _Sizes:
    """Products of extents, written with the numbers of elements of whole tensors where they can be."""

    def __init__(self, requirements: Iterable[Term], wholes: Mapping[str, Sequence[Term]]) -> None:
        facts = [fact for needed in requirements for fact in conjuncts(needed)]
        self.facts = [fact for fact in facts if not _has_loop(fact)]
        order = [size for sizes in wholes.values() for size in sizes if size.kind is Kind.AT]

        def place(size: Term) -> int:
            return order.index(size) if size in order else len(order)

        def is_better_name(old: Term, new: Term) -> bool:
            return (
                old.sort is INT and old.kind in (Kind.AT, Kind.SUM) and new.kind is Kind.AT and place(new) <= place(old)
            )

        self.equal = equal_sizes(facts, is_better_name)
        self.letters: dict[Term, str] = {}
        self.wholes = {name: self.grid(extents) for name, extents in wholes.items()}

    def grid(self, extents: Iterable[Term]) -> _Grid:
        plain = [rewrite(extent, self.equal) for extent in extents]
        return tuple(sorted((extent for extent in plain if extent.kind is not Kind.CONST), key=repr))

    def _covers(self, large: _Grid, small: _Grid) -> bool:
        more, less = Counter(large) - Counter(small), Counter(small) - Counter(large)
        if not less or not more or _has_loop(*less):
            return not less
        exceeds = op(Kind.LT, op(Kind.MUL, ONE, *more.elements()), op(Kind.MUL, ONE, *less.elements()))
        claims = [exceeds, *self.facts, *[op(Kind.LE, ONE, extent) for extent in (*more, *less)]]
        sizes = [part for part in subterms(claims, lambda part: part.kind not in _SIZES) if part.kind in _SIZES]
        naturals = {size: variable("n", INT) for size in sizes}
        claim, *known = (rewrite(claim, naturals) for claim in claims)
        return not possible(claim, known)

    def total(self, results: Sequence[str], grids: Iterable[_Grid]) -> str:
        """The sum of the results and some grids. A grid that a tensor covers counts as that tensor."""
        kept = {self.wholes[name]: f"|{name}|" for name in results}
        for grid in sorted(set(grids), key=lambda grid: (-len(grid), repr(grid))):
            if not any(self._covers(other, grid) for other in kept):
                by_rank = sorted(self.wholes, key=lambda name: len(self.wholes[name]))
                name = next((name for name in by_rank if self._covers(self.wholes[name], grid)), None)
                kept |= {self.wholes[name]: f"|{name}|"} if name else {grid: self._written(grid)}
        for grid in list(kept):
            if not grid or any(self._covers(other, grid) for other in kept if other is not grid):
                del kept[grid]
        return " + ".join(kept.values()) or "1"

    def _written(self, grid: _Grid) -> str:
        inside = [name for name, whole in self.wholes.items() if whole and Counter(whole) <= Counter(grid)]
        name = max(inside, key=lambda name: len(self.wholes[name]), default=None)
        rest = (Counter(grid) - Counter(self.wholes[name] if name else ())).elements()
        return " * ".join([f"|{name}|"] * bool(name) + list(map(self._factor, rest)))

    def _factor(self, size: Term) -> str:
        text = formula(size)
        if len(text) > _LONGEST:
            return self.letters.setdefault(size, f"L{len(self.letters) + 1}")
        return text if size.kind in (*_SIZES, Kind.VAR) else f"({text})"


def _has_loop(*terms: Term) -> bool:
    return any(part.kind in (*FOLDS, Kind.READ) for part in subterms(terms))


def _extents(axes: Iterable[Term]) -> list[Term]:
    return [axis.payload.extent for axis in in_order(axes)]


def cost(example: Call) -> Complexity:
    """At the ranks and axes of a call."""
    trace, workload = example.trace, Workload()
    form = ranked(trace, example.layout)
    names = result_names(trace)
    wholes = {name: _extents(workload.add(result)) for name, result in zip(names, form.results, strict=True)}
    tensors = [given for given in trace.variables if given.sort.is_tensor]
    wholes |= {given.payload: list(op(Kind.SHAPE, form.values[given]).args) for given in tensors}
    sizes = _Sizes([term for _, term in form.requirements], wholes)
    tables = [sizes.grid(_extents(axes)) for axes in workload.tables]
    visited = [sizes.grid(_visited(grid, terms) if terms else _extents(grid)) for _, grid, terms in workload.visits]
    time, memory = sizes.total(names, [*tables, *visited]), sizes.total(names, tables)
    fixes = dict(zip(trace.variables, example.layout, strict=True))
    ranks = [f"{x}.rank = {fixes[x]}" for x in tensors if re.search(rf"\b{x}\.shape", f"{time} {memory}")]
    axes = [f"{given} = {fix}" for given, fix in fixes.items() if given in picks_axes(trace)]
    sorts = any(work is Work.SORT and any(key.args for key in keys) for work, _, keys in workload.visits)
    letters = [f"{name} is {_STEPS.get(size.kind, 'the length of a loop')}." for size, name in sizes.letters.items()]
    return Complexity(time, memory, sorts, ranks and [*ranks, *axes], letters)
