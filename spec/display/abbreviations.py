"""Names for the tensors inside a formula, and for the long parts that it repeats."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, count

from opsem.spec.display.typesetting import as_text
from opsem.spec.sorts import BOOL, INDEX, INT
from opsem.spec.terms import Kind, Term, bind, make, node, subterms, variable

_SIGNS = (Kind.NEG, Kind.NOT)
_SHORT = 21
"""A formula of at most this many characters is easier to read again than to look up."""


def _letters(meaning: Term) -> str:
    if meaning.sort.is_tensor:
        return "ABCDEFGH"
    return "fgh" if meaning.sort.is_function else "s" if meaning.sort is INDEX else "an" if meaning.sort is INT else "c"


def _is_long(term: Term) -> bool:
    """A tensor is followed by an index, so less of it is enough."""
    return term.kind is Kind.TENSOR or len(as_text(term)) > (_SHORT // 2 if term.sort.is_tensor else _SHORT)


def abbreviated(roots: Sequence[Term], taken: Iterable[str]) -> tuple[list[Term], dict[Term, Term]]:
    """The roots with a new variable for each such part, and what each such variable stands for.

    A part that mentions bound variables becomes a function of them.
    """
    uses = Counter(roots)
    apart: set[Term] = set()
    for term in reversed(list(subterms(roots))):
        # A square shows its base once, and a sign is never part of what a name stands for.
        for arg in set(term.args) if term.kind is Kind.MUL else term.args:
            uses[arg] += uses[term] if term.kind in _SIGNS else 1
            is_inner_tensor = arg.kind is Kind.TENSOR and term.kind is not Kind.LAMBDA
            is_fixed_choice = arg.kind is Kind.WHERE and term.level and not arg.level
            if is_inner_tensor or is_fixed_choice:
                apart.add(arg)
    used, names, short = set(taken), dict[Term, Term](), dict[Term, Term]()
    for term in subterms(roots):
        args = tuple(short[arg] for arg in term.args)
        new = short[term] = make(term.kind, term.sort, args, term.payload) if args else term
        is_part = term.args and term.kind not in (Kind.LAMBDA, *_SIGNS) and not (term.sort is BOOL and term in roots)
        if is_part and (uses[term] > 1 or term in apart) and _is_long(new):
            bound = sorted((free for free in new.free if free.kind is Kind.BOUND), key=_binding_order)
            meaning = bind(bound, new) if bound else new
            if meaning not in names:
                letters = _letters(meaning)
                free = chain(letters, (f"{letters[0]}{n}" for n in count(1)))
                names[meaning] = variable(next(name for name in free if name not in used), meaning.sort)
                used.add(names[meaning].payload)
            short[term] = node(Kind.APPLY, names[meaning], *bound) if bound else names[meaning]
    return [short[root] for root in roots], {name: meaning for meaning, name in names.items()}


def _binding_order(bound: Term) -> tuple[int, str]:
    return bound.payload, repr(bound.sort)
