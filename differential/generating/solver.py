"""Numbers that meet constraints, as near to given preferences as they can be.

An unknown whose preference fails tries the values at which its comparisons flip. Z3 does what that misses.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from random import Random
from typing import Any

from opsem.reference.ranges import equal_sizes
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import Kind, Term, subterms

type Values = dict[Term, Any]
type Formula = Callable[[Mapping[Term, Any]], Any]

_STEPS = 300
_COMPARISONS = (Kind.EQ, Kind.LT, Kind.LE)
_MATH: dict[str, Callable[..., Any]] = {"abs": abs, "maximum": max, "minimum": min, "bit_and": operator.and_}
_CASTS: dict[str | None, Callable[..., Any]] = {None: float, "int64": lambda a: int(a) if math.isfinite(a) else 0}
_OPERATIONS: dict[Kind, Callable[..., Any]] = {
    Kind.ADD: lambda *parts: sum(parts),
    Kind.MUL: lambda *parts: math.prod(parts),
    Kind.NEG: operator.neg,
    Kind.DIV: lambda a, b: a / b if b else math.nan,
    Kind.FLOORDIV: lambda a, b: a // b if b else 0,
    Kind.MOD: lambda a, b: a % b if b else a,
    Kind.EQ: operator.eq,
    Kind.LT: operator.lt,
    Kind.LE: operator.le,
    Kind.NOT: operator.not_,
    Kind.AND: lambda *parts: all(parts),
    Kind.OR: lambda *parts: any(parts),
    Kind.WHERE: lambda condition, a, b: a if condition else b,
}


def _operation(term: Term) -> Callable[..., Any] | None:
    if term.kind is Kind.CAST:
        return _CASTS.get(term.payload)
    return _MATH.get(term.payload) if term.kind is Kind.MATH else _OPERATIONS.get(term.kind)


@lru_cache(maxsize=1 << 14)
def leaves(term: Term) -> frozenset[Term]:
    """What a term is plain arithmetic over: sizes, ranks, variables, reads and folds."""
    if term.kind is Kind.CONST:
        return frozenset()
    return frozenset().union(*map(leaves, term.args)) if _operation(term) else frozenset([term])


@lru_cache(maxsize=1 << 14)
def formula(term: Term) -> Formula:
    """A term as a function of the values of its leaves."""
    if term.kind is Kind.CONST:
        return lambda _: term.payload
    operation = _operation(term)
    if operation is None:
        return operator.itemgetter(term)
    parts = [formula(arg) for arg in term.args]
    if len(parts) == 2:
        a, b = parts
        return lambda values: operation(a(values), b(values))
    return lambda values: operation(*[part(values) for part in parts])


def _divisors(number: int) -> list[int]:
    low = [d for d in range(1, min(math.isqrt(number), 2048) + 1) if number % d == 0]
    return [*low, *[number // d for d in low]]


class Solver:
    def __init__(self, constraints: Sequence[Term], unknowns: Sequence[Term]) -> None:
        equations = [constraint for constraint in constraints if set(constraint.args) <= set(unknowns)]
        names = equal_sizes(equations, lambda old, new: unknowns.index(new) < unknowns.index(old))
        self.leader = {unknown: names.get(unknown, unknown) for unknown in unknowns}
        """Unknowns that must be equal are led by the first of them."""
        self.unknowns = list(dict.fromkeys(self.leader.values()))
        self._followers = {lead: [key for key in unknowns if self.leader[key] is lead] for lead in self.unknowns}
        self.constraints = list(constraints)
        self._over = {c: frozenset(self.leader[leaf] for leaf in leaves(c)) for c in constraints}
        self._about = {lead: [c for c in constraints if lead in self._over[c]] for lead in self.unknowns}
        self._groups = {lead: frozenset([lead]) for lead in self.unknowns}
        for over in self._over.values():
            joined = frozenset().union(*[self._groups[lead] for lead in over])
            self._groups.update(dict.fromkeys(joined, joined))
        self._impossible = not all(formula(c)({}) for c in constraints if not self._over[c])

    def solve(self, preferences: Mapping[Term, Any], random: Random, first: Sequence[Term] = ()) -> Values | None:
        """`preferences` has a value for each of `self.unknowns`. Those in `first` give way last."""
        values = {unknown: preferences[lead] for unknown, lead in self.leader.items()}
        order = list(dict.fromkeys([*first, *self.unknowns]))
        broken = [c for c in self.constraints if not formula(c)(values)]
        random = Random(random.getrandbits(32)) if broken else random  # the caller's stream is the same however we fare
        for group in dict.fromkeys(self._groups[lead] for c in broken for lead in self._over[c]):
            mine = [lead for lead in order if lead in group]
            if self._impossible or not self._repair(values, mine, first, random):
                return None
        return None if self._impossible else values

    def _repair(self, values: Values, order: list[Term], first: Collection[Term], random: Random) -> bool:
        preferences = {lead: values[lead] for lead in order}
        modest = {
            lead: preference if lead in first or lead.sort is not INT else 1 for lead, preference in preferences.items()
        }
        for wanted in (preferences, modest):
            for lead in order:
                self._set(values, lead, wanted[lead])
            if self._search(values, order, random, [_STEPS]):
                return True
        from opsem.differential.generating.smt import nearest

        constraints = [c for c in self.constraints if not self._over[c].isdisjoint(order)]
        found = nearest(constraints, preferences)
        self._impossible = found is False
        if isinstance(found, dict):
            for lead, value in found.items():
                self._set(values, lead, value)
        return isinstance(found, dict) and all(formula(c)(values) for c in constraints)

    def _set(self, values: Values, lead: Term, value: Any) -> None:
        for unknown in self._followers[lead]:
            values[unknown] = value

    def _search(self, values: Values, open_: list[Term], random: Random, steps: list[int]) -> bool:
        """The unknowns that are still open hold their preferences meanwhile."""
        if not open_:
            return True
        lead, rest = open_[0], open_[1:]
        settled = [c for c in self._about[lead] if self._over[c].isdisjoint(rest)]
        products = [c for c in self._about[lead] if c.kind is Kind.EQ and c.args[0].sort is INT and c not in settled]
        preference, tried = values[lead], set()
        for candidate in self._candidates(values, lead, settled, rest, random):
            if candidate in tried:
                continue
            tried.add(candidate)
            steps[0] -= 1
            self._set(values, lead, candidate)
            holds = all(formula(c)(values) for c in settled) and all(self._divides(c, values, rest) for c in products)
            if holds and self._search(values, rest, random, steps):
                return True
            if steps[0] < 0:
                break
        self._set(values, lead, preference)
        return False

    def _divides(self, equation: Term, values: Values, rest: list[Term]) -> bool:
        """Where one side is known and the other is a product, its known factors have to divide that."""
        for product, other in (equation.args, equation.args[::-1]):
            if product.kind is Kind.MUL and self._over_of(other).isdisjoint(rest):
                known = math.prod(formula(f)(values) for f in product.args if self._over_of(f).isdisjoint(rest))
                return bool(formula(other)(values) % known == 0 if known else formula(other)(values) == 0)
        return True

    def _candidates(
        self, values: Values, lead: Term, settled: list[Term], rest: list[Term], random: Random
    ) -> Iterator[Any]:
        preference, trial = values[lead], dict(values)
        yield preference
        if lead.sort is BOOL:
            yield not preference
            return
        broken = [c for c in settled if not formula(c)(trial)]
        if broken and broken[0].kind is Kind.EQ and lead.sort is INT:
            yield from self._turning_points(trial, lead, broken[:1], random)
            if not any(part.kind in (Kind.MOD, Kind.FLOORDIV, Kind.WHERE) for part in subterms(broken[:1])):
                return
        yield from self._turning_points(trial, lead, broken, random)
        pending = [c for c in self._about[lead] if c not in settled]
        for filler in (None, 0, 1):
            for other in rest if filler is not None else ():
                self._set(trial, other, filler)
            yield from self._turning_points(trial, lead, pending, random)
        yield from (
            (1.0, 0.5, 0.0, -1.0) if lead.sort is REAL else (1, 0, 2, 3, 4, 5, preference + 1, preference - 1, -1)
        )

    def _turning_points(self, values: Values, lead: Term, constraints: list[Term], random: Random) -> list[Any]:
        """Where each comparison in the constraints flips, if it is linear in the unknown."""
        preference, moved = values[lead], dict(values)
        self._set(moved, lead, preference + 1)
        found: list[Any] = []
        for part in subterms(constraints, lambda term: _operation(term) is not None):
            if part.kind not in (*_COMPARISONS, Kind.MOD) or part.args[0].sort is BOOL:
                continue
            (a, b), (next_a, next_b) = [[formula(side)(at) for side in part.args] for at in (values, moved)]
            slope = (next_a - next_b) - (a - b)
            if not slope or not math.isfinite(slope):
                continue
            if part.kind is Kind.MOD:
                found += _divisors(abs(a)) if next_b != b else [preference + -a % b] if b else []
            elif lead.sort is REAL or not isinstance(slope, int):
                root = preference - (a - b) / slope
                near = [root, root + 0.25, root - 0.25, root + 2, root - 2]
                found += near if lead.sort is REAL else map(round, near)
            elif part.kind is Kind.EQ:
                root = preference - (a - b) // slope
                # In a product of several unknowns, this one can be any factor.
                is_factor = any(side.kind is Kind.MUL for side in part.args) and len(self._over_of(part)) > 2
                found += [root, *(_divisors(abs(a - b - slope * preference)) if is_factor else [])]
            else:
                root = preference - (a - b) // slope
                found += [root, root + 1, root - 1, random.randint(0, root) if 0 < root < preference else root]
        random.shuffle(found)
        return found

    def _over_of(self, term: Term) -> set[Term]:
        return {self.leader[leaf] for leaf in leaves(term)}
