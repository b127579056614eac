"""Names for the long parts that a formula repeats."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, count

from opsem.spec.display.printing import formula
from opsem.spec.sorts import BOOL, INDEX, INT
from opsem.spec.terms import Kind, Term, bind, make, node, subterms, variable

_SIGNS = (Kind.NEG, Kind.NOT)
_SHORT = 21
"""A formula of at most this many characters is easier to read again than to look up."""


def abbreviated(roots: Sequence[Term], taken: Iterable[str]) -> tuple[list[Term], dict[Term, Term]]:
    """The roots with a new variable for each long part that repeats, and what each such variable stands for.

    A part that mentions bound variables becomes a function of them.
    """
    uses = Counter(roots)
    inline: set[Term] = set()
    for term in reversed(list(subterms(roots))):
        # A square shows its base once, and a sign is never part of what a name stands for.
        for arg in set(term.args) if term.kind is Kind.MUL else term.args:
            uses[arg] += uses[term] if term.kind in _SIGNS else 1
        if term.kind is Kind.CALL:
            inline.update(arg for arg in term.args if arg.kind is Kind.TENSOR)
    used, named, short = set(taken), {}, dict[Term, Term]()
    for term in subterms(roots):
        args = tuple(short[arg] for arg in term.args)
        new = short[term] = make(term.kind, term.sort, args, term.payload) if args else term
        is_part = term.args and term.kind not in (Kind.LAMBDA, *_SIGNS) and not (term.sort is BOOL and term in roots)
        if is_part and (uses[term] > 1 or term in inline) and len(formula(new)) > _SHORT:
            bound = sorted((free for free in new.free if free.kind is Kind.BOUND), key=_binding_order)
            meaning = bind(bound, new) if bound else new
            letters = "fgh" if bound or term.sort not in (INT, INDEX) else "anc" if term.sort is INT else "s"
            names = chain(letters, (f"{letters[0]}{n}" for n in count(1)))
            name = variable(next(name for name in names if name not in used), meaning.sort)
            used.add(name.payload)
            named[name] = meaning
            short[term] = node(Kind.APPLY, name, *bound) if bound else name
    return [short[root] for root in roots], named


def _binding_order(bound: Term) -> tuple[int, str]:
    return bound.payload, repr(bound.sort)
