"""Facts, the one rule that combines them, and the axioms of quantifiers, functions and recursion.

A fact is about simplified terms, in which everything has a value: a sequence has some element at every integer,
x // 0 and x / 0 are 0, and so is an empty maximum. The indices of a shape are 0 past their ends. A tensor or a
function that is a variable sees only the elements of a sequence that are in bounds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from opsem.proofs.core.smt import Script, is_contradictory
from opsem.spec.polynomials import as_term, difference
from opsem.spec.simplify import (
    COMBINE,
    at,
    build,
    call,
    implies,
    inside,
    length,
    minus,
    op,
    over,
    point_of,
    replace,
    rewrite,
    sequence,
    simplify,
    unfold,
)
from opsem.spec.sorts import BOOL, INDEX, INT, REAL
from opsem.spec.terms import (
    FALSE,
    FOLDS,
    ONE,
    TRUE,
    ZERO,
    Kind,
    Term,
    bind,
    conjuncts,
    const,
    make,
    subterms,
    variable,
    with_args,
    zero_of,
)

if TYPE_CHECKING:
    from opsem.spec.traces import Trace

SEAL = object()
"""What the core's modules pass to make a Fact or a Theorem. A test checks that no other module names it."""


class RuleError(Exception):
    """A rule was used on something that it does not apply to."""


def insist(holds: object, complaint: str) -> None:
    if not holds:
        raise RuleError(complaint)


@dataclass(frozen=True, eq=False)
class Fact:
    """The claim holds at every value of the variables at which the hypotheses do."""

    seal: InitVar[object]
    claim: Term
    hypotheses: tuple[Term, ...] = ()
    queries: tuple[str, ...] = ()
    lemmas: tuple[Trace, ...] = ()

    def __post_init__(self, seal: object) -> None:
        insist(seal is SEAL, "only the core makes facts")
        insist(self.claim.sort is BOOL and not self.claim.level, "a fact is a closed truth")


def normal(term: Term) -> Term:
    """The form that facts are about."""
    return simplify(term, False, True)


def conjunction(claims: Iterable[Term]) -> Term:
    return op(Kind.AND, TRUE, *claims)


def equal(a: Term, b: Term) -> Term:
    insist(a.sort is b.sort, "only terms of one sort are compared")
    return TRUE if a is b else op(Kind.EQ, a, b)


def decide(
    hypotheses: Sequence[Term], goal: Term, facts: Sequence[Fact] = (), linear: bool = True, steps: int = 1_000_000
) -> Fact | None:
    """The goal, if it follows from the hypotheses and facts with no reasoning about quantifiers."""
    hypotheses, facts = tuple(hypotheses), tuple(facts)
    insist(all(isinstance(fact, Fact) for fact in facts), "that is not a fact")
    given = frozenset(hypotheses)
    known = [*hypotheses]
    for fact in facts:
        missing = [hypothesis for hypothesis in fact.hypotheses if hypothesis not in given]
        known.append(implies(conjunction(missing), fact.claim) if missing else fact.claim)
    queries = [query for fact in facts for query in fact.queries]
    if not {part for claim in known for part in conjuncts(claim)}.issuperset(conjuncts(goal)):
        script = Script([*known, op(Kind.NOT, goal)], linear)
        if not is_contradictory(script, steps):
            return None
        queries.append(script.text)
    lemmas = dict.fromkeys(lemma for fact in facts for lemma in fact.lemmas)
    return Fact(SEAL, goal, hypotheses, tuple(dict.fromkeys(queries)), tuple(lemmas))


def witness(claim: Term) -> Term:
    """A point at which a ∀ fails, if there is one. Over a count, it is the first."""
    insist(claim.kind in (Kind.ALL, Kind.EVERY) and not claim.level, "only a closed ∀ has a witness")
    point = make(Kind.WITNESS, claim.args[-1].sort.parts[0], (), claim)
    return point_of(point, claim.args[0]) if claim.kind is Kind.ALL else point


def within(claim: Term, point: Term) -> Term:
    return inside(point, claim.args[0]) if claim.kind is Kind.ALL else TRUE


def for_all_intro(claim: Term, at_witness: Fact) -> Fact:
    """A ∀, from its body at its witness."""
    point = witness(claim)
    insist(isinstance(at_witness, Fact), "that is not a fact")
    insist(at_witness.claim is call(claim.args[-1], point), "that is not the body at the witness")
    placed = conjuncts(within(claim, point))
    kept = tuple(hypothesis for hypothesis in at_witness.hypotheses if hypothesis not in placed)
    return Fact(SEAL, claim, kept, at_witness.queries, at_witness.lemmas)


@lru_cache(maxsize=1 << 12)
def fails_at_witness(claim: Term) -> Fact:
    point = witness(claim)
    return Fact(SEAL, op(Kind.OR, claim, op(Kind.AND, within(claim, point), op(Kind.NOT, call(claim.args[-1], point)))))


def holds_before_witness(claim: Term) -> Fact:
    """Induction: a ∀ over a count that fails, and not at 0, holds just before its witness."""
    insist(claim.kind is Kind.ALL and claim.args[0].sort is INT, "that is not a ∀ over a count")
    point = witness(claim)
    return Fact(SEAL, op(Kind.OR, claim, op(Kind.LE, point, ZERO), call(claim.args[1], minus(point, ONE))))


def tidy_index(point: Term, domain: Term) -> Term:
    """The point as a member of the domain is spelt: an index has the shape's length, and 0 past its ends."""
    insist(point.sort is domain.sort, "the point has the wrong sort")
    if domain.sort is INT:
        return point
    rank = length(domain)
    source = point.args[1].body.args[0] if point.kind is Kind.SEQ and point.args[1].body.kind is Kind.AT else point
    is_witness = source.kind is Kind.WITNESS and source.payload.kind is Kind.ALL and point is witness(source.payload)
    if is_witness and length(point) is rank:
        return point
    return sequence(rank, lambda k: op(Kind.WHERE, inside(k, rank), at(point, k), ZERO))


@lru_cache(maxsize=1 << 14)
def pruned(term: Term, is_defined: bool = False, is_read_in_bounds: bool = False) -> Term:
    """The term without the tests that the range of a bound position decides.

    That changes a sequence out of bounds, so it is done only where nothing looks there, as in a defined term.
    """
    if not term.args or term.kind is Kind.RECURSE:
        return term
    if term.kind is Kind.LAMBDA:
        return with_args(term, (*term.variables, pruned(term.body, is_defined)), build)
    is_variable = term.kind in (Kind.READ, Kind.APPLY) and term.args[0].kind is Kind.VAR
    args = tuple(pruned(arg, is_defined, is_defined or is_variable or term.kind in FOLDS) for arg in term.args)
    if args[0].sort is INT and (term.kind in FOLDS or (term.kind is Kind.SEQ and is_read_in_bounds)):
        args = args[0], _in_range(*args)
    return with_args(term, args, build)


def _in_range(count: Term, function: Term) -> Term:
    k = variable("k", INT)
    body = call(function, k)
    decided = {}
    for test in subterms([body], lambda part: k in part.free):
        if test.kind in (Kind.EQ, Kind.LT, Kind.LE) and test.args[0].sort is INT and not test.level:
            gap = difference(*test.args)
            if abs(gap.get((k,), 0)) == 1 and sum(any(k in f.free for f in factors) for factors in gap) == 1:
                # The gap between the two sides is monotone in k, so it is extreme at the ends of the range.
                ends = [replace(as_term(gap), {k: end}) for end in (ZERO, minus(count, ONE))]
                least, most = (end.payload if end.kind is Kind.CONST else None for end in ends[:: gap[k,]])
                if least is not None and least > -(test.kind is Kind.LT):
                    decided[test] = FALSE
                elif most is not None and most < (test.kind is Kind.LE):
                    decided[test] = const(test.kind is not Kind.EQ)
    return bind([k], rewrite(body, decided), build) if decided else function


def rewriting(a: Term, b: Term, claim: Term) -> Fact:
    """Equal scalars can stand for each other anywhere."""
    insist(a.sort.is_scalar and not a.level and not b.level, "only a closed scalar is rewritten")
    return Fact(SEAL, implies(equal(a, b), equal(claim, rewrite(claim, {a: b}))))


@lru_cache(maxsize=1 << 14)
def instance(claim: Term, point: Term) -> Term:
    """What a ∀ says of one point."""
    insist(claim.kind in (Kind.ALL, Kind.EVERY), "only a ∀ has instances")
    insist(point.sort is claim.args[-1].sort.parts[0], "the point has the wrong sort")
    if claim.kind is Kind.ALL and point.sort is INDEX:
        point = tidy_index(point, claim.args[0])
        return pruned(implies(within(claim, point), call(claim.args[-1], point)))
    return implies(within(claim, point), call(claim.args[-1], point))


def for_all_elim(claim: Term, point: Term) -> Fact:
    return Fact(SEAL, implies(claim, instance(claim, point)))


def alike(a: Term, b: Term) -> Term:
    """A reason for two reads, applications or folds to be equal."""
    insist(a.kind is b.kind and a.sort is b.sort, "only terms of one kind are alike")
    if a.kind in FOLDS:
        (domain, f), (other, g) = a.args, b.args
        return op(Kind.AND, equal(domain, other), over(Kind.ALL, domain, lambda k: equal(call(f, k), call(g, k))))
    insist(a.kind in (Kind.READ, Kind.APPLY) and a.args[0] is b.args[0], "these do not apply one function")
    insist(root(a).kind is Kind.VAR, "only a variable is known to ignore what is out of bounds")
    return conjunction(map(equal, a.args[1:], b.args[1:], strict=True))


def root(term: Term) -> Term:
    """The tensor, sequence or function that a term takes apart."""
    return root(term.args[0]) if term.kind in (Kind.READ, Kind.AT, Kind.APPLY, Kind.SHAPE, Kind.LEN) else term


def congruence(a: Term, b: Term) -> Fact:
    return Fact(SEAL, implies(alike(a, b), equal(a, b)))


def natural_length(result: Term) -> Fact:
    insist(result.kind is Kind.APPLY and result.args[0].kind is Kind.VAR, "that is not a variable's result")
    return Fact(SEAL, op(Kind.LE, ZERO, length(result)))


def is_state(term: Term) -> bool:
    """Whether it is a recursion, or an element or the length of one whose state is a sequence."""
    return (term.args[0] if term.kind in (Kind.AT, Kind.LEN) else term).kind is Kind.RECURSE


def can_unfold(term: Term) -> bool:
    return term.kind in (Kind.RECURSE, Kind.SUM, Kind.PRODUCT) and term.args[0].sort is INT


@lru_cache(maxsize=1 << 12)
def unfolded(term: Term) -> Term:
    """A call's body, or a recursion or a fold over a count with its last step taken out."""
    if term.kind is Kind.CALL:
        return unfold(term)
    if term.kind is not Kind.RECURSE and is_state(term):
        return op(term.kind, unfolded(term.args[0]), *term.args[1:])
    insist(can_unfold(term), "nothing to unfold")
    last = minus(term.args[0], ONE)
    before = op(term.kind, last, *term.args[1:])
    if term.kind is Kind.RECURSE:
        first, following = term.args[1], call(term.args[2], last, before)
    else:
        combine, neutral = COMBINE[term.kind]
        first = const(float(neutral.payload)) if term.sort is REAL else neutral
        following = op(combine, before, call(term.args[1], last))
    return op(Kind.WHERE, op(Kind.LT, last, ZERO), first, following)


def unfolding(term: Term) -> Fact:
    insist(not term.level, "only a closed term is unfolded")
    return Fact(SEAL, equal(term, unfolded(term)))


def is_empty(domain: Term) -> Term:
    return op(Kind.NOT, op(Kind.LE, ONE, domain))


def extreme(term: Term) -> Fact:
    """A maximum is reached, and not exceeded."""
    insist(term.kind is Kind.MAX, "that is not a maximum")
    domain, function = term.args
    above = over(Kind.ALL, domain, lambda k: op(Kind.LE, call(function, k), term))
    missed = over(Kind.ALL, domain, lambda k: op(Kind.LT, call(function, k), term))
    return Fact(SEAL, op(Kind.AND, above, op(Kind.OR, is_empty(domain), op(Kind.NOT, missed))))


def sum_sign(term: Term) -> Fact:
    """A sum of terms that are not negative is not negative, and no less than any of them."""
    insist(term.kind is Kind.SUM, "that is not a sum")
    (domain, function), zero = term.args, zero_of(term.sort)
    signs = over(Kind.ALL, domain, lambda k: op(Kind.LE, zero, call(function, k)))
    above = over(Kind.ALL, domain, lambda k: op(Kind.LE, call(function, k), term))
    return Fact(SEAL, implies(signs, op(Kind.AND, op(Kind.LE, zero, term), above)))


def sum_order(a: Term, b: Term) -> Fact:
    """Smaller terms give a smaller sum."""
    insist(a.kind is b.kind is Kind.SUM and a.sort is b.sort, "these are not two sums")
    (domain, f), (other, g) = a.args, b.args
    terms = over(Kind.ALL, domain, lambda k: op(Kind.LE, call(f, k), call(g, k)))
    return Fact(SEAL, implies(op(Kind.AND, equal(domain, other), terms), op(Kind.LE, a, b)))
