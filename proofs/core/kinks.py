"""What a gradient's law leaves out: the inputs at which the operator may have no derivative.

A kink, or point of non-differentiability, needs two compared reals to be equal, or a root's argument or a cut
real's fraction to be 0, without staying so nearby. Everywhere else each branch is taken on a whole neighbourhood,
and `Derivative` gives the derivative. The functions of the language are analytic, so the kinks have measure zero.

Each claim here follows from there being no kink. To assume it therefore leaves out no region.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from opsem.proofs.core.derivatives import Derivative, place_of
from opsem.proofs.core.domains import HAS_VALUE, Rules, Sites, anywhere, may_be_unreal, surely
from opsem.proofs.core.facts import RuleError, conjunction, equal, normal, root
from opsem.proofs.core.infinities import extended
from opsem.proofs.core.sums import Expander, as_real
from opsem.spec.adjoints import holds_reals
from opsem.spec.conditions import Condition, Own, Topic, each_entry
from opsem.spec.expr import Expr
from opsem.spec.primitives import IDENTITIES, KINKED
from opsem.spec.simplify import call, implies, op, over
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, TRUE, Kind, Term, const, outside_binders

_ZERO = const(0.0)
_ZERO_KEEPING = ("abs", "sqrt", "tanh", "erf", *IDENTITIES)

type IsFlat = Callable[[Term], Term]
"""For a real, something that holds if it is constant nearby."""


def is_never_negative(term: Term) -> bool:
    """Whether that is plain from its form, as of a count, a square or an exponential. A root must be defined."""
    kind, args = term.kind, term.args
    if kind is Kind.CONST:
        return bool(term.payload >= 0)
    if kind is Kind.MATH:
        return term.payload in ("exp", "abs", "sqrt")
    if kind in (Kind.SUM, Kind.WHERE):
        return all(map(is_never_negative, args[1:] if kind is Kind.WHERE else [args[1].body]))
    if kind is Kind.MUL and len(args) == 2 and args[0] is args[1]:
        return True
    is_combined = kind in (Kind.ADD, Kind.MUL, Kind.DIV) or (kind is Kind.CAST and term.sort is REAL)
    return is_combined and all(map(is_never_negative, args))


def _stays_zero(term: Term, is_flat: IsFlat) -> Term:
    """Something that holds if a real is 0 all round this input."""
    kind, args, stays = term.kind, term.args, partial(_stays_zero, is_flat=is_flat)
    if kind is Kind.NEG or (kind is Kind.MATH and term.payload in _ZERO_KEEPING):
        return stays(args[0])
    if kind in (Kind.MUL, Kind.DIV):  # a product of analytic functions is only 0 all round if a factor is
        return op(Kind.OR, *map(stays, args))
    if kind is Kind.WHERE:
        return conjunction([implies(args[0], stays(args[1])), op(Kind.OR, args[0], stays(args[2]))])
    if kind is Kind.ADD and is_never_negative(term):
        return conjunction(map(stays, args))
    if kind is Kind.SUM and is_never_negative(term):
        return over(Kind.ALL, args[0], lambda k: stays(call(args[1], k)))
    return op(Kind.AND, equal(term, _ZERO), is_flat(term))


def _same_slope(derivative: Derivative, a: Term, b: Term = _ZERO) -> Term:
    try:
        return equal(derivative(a), derivative(b))
    except RuleError:
        return TRUE  # the slope is not known, so nothing is left out


def kinks(derivative: Derivative, term: Term) -> list[Term]:
    """One claim for each comparison in a simplified term that the source takes part in: this element has no kink."""

    def apart(a: Term, b: Term) -> Term:
        if _ZERO in (a, b):
            gap = a if b is _ZERO else b
            return implies(op(Kind.EQ, a, b), _stays_zero(gap, partial(_same_slope, derivative)))
        return implies(op(Kind.EQ, a, b), _same_slope(derivative, a, b))

    def compared(term: Term, *_: Expr) -> Own:
        if (term.kind is not Kind.MATH or term.payload in KINKED) and term.args[0].sort is REAL:
            a, b = (*term.args, _ZERO)[:2]  # abs compares with 0
            yield Topic.REALS, str, Expr(apart(a, b))

    def cut(term: Term, value: Expr) -> Own:
        if term.sort is INT and value.term.sort is REAL:
            yield Topic.REALS, str, Expr(apart(value.term, as_real(term)))

    def tied(term: Term, *_: Expr) -> Own:
        domain, f = term.args
        every = partial(over, Kind.ALL, domain)

        def at_top(a: Term, b: Term) -> Term:
            return implies(op(Kind.EQ, a, term), apart(a, b))

        if term.sort is REAL:
            yield Topic.REALS, str, Expr(every(lambda k: every(lambda m: at_top(call(f, k), call(f, m)))))

    def opaque(term: Term, *_: Expr) -> Own:
        raise RuleError(f"it is not known where {term} has kinks")

    rules: Rules = {
        **dict.fromkeys((Kind.EQ, Kind.LT, Kind.LE, Kind.MATH), compared),
        **dict.fromkeys((Kind.EVERY, Kind.APPLY), opaque),
        Kind.CAST: cut,
        Kind.MAX: tied,
    }

    def matters(part: Term) -> bool:
        return derivative.source in part.free and _has_reals(part)

    return [found.claim for found in Sites(rules, matters).of(term)]


_has_reals = anywhere(lambda term: term.sort is REAL)


def _is_flat_in(moving: Collection[Term], term: Term) -> Term:
    """No slope and no curvature as all of one variable moves, and no slope by any one element that is read."""
    claims = []
    for source in (given for given in moving if given in term.free):
        along = Derivative(source, None)
        reads = [part for part in outside_binders(term) if part.kind is Kind.READ and root(part) is source]
        try:
            slopes = [along(term), along(along(term)), *[Derivative(source, place_of(read))(term) for read in reads]]
            claims += [equal(Expander().tidy(slope), _ZERO) for slope in slopes]
        except RuleError:
            pass  # as in `_same_slope`
    return conjunction(claims)


def _is_no_lone_zero(moving: Collection[Term], value: Expr) -> Expr:
    """It is not 0, unless it stays so."""
    stays = _stays_zero(extended(normal(value.term)).value, partial(_is_flat_in, moving))
    return value != 0 if stays is FALSE else (value != 0) | Expr(stays)


_has_root = anywhere(lambda term: term.kind is Kind.MATH and term.payload == "sqrt")


def roots(terms: Sequence[Term], inputs: Collection[Term], may_stay: bool, only_used: bool = False) -> list[Condition]:
    """That no root which the inputs take part in is at 0. With `may_stay`, unless it is 0 all round."""

    def rule(term: Term, *operands: Expr) -> Own:
        if term.payload == "sqrt" and not normal(term).free.isdisjoint(inputs):
            claim = each_entry(operands[0], partial(_is_no_lone_zero, inputs) if may_stay else lambda a: a != 0)
            yield Topic.REALS, lambda: f"{operands[0]} is not just reaching 0, where sqrt has no slope", claim

    sites = Sites({Kind.MATH: rule}, _has_root, is_simplified=only_used)
    return [found for term in terms for found in sites.of(normal(term) if only_used else term)]


# What may become, on floats, of a real that has no value. A NaN that reaches a result leaves the operator with no
# derivative there. But exp, a maximum or a division can turn an infinity into a number, and a comparison a NaN too.
_SPREADS, _ABSORBS_INFINITY, _ABSORBS_ALL = range(3)


def _absorption(term: Term) -> int:
    is_cut = term.kind is Kind.CAST and term.sort is INT
    if is_cut or term.kind in (Kind.EQ, Kind.LT, Kind.LE, Kind.RECURSE, Kind.APPLY):
        return _ABSORBS_ALL
    if term.kind is Kind.MATH and term.payload == "finite_or_zero":
        return _ABSORBS_ALL
    is_bounded = term.kind is Kind.MATH and term.payload in ("exp", "tanh", "erf", "maximum", "minimum")
    return _ABSORBS_INFINITY if is_bounded or term.kind is Kind.MAX else _SPREADS


class _Assumable(Sites):
    def __init__(self, level: int, moving: Collection[Term], peers: list[_Assumable]) -> None:
        super().__init__(dict.fromkeys(HAS_VALUE, self._rule), may_be_unreal)
        self.level, self.moving, self.peers = level, moving, peers

    def _inherited(self, term: Term) -> Iterator[Condition]:
        if term.kind is Kind.DIV:
            yield from self.of(term.args[0])
            yield from self.peers[max(self.level, _ABSORBS_INFINITY)].of(term.args[1])
        else:
            yield from Sites._inherited(self.peers[max(self.level, _absorption(term))], term)

    def _rule(self, term: Term, *operands: Expr) -> Own:
        has_pole = term.kind is Kind.DIV or (term.kind is Kind.MATH and term.payload == "log")
        if self.level == _SPREADS or (self.level == _ABSORBS_INFINITY and not has_pole):
            yield from HAS_VALUE[term.kind](term, *operands)
        elif has_pole:
            yield Topic.REALS, str, _is_no_lone_zero(self.moving, operands[-1])
            if self.level == _ABSORBS_INFINITY:
                is_number = (operands[0] != 0) | (operands[1] != 0) if term.kind is Kind.DIV else operands[0] >= 0
                yield Topic.REALS, str, is_number


def assumable(term: Term, variables: Collection[Term]) -> Term:
    """What a simplified term needs to be a number on floats too, but for a set of measure zero."""
    moving = [given for given in variables if holds_reals(given.sort) and not given.sort.is_function]
    peers: list[_Assumable] = []
    peers += [_Assumable(level, moving, peers) for level in (_SPREADS, _ABSORBS_INFINITY, _ABSORBS_ALL)]
    return conjunction(surely(normal(found.claim), False) for found in peers[_SPREADS].of(term))
