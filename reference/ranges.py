"""The one untrusted analysis of integers: which sizes are equal, what range a term has, and what is possible.

When in doubt it knows nothing. The evaluator, the compiler, the tester, shape inference and the manual all call it,
and the prover's core never does. It loads no library.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from math import gcd

from opsem.reference.axes import affine, axes_in, extremum, in_order, is_count, is_equation, linear, new_axis, slack
from opsem.spec.polynomials import as_term, difference, polynomial
from opsem.spec.simplify import at, build, call, minus, op, replace, rewrite
from opsem.spec.sorts import BOOL, INDEX, INT
from opsem.spec.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Kind,
    Term,
    apply,
    bind,
    conjuncts,
    const,
    outside_binders,
    subterms,
    variable,
)

_MOST_CASES = 200
"""Where `possible` gives up. The cases double with each choice, and shape inference has to answer at once."""


def is_size(term: Term) -> bool:
    """Whether it is the length of one axis of an argument."""
    if term.kind is not Kind.AT:
        return False
    shape, dim = term.args
    return shape.kind is Kind.SHAPE and shape.args[0].kind is Kind.VAR and dim.kind is Kind.CONST


def equal_sizes(facts: Iterable[Term], may_replace: Callable[[Term, Term], bool]) -> dict[Term, Term]:
    """One name for all that the equations among the facts make equal, as changes for `rewrite`.

    `may_replace(old, new)` says which side of an equation gives way.
    """
    names: dict[Term, Term] = {}
    for fact in facts:
        if fact.kind is not Kind.EQ:
            continue
        a, b = (rewrite(side, names) for side in fact.args)
        for old, new in ((a, b), (b, a)):
            if may_replace(old, new) and old not in subterms([new]):
                names = {size: rewrite(name, {old: new}) for size, name in names.items()} | {old: new}
                break
    return names


def is_natural(term: Term, is_known: Callable[[Term], bool] = is_size) -> bool:
    """Whether an integer is built from naturals, so that it cannot be negative."""
    if term.kind is Kind.CONST:
        return bool(term.payload >= 0)
    if is_known(term):
        return True
    if term.kind is Kind.WHERE:
        return all(is_natural(branch, is_known) for branch in term.args[1:])
    if term.kind in (Kind.ADD, Kind.MUL, Kind.FLOORDIV, Kind.MOD):
        return all(is_natural(arg, is_known) for arg in term.args)
    return False


@lru_cache(maxsize=1 << 12)
def ceiling(term: Term) -> Term:
    """An integer's greatest value along its axes, if none is empty. It is exact, and so it may hold a `max_over`."""
    for axis in reversed(in_order(axes_in(term))):
        slope = polynomial(term).get((axis,), 0)
        if axis in minus(term, op(Kind.MUL, const(slope), axis)).free:
            term = op(Kind.MAX, axis.payload.extent, bind([axis], term, build))
        else:
            term = replace(term, {axis: minus(axis.payload.extent, ONE) if slope > 0 else ZERO})
    return term


@lru_cache(maxsize=1 << 12)
def end(term: Term, is_upper: bool, is_known: Callable[[Term], bool] = is_size) -> Term | None:
    """A bound on an integer along its axes, by interval arithmetic. No axis may be empty, and no divisor 0."""
    if not axes_in(term):
        return term
    if term.kind is Kind.VAR:
        return minus(term.payload.extent, ONE) if is_upper else ZERO
    if is_count(term):
        return _greatest_count(term, is_known) if is_upper else ZERO
    if term.kind is Kind.WHERE:
        a, b = (end(branch, is_upper, is_known) for branch in term.args[1:])
        if a is None or b is None:
            return None
        if axes_in(term.args[0]):
            return extremum("maximum" if is_upper else "minimum", a, b)
        return op(Kind.WHERE, term.args[0], a, b)
    if term.kind is Kind.FLOORDIV and not axes_in(term.args[1]):
        dividend = _end_before_scaling(term.args[0], term.args[1], is_upper, is_known)
        return dividend and op(Kind.FLOORDIV, dividend, term.args[1])
    if term.kind is Kind.MOD and not axes_in(term.args[1]):
        divisor = term.args[1]
        if is_upper:
            return _by_sign(divisor, minus(divisor, ONE), ZERO, is_known)
        return _by_sign(divisor, ZERO, op(Kind.ADD, divisor, ONE), is_known)
    parts = linear(term) if term.kind in (Kind.ADD, Kind.MUL) else None
    if parts is None:
        return None
    total = ZERO
    for factor, coefficient in parts.items():
        own = _end_before_scaling(factor, coefficient, is_upper, is_known)
        if own is None:
            return None
        total = op(Kind.ADD, total, op(Kind.MUL, coefficient, own))
    return total


def _greatest_count(term: Term, is_known: Callable[[Term], bool]) -> Term | None:
    """If an inequality is counted, the count where it is slackest. Otherwise the number of points."""
    domain, point = term.args[0], variable("k", INT)
    gap = slack(apply(term.args[1], point).args[0])
    if gap and not axes_in(domain) and affine(gap) is not None and (widest := end(gap, True, is_known)):
        return op(Kind.SUM, domain, bind([point], op(Kind.WHERE, op(Kind.LE, ZERO, widest), ONE, ZERO), build))
    most = end(domain, True, is_known)
    return most and extremum("maximum", most, ZERO)


def _end_before_scaling(term: Term, scale: Term, is_upper: bool, is_known: Callable[[Term], bool]) -> Term | None:
    """The end of the term's range that gives the wanted end once it is multiplied or divided."""
    same, opposite = end(term, is_upper, is_known), end(term, not is_upper, is_known)
    return same and opposite and _by_sign(scale, same, opposite, is_known)


def _by_sign(term: Term, if_natural: Term, if_negative: Term, is_known: Callable[[Term], bool]) -> Term:
    if is_natural(term, is_known):
        return if_natural
    if is_natural(op(Kind.NEG, term), is_known):  # where it is 0, either will do
        return if_negative
    return op(Kind.WHERE, op(Kind.LE, ZERO, term), if_natural, if_negative)


def _is_static(term: Term) -> bool:
    """Whether sizes and scalar arguments alone decide it."""
    for part in subterms([term]):
        is_of_row = part.kind is Kind.AT and part.sort.is_scalar and part.args[0].sort is not INDEX
        if part.kind is Kind.READ or is_of_row:
            return False
    return not axes_in(term)


class Ranges:
    """What some requirements and the extents of axes say about integers, so that guards which always hold can go."""

    def __init__(self, requirements: Sequence[Term] = ()) -> None:
        static = list(filter(_is_static, requirements))
        self._names = equal_sizes(static, lambda old, new: is_size(old))
        self._naturals = set(self._names.values())
        for gap in filter(None, map(slack, static)):
            self._naturals |= {self.named(gap), op(Kind.ADD, self.named(gap), ONE)}
        self._natural_tensors: set[Term] = set()
        self._entry_bounds: dict[Term, Term] = {}
        for claim in requirements:
            if claim.kind is Kind.ALL:
                self._note(self.named(claim))

    def _note(self, claim: Term) -> None:
        """What a ∀ says of every element of a tensor of integers."""
        axes: list[Term] = []
        while claim.kind is Kind.ALL and not axes_in(claim.args[0]):
            axes.append(new_axis(claim.args[0], axes))
            claim = call(claim.args[1], axes[-1])
        gap = slack(claim)
        if gap is None:
            return
        for element in [part for part in subterms([gap]) if part.kind is Kind.READ]:
            tensor, index = element.args[0], list(element.args[1].args)
            sizes = [self.named(at(op(Kind.SHAPE, tensor), const(k))) for k in range(len(index))]
            if index != axes or sizes != [axis.payload.extent for axis in axes]:
                continue
            bound = op(Kind.ADD, gap, element, ONE)
            if gap is element:
                self._natural_tensors.add(tensor)
            elif _is_static(bound):
                self._entry_bounds[tensor] = bound

    def bound(self, term: Term) -> Term | None:
        """For an element of a tensor that is required to hold naturals below some size, that size."""
        if term.kind is Kind.READ and term.args[0] in self._natural_tensors:
            return self._entry_bounds.get(term.args[0])
        return None

    def named(self, term: Term) -> Term:
        """With one name for the sizes that are required to be equal."""
        term = rewrite(term, self._names)
        # where(a == b, a, b) is b. It is what is left of a size that is broadcast against 1, or against itself.
        choices = [part for part in subterms([term]) if part.kind is Kind.WHERE and not part.level]
        idle = [each for each in choices if is_equation(each.args[0]) and {*each.args[0].args} == {*each.args[1:]}]
        return rewrite(term, {choice: choice.args[2] for choice in idle})

    def _is_known(self, term: Term) -> bool:
        return term in self._naturals or is_size(term)

    def is_natural(self, term: Term) -> bool:
        return is_natural(term, self._is_known)

    def ends(self, term: Term) -> tuple[Term, Term] | None:
        """The least and the greatest value of an affine integer, if no axis is empty."""
        if affine(term) is None:
            return None
        low, high = end(term, False, self._is_known), end(term, True, self._is_known)
        return (low, high) if low and high else None

    def holds(self, predicate: Term) -> bool:
        """Whether an affine inequality is true at every point of its axes."""
        gap = slack(predicate)
        ends = self.ends(gap) if gap else None
        return ends is not None and self.is_natural(ends[0])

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


def possible(claim: Term, known: Sequence[Term] = ()) -> bool:
    """False only if no naturals for the variables satisfy the claim together with what is known.

    It works by cases and substitution.
    """
    facts, rest = [claim], list(known)
    for fact in facts:  # grows as it goes, to all that bears on the claim
        facts += [other for other in rest if other.free & fact.free]
        rest = [other for other in rest if not other.free & fact.free]
    cases = [facts]
    for _ in range(_MOST_CASES):
        if not cases:
            return False
        split = _split([part for fact in cases.pop() for part in conjuncts(_positive(fact))])
        if split is None:
            return True
        cases += split
    return True


def _positive(fact: Term) -> Term:
    """The fact with an outer `not` pushed inward, and `<` written with `<=`."""
    inner = fact.args[0] if fact.kind is Kind.NOT else fact
    if inner.kind in (Kind.LT, Kind.LE) and inner.args[0].sort is INT:
        low, high = inner.args if inner is fact else reversed(inner.args)
        is_strict = (inner.kind is Kind.LT) == (inner is fact)
        return op(Kind.LE, op(Kind.ADD, low, ONE) if is_strict else low, high)
    if inner is not fact and inner.kind in (Kind.AND, Kind.OR):
        other = Kind.OR if inner.kind is Kind.AND else Kind.AND
        return op(other, *[_positive(op(Kind.NOT, part)) for part in inner.args])
    return fact


def _is_natural(term: Term) -> bool:
    return is_natural(term, lambda part: part.kind is Kind.VAR)


def _exceeds(a: Term, b: Term) -> bool:
    return _is_natural(as_term(difference(a, op(Kind.ADD, b, ONE))))


def _is_comparison(fact: Term) -> bool:
    return fact.kind in (Kind.EQ, Kind.LE) and fact.args[0].sort is INT


def _is_false(fact: Term) -> bool:
    if not _is_comparison(fact):
        return fact is FALSE
    if fact.kind is Kind.LE:
        return _exceeds(*fact.args)
    gap = difference(*fact.args)
    step = gcd(*[n for factors, n in gap.items() if factors])
    return _exceeds(*fact.args) or _exceeds(*reversed(fact.args)) or (step > 1 and gap.get((), 0) % step != 0)


def _solutions(fact: Term) -> Iterator[tuple[Term, Term]]:
    """A variable with a value for it that makes the fact true, and loses none of its solutions."""
    gap = difference(fact.args[1], fact.args[0])
    for factors, coefficient in gap.items():
        rest = {other: -n * coefficient for other, n in gap.items() if other != factors}
        if len(factors) != 1 or factors[0].kind is not Kind.VAR or factors[0] in as_term(rest).free:
            continue
        if fact.kind is Kind.EQ and all(n % coefficient**2 == 0 for n in rest.values()):
            yield factors[0], as_term({other: n // coefficient**2 for other, n in rest.items()})
        elif fact.kind is Kind.LE and coefficient == 1 and rest and _is_natural(as_term(rest)):
            yield factors[0], op(Kind.ADD, factors[0], as_term(rest))  # n >= m: n is now what it has over m


def _split(facts: list[Term]) -> list[list[Term]] | None:
    """Simpler cases that cover every solution of the facts, or None if there is nothing more to try."""
    if any(map(_is_false, facts)) or op(Kind.AND, TRUE, *facts) is FALSE:
        return []
    for fact in filter(_is_comparison, facts):
        for unknown, value in _solutions(fact):
            rest = [replace(other, {unknown: value}) for other in facts if other is not fact]
            return [rest if _is_natural(value) else [*rest, op(Kind.LE, ZERO, value)]]
    for fact in facts:
        if fact.kind is Kind.OR:
            return [[part, *[other for other in facts if other is not fact]] for part in fact.args]
    for part in subterms(facts):
        if part.kind is Kind.WHERE and not part.level:
            test = part.args[0]
            return [
                [holds, *[_swapped(fact, {part: branch}) for fact in facts]]
                for holds, branch in ((test, part.args[1]), (op(Kind.NOT, test), part.args[2]))
            ]
    return None


def _swapped(term: Term, new: dict[Term, Term]) -> Term:
    for part in subterms([term], lambda part: part.kind is not Kind.LAMBDA and part not in new):
        if part not in new:
            new[part] = _rebuilt(part, new)
    return new[term]


def _rebuilt(term: Term, new: dict[Term, Term]) -> Term:
    if not term.args or term.kind is Kind.LAMBDA:
        return term
    return build(term.kind, term.sort, tuple(new[arg] for arg in term.args), term.payload)


def reduced(term: Term, known: Sequence[Term]) -> Term:
    """A simpler term that is equal wherever what is known holds, and every variable is a natural."""
    if term.sort is BOOL and not possible(op(Kind.NOT, term), known):
        return TRUE
    new: dict[Term, Term] = {}
    for part in outside_binders(term):
        new[part] = _settled(_rebuilt(part, new), known)
    return new[term]


def _settled(term: Term, known: Sequence[Term]) -> Term:
    if term.sort is BOOL and term.args:
        return FALSE if not possible(term, known) else term if possible(op(Kind.NOT, term), known) else TRUE
    if term.kind is Kind.WHERE and term.sort is INT:
        test, a, b = term.args
        for kept, elsewhere in ((b, test), (a, op(Kind.NOT, test))):
            if not possible(op(Kind.AND, elsewhere, op(Kind.NOT, op(Kind.EQ, a, b))), known):
                return kept
    if term.kind in (Kind.FLOORDIV, Kind.MOD) and term.args[1].kind is Kind.CONST and term.args[1] is not ZERO:
        # (2n + 1) // 2 is n + 1 // 2.
        dividend, divisor = dict(polynomial(term.args[0])), term.args[1].payload
        whole, left = divmod(dividend.pop((), 0), divisor)
        if all(n % divisor == 0 for n in dividend.values()):
            quotient = as_term({factors: n // divisor for factors, n in dividend.items()})
            return const(left) if term.kind is Kind.MOD else op(Kind.ADD, quotient, const(whole))
    return term
