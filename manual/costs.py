"""What an operator costs in time and memory, read off its term at one choice of ranks.

Each part of a term is computed once for each point of the axes that it mentions. So a cost is a sum of products of
extents, in which no product that another covers is kept.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from opsem.reference import patterns
from opsem.reference.calls import Call
from opsem.reference.patterns import Nest, axes_in, ceiling, in_order, new_axis
from opsem.reference.ranges import equal_sizes, possible
from opsem.spec.display.printing import formula
from opsem.spec.display.statements import result_names
from opsem.spec.ranked import picks_axes, ranked
from opsem.spec.simplify import at, call, length, op, rewrite
from opsem.spec.sorts import INT
from opsem.spec.terms import FOLDS, ONE, Kind, Term, conjuncts, const, subterms, variable

_Grid = tuple[Term, ...]
"""Extents, to be multiplied."""
_SIZES = (Kind.AT, Kind.LEN)


@dataclass(frozen=True)
class Cost:
    time: str
    memory: str
    """Beside the arguments."""
    sorts: bool
    """Whether it groups by key or searches, which may add a logarithmic factor."""
    given: list[str]
    """The ranks and axes at which it was worked out, if the formulas name single axes."""


class _Walk:
    def __init__(self) -> None:
        self.work: list[list[Term]] = []
        self.tables: list[frozenset[Term]] = []
        self.sorts = False
        self._seen: set[Term] = set()

    def result(self, term: Term, outer: frozenset[Term] = frozenset()) -> frozenset[Term]:
        """Visits each entry of a tensor or a list, and gives the axes."""
        if term.sort.is_scalar:
            self.visit(term, outer)
            return outer
        sizes = op(Kind.SHAPE, term).args if term.sort.is_tensor else (length(term),)
        axes: list[Term] = []
        for size in sizes:
            self.visit(size, outer)
            axes.append(new_axis(ceiling(size), [*outer, *axes]))
        if term.kind in (Kind.TENSOR, Kind.SEQ):
            return self.result(call(term.args[1], *axes), outer.union(axes))
        return self.result(patterns.read(term, axes) if term.sort.is_tensor else at(term, axes[0]), outer.union(axes))

    def visit(self, term: Term, grid: frozenset[Term]) -> None:
        """`grid` has the axes along which the term is used."""
        if term.kind in FOLDS and axes_in(term) < grid:
            self.tables.append(axes_in(term))
        if term in self._seen or term.kind is Kind.SHAPE:
            return
        self._seen.add(term)
        if term.kind in FOLDS:
            self.work.append(_extents(axes_in(term)))
            self._fold(patterns.nest(term))
        elif term.kind is Kind.RECURSE:
            self._recursion(term)
        elif term.kind in (Kind.TENSOR, Kind.SEQ):
            self.tables.append(self.result(term, axes_in(term)))
        else:
            for arg in term.args:
                self.visit(arg, grid)

    def _fold(self, whole: Nest) -> None:
        if whole.kind is Kind.ALL:  # as costly as counting where it fails
            whole = Nest(Kind.SUM, whole.axes, (*whole.guards, *patterns.conjuncts(op(Kind.NOT, whole.body))), ONE)
        grid, parts = whole.grid, [whole.body, *whole.guards]
        if chosen := patterns.selection(whole):
            grid, parts = frozenset(chosen.grouping.axes), [*chosen.grouping.keys, *chosen.wanted, chosen.number]
            self.sorts = True
        elif found := patterns.search(whole):
            compared = [*found.grouping.keys, *([found.cut.rank] if found.cut else [])]
            grid, parts = found.rest.grid, [*compared, *found.wanted, found.rest.body, *found.rest.guards]
            parts += [found.cut.bound] if found.cut else []
            self.sorts |= not patterns.scatter(whole)[0] and any(part.args for part in compared)
        elif (scattered := patterns.scatter(whole))[0]:
            keys, rest = scattered
            grid, parts = rest.grid | axes_in(*keys.values()), [*keys.values(), rest.body, *rest.guards]
        self.work.append(_visited(grid, parts))
        for part in parts:
            self.visit(part, grid)

    def _recursion(self, term: Term) -> None:
        steps, start, step = term.args
        # Where only the number of steps varies, one run passes through every wanted state.
        outer, state = axes_in(start, step) if start.sort.is_scalar else axes_in(term), variable("state", start.sort)
        number = new_axis(ceiling(steps), axes_in(term))
        following = call(step, number, state)
        self.tables.append(self.result(start, outer))
        if start.sort.is_seq:
            if _shrinks(length(following), length(state)):
                return
            following = rewrite(following, {length(state): length(start)})
        self.work.append(_extents(self.result(following, outer | {number})))


def _visited(grid: frozenset[Term], parts: list[Term]) -> list[Term]:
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


def _shrinks(following: Term, size: Term) -> bool:
    """Whether each step divides the length, so that all of them together cost about as much as the first."""
    if following.kind is not Kind.FLOORDIV or following.args[1].kind is not Kind.CONST:
        return False
    return following.args[1].payload > 1 and op(Kind.ADD, following.args[0], op(Kind.NEG, size)).kind is Kind.CONST


class _Sizes:
    """Products of extents, written with the numbers of entries of whole tensors where they can be."""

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
        factors = [formula(size) if size.kind in (*_SIZES, Kind.VAR) else f"({formula(size)})" for size in rest]
        return " * ".join([f"|{name}|"] * bool(name) + factors)


def _has_loop(*terms: Term) -> bool:
    return any(part.kind in (*FOLDS, Kind.READ) for part in subterms(terms))


def _extents(axes: Iterable[Term]) -> list[Term]:
    return [axis.payload.extent for axis in in_order(axes)]


def cost(example: Call) -> Cost:
    """At the ranks and axes of a call."""
    trace, walk = example.trace, _Walk()
    form = ranked(trace, example.layout)
    names = result_names(trace)
    wholes = {name: _extents(walk.result(result)) for name, result in zip(names, form.results, strict=True)}
    tensors = [given for given in trace.variables if given.sort.is_tensor]
    wholes |= {given.payload: list(op(Kind.SHAPE, form.values[given]).args) for given in tensors}
    sizes = _Sizes([term for _, term in form.requirements], wholes)
    tables = [sizes.grid(_extents(axes)) for axes in walk.tables]
    time, memory = sizes.total(names, [*tables, *map(sizes.grid, walk.work)]), sizes.total(names, tables)
    fixes = dict(zip(trace.variables, example.layout, strict=True))
    ranks = [f"{x}.rank = {fixes[x]}" for x in tensors if re.search(rf"\b{x}\.shape", f"{time} {memory}")]
    axes = [f"{given} = {fix}" for given, fix in fixes.items() if given in picks_axes(trace)]
    return Cost(time, memory, walk.sorts, ranks and [*ranks, *axes])
