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


def _bound_in(term: Term) -> list[Term]:
    bound = [free for free in term.free if free.kind is Kind.BOUND]
    return sorted(bound, key=lambda each: (each.payload, repr(each.sort)))


def _closed(term: Term) -> Term:
    """As a function of the bound variables that it mentions, so that it is the same term under any binders."""
    return bind(_bound_in(term), term) if term.level else term


def _wanted(roots: Sequence[Term]) -> set[Term]:
    """The parts that repeat, or that read better apart."""
    # The kind tells a function from its own body.
    keys = {term: (term.kind, _closed(term)) for term in subterms(roots)}
    uses, apart, counted = Counter(keys[root] for root in roots), set(), set()
    for term in reversed(keys):
        # A sign is never part of what a name stands for.
        if keys[term] in counted and term.kind not in _SIGNS:
            continue
        counted.add(keys[term])
        for arg in set(term.args) if term.kind is Kind.MUL else term.args:  # a square shows its base once
            uses[keys[arg]] += uses[keys[term]] if term.kind in _SIGNS else 1
            is_inner_tensor = arg.kind is Kind.TENSOR and term.kind is not Kind.LAMBDA
            is_fixed_choice = arg.kind is Kind.WHERE and term.level and not arg.level
            if is_inner_tensor or is_fixed_choice:
                apart.add(keys[arg])
    return {term for term, key in keys.items() if uses[key] > 1 or key in apart}


def abbreviated(
    roots: Sequence[Term], taken: Iterable[str], called: Sequence[str] = ()
) -> tuple[list[Term], dict[Term, Term]]:
    """The roots with a variable for each such part, and what each such variable stands for.

    A part that mentions bound variables becomes a function of them. A root that is part of another keeps the name that
    it is `called`.
    """
    wanted, own = _wanted(roots), dict(zip(roots, called, strict=False))
    used, names, short = set(taken), dict[Term, Term](), dict[Term, Term]()
    for term in subterms(roots):
        args = tuple(short[arg] for arg in term.args)
        new = short[term] = make(term.kind, term.sort, args, term.payload) if args else term
        is_part = term.args and term.kind not in (Kind.LAMBDA, *_SIGNS) and not (term.sort is BOOL and term in roots)
        if is_part and term in wanted and _is_long(new):
            meaning = _closed(new)
            if meaning not in names:
                letters = _letters(meaning)
                free = chain(letters, (f"{letters[0]}{n}" for n in count(1)))
                name = own.get(term) or next(name for name in free if name not in used)
                names[meaning] = variable(name, meaning.sort)
                used.add(name)
            short[term] = node(Kind.APPLY, names[meaning], *_bound_in(new)) if new.level else names[meaning]
    return [short[root] for root in roots], {name: meaning for meaning, name in names.items()}
