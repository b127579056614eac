"""Where the reals of a term have values.

Facts give x / 0 a value, and floats give it another. So nothing that a proof states may depend on which.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from opsem.proofs.core.facts import SEAL, Fact, conjunction, equal, normal
from opsem.proofs.core.infinities import INDETERMINATE, LIMITS, has_infinity
from opsem.proofs.core.sums import Expander, SumLoop
from opsem.spec.conditions import RULES, Collector, Condition, Own, Topic
from opsem.spec.expr import Expr
from opsem.spec.simplify import call, implies, op, over, unfold
from opsem.spec.sorts import INT
from opsem.spec.terms import Kind, Term, apply, bind, conjuncts, node, variable
from opsem.spec.traces import body_of

type Rules = Mapping[Kind, Callable[..., Own]]


def anywhere(is_wanted: Callable[[Term], bool]) -> Callable[[Term], bool]:
    """A test for such a node in a term, or in a definition that it calls."""

    @lru_cache(maxsize=1 << 16)
    def has(term: Term) -> bool:
        if term.kind is Kind.CALL:
            trace, which = term.payload
            if has(trace.meaning(which)) or any(has(needed.condition) for needed in trace.requirements):
                return True
        return is_wanted(term) or any(map(has, term.args))

    return has


def _is_partial(term: Term) -> bool:
    is_function = term.kind is Kind.MATH and term.payload in ("log", "sqrt")
    return term.kind is Kind.DIV or is_function or (term.kind is Kind.CONST and has_infinity(term))


may_be_unreal = anywhere(_is_partial)
"""False only if every number in the term is a real one, whatever the reals in its variables."""


class Sites(Collector):
    """Applies its rules to the very terms that are computed: calls are unfolded, and a state is the recursion so far.

    In a simplified term a tensor's formula stands only where it is read, so elements that nothing uses are left out.
    """

    def __init__(
        self,
        rules: Rules,
        matters: Callable[[Term], bool],
        is_simplified: bool = True,
        is_sound: Callable[[Term], bool] = lambda _: False,
    ) -> None:
        """Terms that fail `matters` are skipped, and so are the bodies of calls that pass `is_sound`."""
        super().__init__(rules, is_sound)
        self.matters, self.is_simplified = matters, is_simplified

    def of(self, term: Term) -> list[Condition]:
        return [found for found in super().of(term) if found.topic is Topic.REALS] if self.matters(term) else []

    def _inherited(self, term: Term) -> Iterator[Condition]:
        if term.kind is Kind.CALL and not self.is_sound(term):
            yield from self.of(unfold(term) if self.is_simplified else body_of(term))
        elif term.kind is Kind.TENSOR and self.is_simplified:
            loop = SumLoop.over(term.args[0])
            for found in self.of(op(Kind.READ, term, loop.point)):
                yield found.weakened(node(Kind.ALL, loop.domain, bind([loop.variable], found.claim)))
        else:
            yield from super()._inherited(term)

    def _call(self, term: Term) -> Iterator[Condition]:
        return iter(())

    def _steps(self, term: Term) -> Iterator[Condition]:
        count, start, step = term.args
        k = variable("k", INT)
        state = node(Kind.RECURSE, k, start, step)
        self.found[state] = []
        for condition in self.of(apply(step, k, state)):
            yield condition.weakened(node(Kind.ALL, count, bind([k], condition.claim)))


def _has_value(term: Term, *operands: Expr) -> Own:
    for rules in (RULES, INDETERMINATE):
        if term.kind in rules:
            yield from rules[term.kind](term, *operands)


PARTIAL = {kind: RULES[kind] for kind in (Kind.DIV, Kind.MATH, Kind.CONST)}
HAS_VALUE = dict.fromkeys((*PARTIAL, *INDETERMINATE), _has_value)


def limits(term: Term) -> list[Condition]:
    """What the translation of a simplified term's infinities needs."""
    return Sites(LIMITS, has_infinity).of(term)


def domain(term: Term) -> list[Condition]:
    """That each real which a simplified term uses has a value."""
    return [*limits(term), *Sites(HAS_VALUE, may_be_unreal).of(term)]


@lru_cache(maxsize=1 << 12)
def surely(claim: Term, holds: bool = True) -> Term:
    """That a simplified claim holds, whichever way each comparison of reals that have no value comes out.

    With `holds` false, that it may hold.
    """
    kind, args = claim.kind, claim.args
    if not may_be_unreal(claim):
        return claim
    if kind is Kind.NOT:
        return op(kind, surely(args[0], not holds))
    if kind in (Kind.AND, Kind.OR):
        return op(kind, *[surely(arg, holds) for arg in args])
    tested = claim
    if kind is Kind.ALL:
        tested, claim = args[0], over(kind, args[0], lambda k: surely(call(args[1], k), holds))
    defined = conjunction(normal(found.claim) for found in domain(tested))
    return op(Kind.AND, defined, claim) if holds else implies(defined, claim)


def multiplied_out(term: Term) -> tuple[Term, Fact]:
    """A simplified term with each real in it multiplied out and cancelled, which is equal to it where it is defined."""
    tidied = Expander(defined=True).tidy(term)
    # A recursion stays whole, so nothing is asked of its steps.
    needs = Sites(PARTIAL, lambda part: part.kind is not Kind.RECURSE and may_be_unreal(part)).of(term)
    return tidied, Fact(SEAL, equal(term, tidied), conjuncts(*[normal(found.claim) for found in needs]))
