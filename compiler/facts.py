"""What the requirements and the extents of axes say about integers, so that guards which always hold can go."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opsem.compiler.steps import is_static
from opsem.reference.patterns import affine, axes_in, is_equation, nest, slack
from opsem.spec.polynomials import polynomial
from opsem.spec.simplify import at, minus, op, rewrite
from opsem.spec.sorts import INT
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, const, subterms


def least(a: Term, b: Term) -> Term:
    return op(Kind.WHERE, op(Kind.LE, a, b), a, b)


def greatest(a: Term, b: Term) -> Term:
    return op(Kind.WHERE, op(Kind.LE, a, b), b, a)


def add(*terms: Term) -> Term:
    return op(Kind.ADD, ZERO, *terms)


def times(*terms: Term) -> Term:
    return op(Kind.MUL, ONE, *terms)


def extent(axis: Term) -> Term:
    found: Term = axis.payload.extent
    return found


def row_major(index: Iterable[Term], shape: Iterable[Term]) -> Term:
    position = ZERO
    for entry, size in zip(index, shape, strict=True):
        position = add(times(position, size), entry)
    return position


def static_steps(term: Term) -> dict[Term, Term] | None:
    """An affine integer whose start and steps the host knows."""
    steps = affine(term)
    return steps if steps and all(map(is_static, steps.values())) else None


def _is_size(term: Term) -> bool:
    return term.kind is Kind.AT and term.args[0].kind is Kind.SHAPE and term.args[0].args[0].kind is Kind.VAR


class Facts:
    def __init__(self, requirements: Sequence[Term]) -> None:
        self.names: dict[Term, Term] = {}
        self.naturals: set[Term] = set()
        static = [truth for truth in requirements if is_static(truth)]
        for truth in filter(is_equation, static):
            sides = [self.named(side) for side in truth.args]
            for size, other in (sides, sides[::-1]):
                if _is_size(size) and size not in subterms([other]):
                    self.names = {old: rewrite(new, {size: other}) for old, new in self.names.items()} | {size: other}
                    self.naturals.add(other)
                    break
        for gap in filter(None, map(slack, static)):
            self.naturals |= {gap := self.named(gap), add(gap, ONE)}
        self._floors: set[Term] = set()
        self._ceilings: dict[Term, Term] = {}
        for claim in [self.named(truth) for truth in requirements if truth.kind is Kind.ALL]:
            self._note(claim)

    def _note(self, claim: Term) -> None:
        """What a ∀ says of every entry of a tensor of integers."""
        found = nest(claim)
        gap = None if found.guards else slack(found.body)
        for entry in [part for part in subterms([gap] if gap else []) if part.kind is Kind.READ]:
            source, index = entry.args[0], entry.args[1].args
            sizes = [self.named(at(op(Kind.SHAPE, source), const(k))) for k in range(len(index))]
            if gap and index == found.axes and sizes == [*map(extent, index)]:
                if gap is entry:
                    self._floors.add(source)
                elif is_static(bound := add(gap, entry, ONE)):
                    self._ceilings[source] = bound

    def bound(self, term: Term) -> Term | None:
        """For an entry of a tensor that is required to hold naturals below some size, that size."""
        return self._ceilings.get(term.args[0]) if term.kind is Kind.READ and term.args[0] in self._floors else None

    def named(self, term: Term) -> Term:
        """Sizes that are required to be equal get one name."""
        term = rewrite(term, self.names)
        # A size that is broadcast against 1, or against itself.
        same = {
            part: part.args[2]
            for part in subterms([term])
            if part.kind is Kind.WHERE
            and not part.level
            and is_equation(part.args[0])
            and set(part.args[0].args) == set(part.args[1:])
        }
        return rewrite(term, same)

    def is_natural(self, term: Term) -> bool:
        if term in self.naturals or _is_size(term):
            return True
        if term.kind is Kind.WHERE:
            return all(map(self.is_natural, term.args[1:]))
        if term.kind in (Kind.ADD, Kind.MUL, Kind.CONST):
            parts = polynomial(term).items()
            return all(n > 0 and term not in factors and all(map(self.is_natural, factors)) for factors, n in parts)
        return False

    def ends(self, steps: dict[Term, Term]) -> tuple[Term, Term]:
        """The least and the greatest value of an affine integer, if no axis is empty."""
        low = high = steps[ONE]
        for axis, step in steps.items():
            if axis is not ONE:
                falls = self.is_natural(op(Kind.NEG, step))
                down = ZERO if self.is_natural(step) else step if falls else least(step, ZERO)
                last = minus(extent(axis), ONE)
                low, high = add(low, times(down, last)), add(high, times(minus(step, down), last))
        return low, high

    def reach(self, truth: Term, axis: Term) -> Term | None:
        """For `axis <= f(other axes)`, a positive static bound from which on it is false whatever the others are."""
        steps = static_steps(gap) if (gap := slack(truth)) else None
        if not steps or steps.get(axis) is not const(-1) or axes_in(truth) == {axis}:
            return None
        return add(greatest(self.ends(steps)[1], ZERO), ONE)

    def holds(self, truth: Term) -> bool:
        steps = affine(gap) if (gap := slack(truth)) else None
        return bool(steps and self.is_natural(self.ends(steps)[0]))

    def pruned(self, term: Term) -> Term:
        """A term without binders, less the comparisons that are decided at every point of their axes."""
        decided = {}
        for part in subterms([term], lambda part: bool(axes_in(part)) and part.kind is not Kind.LAMBDA):
            if part.kind in (Kind.LT, Kind.LE) and part.args[0].sort is INT and axes_in(part):
                if self.holds(part):
                    decided[part] = TRUE
                elif self.holds(op(Kind.NOT, part)):
                    decided[part] = FALSE
        return rewrite(term, decided)
