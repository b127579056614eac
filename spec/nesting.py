"""How deep a term may be. Every interpretation recurses on terms, so the limit is held once, when one is traced."""

import sys
from collections.abc import Iterable

from opsem.spec.errors import DefinitionError
from opsem.spec.terms import Kind, Term, subterms

MOST_DEPTH = 1_500
_CALL = 5
"""The levels that a call adds to its arguments: about what they gain when it is unfolded."""
# Python's usual 1,000 frames end at a chain of some 30 operators. At 12,000, a runaway recursion overflows the C stack.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 8_000))


def depth(results: Iterable[Term]) -> int:
    """The longest path from a result to a leaf, or into a call."""
    found: dict[Term, int] = {}
    for term in subterms(results):
        below = max([found[arg] for arg in term.args], default=0)
        found[term] = max(below + _CALL, term.payload[0].depth + 1) if term.kind is Kind.CALL else below + 1
    return max(found.values(), default=0)


def too_deep(name: str) -> DefinitionError:
    return DefinitionError(
        f"{name} is nested more than {MOST_DEPTH:,} levels deep: "
        "write a long loop with sum_over or recurse, or split it into several operators and take them one by one"
    )
