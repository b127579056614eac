"""Reading the form of a term, where a rule of the bound depends on it."""

from collections.abc import Iterator

from opsem.spec.simplify import call
from opsem.spec.sorts import INT
from opsem.spec.terms import FOLDS, Kind, Term, const, contains

type Layer = tuple[Term, Term | None]
"""The count and the variable of a sum, or a guard and None."""


def opened(term: Term) -> Term:
    """The formula behind a read of a stored tensor."""
    while term.kind is Kind.READ and term.args[0].kind is Kind.TENSOR:
        term = call(term.args[0].args[1], *term.args[1].args)
    return term


def is_positive(term: Term) -> bool:
    """Whether it is built so that it cannot be negative, and nothing in it can cancel."""
    kind, args = term.kind, term.args
    if kind is Kind.READ and args[0].kind is Kind.TENSOR:
        return is_positive(args[0].args[1].body)
    if kind is Kind.CONST or kind is Kind.MATH:
        return bool(term.payload in ("exp", "abs", "sqrt", "pi") if kind is Kind.MATH else term.payload >= 0)
    if kind in FOLDS or kind is Kind.WHERE:
        return all(map(is_positive, args[1:] if kind is Kind.WHERE else [args[1].body]))
    return kind in (Kind.ADD, Kind.MUL) and ((kind is Kind.MUL and args[0] is args[1]) or all(map(is_positive, args)))


def cannot_cancel(term: Term) -> bool:
    """As `is_positive`, taking a parameter such as eps and a count to be positive."""
    term = opened(term)
    if term.kind in (Kind.ADD, Kind.MUL, Kind.DIV) and not is_positive(term):
        return all(map(cannot_cancel, term.args))
    if term.kind is Kind.MATH and term.payload in ("sqrt", "abs"):
        return cannot_cancel(term.args[0])
    return term.kind is Kind.VAR or (term.kind is Kind.CAST and term.payload is None) or is_positive(term)


def parts_of(term: Term, kind: Kind) -> Iterator[Term]:
    """The addends or the factors, without their signs."""
    if term.kind is kind is Kind.ADD and len(set(term.args)) == 1:
        yield from term.args  # taken further apart, a chain of doublings has exponentially many addends
    elif term.kind is kind or term.kind is Kind.NEG:
        for arg in term.args:
            yield from parts_of(arg, kind)
    else:
        yield term


def reads_tensors(term: Term) -> bool:
    return contains(term, Kind.READ)


def is_exp(term: Term) -> bool:
    return term.kind is Kind.MATH and term.payload == "exp"


def is_peak(term: Term) -> bool:
    return opened(term).kind is Kind.MAX


def share_exponent(above: Term, below: Term) -> Term | None:
    """If a quotient is an element of a softmax, exp(a - max) over the sum that has it for a term: its a - max."""
    above, below = opened(above), opened(below)
    if not (is_exp(above) and below.kind is Kind.SUM):
        return None
    is_shifted = any(map(is_peak, parts_of(above.args[0], Kind.ADD)))
    terms = (_unguarded(call(below.args[1], k)) for k in above.free if k.sort is INT)
    return above.args[0] if is_shifted and above in terms else None


def _unguarded(term: Term) -> Term:
    term = opened(term)
    return _unguarded(term.args[1]) if term.kind is Kind.WHERE and term.args[2] is const(0.0) else term


def is_one_point(layers: list[Layer]) -> bool:
    """Whether an equation ties each variable of these sums to something outside them."""
    own = {k for _, k in layers if k}
    sides = [pair for guard, k in layers if not k and guard.kind is Kind.EQ for pair in (guard.args, guard.args[::-1])]
    return own <= {k for k, value in sides if own.isdisjoint(value.free)}


def is_logistic(term: Term) -> bool:
    """A sum such as 1 + exp(x)."""
    return term.kind is Kind.ADD and any(map(is_exp, parts_of(term, Kind.ADD))) and is_positive(term)
