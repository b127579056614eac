"""Which tensors a formula writes in place, and which keep lines of their own."""

from collections import Counter
from collections.abc import Callable, Sequence

from opsem.spec.definitions import Definition
from opsem.spec.gradients import Gradient, Operator
from opsem.spec.sorts import INDEX
from opsem.spec.terms import FOLDS, Kind, Term, apply, subterms, with_args
from opsem.spec.traces import body_of

_MOST_STEPS = 12
"""The operations of a tensor that is written in place. The limit also keeps a chain of stencils from doubling."""


def is_theory(definition: Definition) -> bool:
    return definition.function.__module__.startswith("opsem.spec.theory.")


def _rewritten(roots: Sequence[Term], rule: Callable[[Term, Term], Term]) -> list[Term]:
    """From the leaves up. The rule gets each node as it was, and over its new arguments."""
    done: dict[Term, Term] = {}
    for term in subterms(roots):
        done[term] = rule(term, with_args(term, tuple(done[arg] for arg in term.args)))
    return [done[root] for root in roots]


def _is_step(called: Definition) -> bool:
    """An operator with no page of its own, or a gradient, whose call tells a reader only that there is one."""
    if not isinstance(called, Operator):
        return False
    return isinstance(called, Gradient) or is_theory(called) or called.name.startswith("_")


def unfolded(roots: Sequence[Term]) -> list[Term]:
    """With the formula of each step in place of its call."""

    def rule(_: Term, term: Term) -> Term:
        is_step = term.kind is Kind.CALL and _is_step(term.payload[0].definition)
        return unfolded([body_of(term)])[0] if is_step else term

    return _rewritten(roots, rule)


def _steps(tensor: Term) -> list[Term]:
    """What is done for each element, beside working out indices."""

    def is_computed(term: Term) -> bool:
        return bool(term.level and term.args) and term.sort is not INDEX and term.kind is not Kind.READ

    return [term for term in subterms([tensor.args[1].body], is_computed) if is_computed(term)]


def _is_literal(term: Term, kind: Kind) -> bool:
    return term.kind is kind and term.args[0].kind is Kind.TENSOR


def _merged(roots: Sequence[Term]) -> list[Term]:
    """A tensor that is used once, element by element or only to be rearranged, becomes part of its user."""
    uses = Counter([*roots, *[arg for term in subterms(roots) for arg in term.args]])
    bodies = {term.args[1].body for term in uses if term.kind is Kind.TENSOR}

    def rule(old: Term, term: Term) -> Term:
        if not _is_literal(term, Kind.READ) or uses[old.args[0]] > 1:
            return term
        is_plain = old.args[1].kind is Kind.BOUND or old in bodies
        return _element(term) if is_plain and len(_steps(term.args[0])) <= _MOST_STEPS else term

    return _rewritten(roots, rule)


def _copied(_: Term, term: Term) -> Term:
    """A short tensor with no reduction is written out wherever it is read."""
    if not _is_literal(term, Kind.READ):
        return term
    steps = _steps(term.args[0])
    is_short = len(steps) <= _MOST_STEPS // 2 and not any(step.kind in FOLDS for step in steps)
    return _element(term) if is_short else term


def _element(read: Term) -> Term:
    return apply(read.args[0].args[1], read.args[1])


def inlined(roots: Sequence[Term]) -> list[Term]:
    """`tensor(s, j ↦ f(j))[i]` becomes `f(i)`, where that is easier to read than a name."""
    # Asking for a tensor's shape is no use of its elements.
    roots = _rewritten(roots, lambda _, term: term.args[0].args[0] if _is_literal(term, Kind.SHAPE) else term)
    return _merged(_rewritten(_merged(roots), _copied))
