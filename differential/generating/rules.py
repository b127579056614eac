"""Reading a `Rule` for each tensor off the requirements on elements. For any other, the solver takes over."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from random import Random
from typing import Any

import numpy as np

from opsem.differential.dtypes import Shape
from opsem.differential.generating.elements import Limit, Rule
from opsem.differential.generating.solver import Solver, Values, leaves
from opsem.spec.polynomials import as_term, difference, scaled
from opsem.spec.simplify import at, build, op, over, replace, rewrite
from opsem.spec.sorts import INDEX, INT, REAL
from opsem.spec.terms import (
    ONE,
    ZERO,
    Kind,
    Term,
    apply,
    bind,
    conjuncts,
    const,
    contains,
    make,
    node,
    subterms,
    variable,
)

_MOST_SOLVED = 48
"""The solver is given at most this many elements of one tensor."""


def _reads_in(term: Term) -> list[Term]:
    return [part for part in subterms([term]) if part.kind is Kind.READ and part.args[0].kind is Kind.VAR]


class Rules:
    """The requirements that speak of elements, sorted by the tensor that has to give way."""

    def __init__(self, constraints: Sequence[Term], tensors: Sequence[Term], sizes: Sequence[Term]) -> None:
        self.constraints, self.tensors, self._sizes = constraints, tensors, frozenset(sizes)
        self._variables = frozenset().union(*[constraint.free for constraint in constraints])
        self.of = {tensor: Rule() for tensor in tensors}
        self.implied: list[Term] = []
        """What the sizes have to meet for there to be any such elements."""
        self.derived: dict[Term, Term] = {}
        """The sizes that are whatever the elements make them."""
        self._read = {read.args[0] for constraint in constraints for read in _reads_in(constraint)}
        self._extents: dict[Term, Term] = {}
        """For the variable of each ∀, its count."""
        self._follows: list[tuple[Term, Limit, list[Term]]] = []
        """Each limit on a tensor that is read from others, at the variables of the ∀s round it."""
        for constraint in sorted(constraints, key=lambda claim: contains(claim, Kind.OR)):  # see `_exempt`
            self._learn(constraint, [])
        for tensor, limit, loops in self._follows[::-1]:  # the others have to leave it room
            for end in [each for each in self.of[tensor].limits if each.is_lower != limit.is_lower]:
                if self._is_scalar(end.value) and not any(end.region):
                    low, high = (limit.value, end.value) if limit.is_lower else (end.value, limit.value)
                    self._compare(Kind.LE, low, high, loops)
        self.order = self._in_order()
        for tensor, rule in self.of.items():
            self.implied += self._feasible(tensor, rule) if tensor in self._read else []

    def _in_order(self) -> list[Term]:
        """Each tensor after those that its rule reads, as far as there is such an order."""
        found: dict[Term, None] = {}

        def visit(tensor: Term, waiting: frozenset[Term]) -> None:
            rule = self.of[tensor]
            for term in (*[limit.value for limit in rule.limits], *filter(None, [rule.links, rule.floor, rule.unused])):
                for other in (
                    each
                    for each in self.tensors
                    if each in term.free and each not in waiting and not self._is_scalar(term)
                ):
                    visit(other, waiting | {other})
            found[tensor] = None

        for tensor in self.tensors:
            visit(tensor, frozenset([tensor]))
        return list(found)

    def _learn(self, claim: Term, loops: list[Term]) -> None:
        if claim.kind is Kind.AND:
            for part in claim.args:
                self._learn(part, loops)
        elif claim.kind is Kind.ALL:
            k = variable("k", INT)
            self._extents[k] = claim.args[0]
            self._learn(apply(claim.args[1], k, build=build), [*loops, k])
        elif claim.kind is Kind.OR:
            *others, last = sorted(claim.args, key=lambda part: (part.kind is not Kind.EQ, bool(_reads_in(part))))
            for other in others:
                self._exempt(other)
            self._note_unused(others, last, loops)
            self._learn(last, loops)
        elif claim.kind in (Kind.EQ, Kind.LT, Kind.LE):
            self._compare(claim.kind, claim.args[0], claim.args[1], loops)
        elif claim.kind is Kind.NOT and claim.args[0].kind in (Kind.LT, Kind.LE):
            b, a = claim.args[0].args
            self._compare(Kind.LE if claim.args[0].kind is Kind.LT else Kind.LT, a, b, loops)
        elif claim.kind is Kind.NOT and claim.args[0].kind is Kind.EQ:
            self._unequal(*claim.args[0].args)

    def _is_scalar(self, term: Term) -> bool:
        return leaves(term) <= self._sizes

    def _against_scalar(self, a: Term, b: Term) -> Iterator[tuple[Rule, Term]]:
        for read, value in ((a, b), (b, a)):
            if read.kind is Kind.READ and read.args[0] in self.of and self._is_scalar(value):
                yield self.of[read.args[0]], value

    def _exempt(self, claim: Term) -> None:
        """A value that is let off one claim is not let off those that have no exception."""
        for rule, value in self._against_scalar(*claim.args) if claim.kind is Kind.EQ else ():
            floors = [
                each.value for each in rule.limits if each.is_lower and each.value.kind is value.kind is Kind.CONST
            ]
            if all(floor.payload <= value.payload for floor in floors):
                rule.exempt.append(value)

    def _note_unused(self, excuses: list[Term], claim: Term, loops: list[Term]) -> None:
        """Note where a claim about each element is waived because of other tensors, as for the end of a block table."""
        excused, (read, *more) = op(Kind.OR, const(False), *excuses), _reads_in(claim) or [claim]
        if more or read.kind is not Kind.READ or read.args[0] not in self.of or read.args[0] in excused.free:
            return
        if _reads_in(excused) and [*read.args[1].args] == loops:
            shape = make(Kind.LIST, INDEX, tuple(self._extents[k] for k in loops))
            self.of[read.args[0]].unused = node(Kind.TENSOR, shape, bind(loops, excused))

    def _unequal(self, a: Term, b: Term) -> None:
        for rule, value in self._against_scalar(a, b):
            rule.excluded.append(value)
        self._ordered(a, b, distinct=True, sorts=False)

    def _ordered(self, a: Term, b: Term, distinct: bool, sorts: bool) -> bool:
        """Note a comparison of two elements of one tensor, and say whether it is one."""
        if not (a.kind is b.kind is Kind.READ and a.args[0] is b.args[0] and a.args[0] in self.of):
            return False
        rule = self.of[a.args[0]]
        for axis, (earlier, later) in enumerate(zip(a.args[1].args, b.args[1].args, strict=True)):
            if earlier is not later:
                rule.is_flat |= rule.axis not in (None, axis) and distinct and not sorts
                rule.axis, rule.distinct = axis, rule.distinct or distinct
                rule.direction = sorts * (-1 if difference(later, earlier).get((), 0) < 0 else 1) or rule.direction
        return True

    def _linked(self, a: Term, b: Term, loops: list[Term]) -> None:
        """Note which neighbours are compared, if that depends on other tensors."""
        tensor, (first, *more), (second, *_) = a.args[0], a.args[1].args, b.args[1].args
        step = {factors: n for factors, n in difference(second, first).items() if n}
        if not more and len(loops) > 1 and step in ({(): 1}, {(): -1}) and _reads_in(first):
            position = variable("position", INT)
            count = op(Kind.WHERE, op(Kind.EQ, first if step[()] > 0 else second, position), ONE, ZERO)
            for k in reversed(loops):
                count = node(Kind.SUM, self._extents[k], bind([k], count))
            shape = make(Kind.LIST, INDEX, (at(op(Kind.SHAPE, tensor), ZERO),))
            self.of[tensor].links = node(Kind.TENSOR, shape, bind([position], count))

    def _compare(self, kind: Kind, a: Term, b: Term, loops: list[Term]) -> None:
        if kind is not Kind.EQ and self._ordered(a, b, distinct=kind is Kind.LT, sorts=True):
            self._linked(a, b, loops)
            return
        found = list(_isolated(kind, a, b))
        if self._outgrows(found):
            return
        owned = [each for each in found if _summand(each[0])[0].args[0] in self.of]
        # The later tensor gives way, unless only the earlier has an element for each instance of the claim.
        owned.sort(key=lambda each: self._aptness(each[0], each[1], loops))
        for target, value, is_lower in (each for each in owned if each[0] is owned[-1][0]):
            read, summed = _summand(target)
            rule, index = self.of[read.args[0]], read.args[1].args
            # The last of some offsets gives way to the size that it equals, or that size could never be chosen.
            is_one_entry = not summed and all(map(self._is_scalar, (value, *index)))
            if summed and self._is_scalar(value):
                axes = tuple(axis for axis, k in enumerate(index) if k in summed)
                rule.totals.append((Limit(value, is_lower), axes))
            elif kind is Kind.EQ and not is_one_entry and self._defines(a, b):
                return
            elif not summed and self._is_scalar(value):
                region = tuple(k if self._is_scalar(k) else None for k in index)
                rule.limits.append(Limit(value, is_lower, region))
            elif not summed and set(index) <= set(loops) and value.free.isdisjoint({*loops, read.args[0]} - {*index}):
                sizes = [at(op(Kind.SHAPE, read.args[0]), const(axis)) for axis in range(len(index))]
                each = node(Kind.TENSOR, make(Kind.LIST, INDEX, tuple(sizes)), bind(index, value))
                rule.limits.append(Limit(each, is_lower))
                self._follows.append((read.args[0], Limit(value, is_lower), loops))
        if not owned and kind is Kind.EQ:
            self._defines(a, b)

    def _aptness(self, target: Term, value: Term, loops: list[Term]) -> tuple[int, bool, int]:
        tensor = _summand(target)[0].args[0]
        is_plain = target.kind is Kind.READ and all(read.args[0] is not tensor for read in _reads_in(value))
        return len(target.free & {*loops}), is_plain, self.tensors.index(tensor)

    def _outgrows(self, found: Sequence[tuple[Term, Term, bool]]) -> bool:
        """Note that each step of one vector is at least that of another, and say whether that is the claim."""
        reads = [(read.args[0], read.args[1].args, is_lower) for read, _, is_lower in found if read.kind is Kind.READ]
        reads = [read for read in reads if len(read[1]) == 1]
        pairs = [(a, i[0], j[0]) for a, i, is_lower in reads for b, j, other in reads if a is b and is_lower > other]
        if len(found) != 4 or len(pairs) != 2 or not all(tensor in self.of for tensor, _, _ in pairs):
            return False
        lesser, greater = (tensor for tensor, _, _ in sorted(pairs, key=lambda pair: difference(*pair[1:]).get((), 0)))
        self.of[greater].floor = lesser
        return True

    def _defines(self, a: Term, b: Term) -> bool:
        """Note an equation that gives a size from elements, and say whether it is one."""
        for size, value in ((a, b), (b, a)):
            is_closed = value.free <= self._variables and size not in subterms([value])
            if size in self._sizes and size.free.isdisjoint(self._read) and is_closed:
                self.derived[size] = value
                return True
        return False

    def _feasible(self, tensor: Term, rule: Rule) -> Iterator[Term]:
        sizes = sorted((s for s in self._sizes if s.free == {tensor}), key=lambda size: size.args[1].payload)
        if tensor.sort.element is not INT:
            return
        empty = op(Kind.OR, const(False), *[op(Kind.EQ, size, ZERO) for size in sizes])
        whole = [limit for limit in rule.limits if limit.value.sort is INT and not any(limit.region)]
        line = sizes if rule.is_flat or rule.axis is None else [sizes[rule.axis]]
        room = op(Kind.ADD, op(Kind.MUL, ONE, *line), const(-1)) if rule.distinct else ZERO
        for low in (limit.value for limit in whole if limit.is_lower):
            for high in (limit.value for limit in whole if not limit.is_lower):
                yield op(Kind.OR, empty, op(Kind.LE, op(Kind.ADD, low, room), high))
        single = [limit for limit in rule.limits if limit.value.sort is INT and limit.region and all(limit.region)]
        for lower, upper in itertools.permutations(single, 2):
            if lower.is_lower and not upper.is_lower:
                apart = [
                    op(Kind.NOT, op(Kind.EQ, a, b)) for a, b in zip(lower.region, upper.region, strict=True) if a and b
                ]
                yield op(Kind.OR, *apart, op(Kind.LE, lower.value, upper.value))
        for total, axes in rule.totals:
            count = op(Kind.MUL, ONE, *[sizes[axis] for axis in axes])
            no_lines = [op(Kind.EQ, size, ZERO) for axis, size in enumerate(sizes) if axis not in axes]
            ends = [op(Kind.MUL, count, limit.value) for limit in whole if limit.is_lower != total.is_lower]
            for end, excuse in (*[(end, []) for end in ends], (ZERO, [op(Kind.LT, ZERO, count)])):
                pair = (total.value, end) if total.is_lower else (end, total.value)
                yield op(Kind.OR, *no_lines, *excuse, op(Kind.LE, *pair))

    def solved(self, values: Values, sizes: Values, random: Random) -> Values | None:
        """The tensors, by the solver, with the elements that they have now as preferences."""
        tensors = [tensor for tensor in self.tensors if tensor in self._read]
        if any(values[tensor].size > _MOST_SOLVED for tensor in tensors):
            return None
        known = tuple((size, value) for size, value in sizes.items() if size not in self.derived)
        solver, cells = _spelt_out(tuple(self.constraints), known, tuple((t, values[t].shape) for t in tensors))
        if solver is None:
            return None
        preferences = {
            cell: preference
            for t in tensors
            for cell, preference in zip(cells[t], values[t].ravel().tolist(), strict=True)
        }
        found = solver.solve(preferences, random)
        if found is None:
            return None
        return {
            t: np.array([found[c] for c in cells[t]]).astype(values[t].dtype).reshape(values[t].shape) for t in cells
        }


@lru_cache(maxsize=1 << 8)
def _spelt_out(
    constraints: tuple[Term, ...], sizes: tuple[tuple[Term, Any], ...], shapes: tuple[tuple[Term, Shape], ...]
) -> tuple[Solver | None, Mapping[Term, list[Term]]]:
    """The constraints on a variable for each element. No solver if they use what it does not know."""
    cells = {t: [variable("entry", t.sort.element) for _ in range(math.prod(shape))] for t, shape in shapes}
    stand_ins = {tensor: _table(shape, cells[tensor], tensor) for tensor, shape in shapes}
    numbers = {size: const(value) for size, value in sizes}

    unknowns = [cell for tensor in cells for cell in cells[tensor]]
    spelt = conjuncts(*[replace(rewrite(constraint, numbers), stand_ins) for constraint in constraints])
    known = [claim for claim in spelt if leaves(claim) <= set(unknowns)]
    return Solver(known, unknowns) if known else None, cells


def _table(shape: Shape, cells: list[Term], tensor: Term) -> Term:
    strides = [const(math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    row = node(Kind.LIST, *(cells or [variable("entry", tensor.sort.element)]))

    def entry(i: Term) -> Term:
        return at(row, op(Kind.ADD, ZERO, *[op(Kind.MUL, at(i, const(k)), step) for k, step in enumerate(strides)]))

    return over(Kind.TENSOR, make(Kind.LIST, INDEX, tuple(map(const, shape))), entry)


def _summand(term: Term) -> tuple[Term, list[Term]]:
    summed: list[Term] = []
    while term.kind is Kind.SUM:
        summed += term.args[1].variables
        term = term.args[1].body
    return term, summed


def _isolated(kind: Kind, a: Term, b: Term) -> Iterator[tuple[Term, Term, bool]]:
    """Each read, or sum of reads, that the comparison limits: with the limit, and whether it is a lower one."""
    if a.sort is INT:
        gap = {**difference(a, b)}  # gap ≤ 0
        gap[()] = gap.get((), 0) + (kind is Kind.LT)
        for factors, sign in gap.items():
            if len(factors) == 1 and abs(sign) == 1 and _summand(factors[0])[0].kind is Kind.READ:
                rest = as_term(scaled({key: n for key, n in gap.items() if n and key != factors}, -sign))
                yield from (
                    (factors[0], rest, lower) for lower in (False, True) if kind is Kind.EQ or lower == (sign < 0)
                )
    elif a.sort is REAL:
        for side, other, is_lower in ((a, b, False), (b, a, True)):
            if kind is Kind.LT:  # a little inside, by more than nothing in any dtype's own format
                size = make(Kind.MATH, REAL, (other,), "abs")
                margin = node(Kind.ADD, node(Kind.MUL, size, const(2.0**-40)), const(2.0**-100))
                other = node(Kind.ADD, other, margin if is_lower else node(Kind.NEG, margin))
            if side.kind is Kind.READ:
                yield from ((side, other, lower) for lower in (False, True) if kind is Kind.EQ or lower == is_lower)
            elif side.payload == "abs" and side.args[0].kind is Kind.READ and not is_lower:
                yield from ((side.args[0], other, False), (side.args[0], node(Kind.NEG, other), True))
