"""How deep a term may be. Every interpretation recurses on terms, so the limit is held once, when one is traced."""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from threading import RLock

from opsem.spec.errors import DefinitionError
from opsem.spec.terms import Kind, Term, subterms

MOST_DEPTH = 1_500
_CALL = 5
"""The levels that a call adds to its arguments: about what they gain when it is unfolded."""
_FRAMES = 8_000
"""Python's usual 1,000 end at a chain of some 30 operators. At 12,000, a runaway recursion overflows the C stack."""


class _Room:
    """All threads share one limit, so the first call to enter raises it, and the last to leave puts it back."""

    def __init__(self) -> None:
        self.lock, self.calls, self.usual = RLock(), 0, 0

    def __enter__(self) -> None:
        with self.lock:
            if sys.getrecursionlimit() < _FRAMES:
                self.usual = sys.getrecursionlimit()
                sys.setrecursionlimit(_FRAMES)
            self.calls += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.calls -= 1
            if self.calls == 0 and self.usual:
                if sys.getrecursionlimit() == _FRAMES:
                    sys.setrecursionlimit(self.usual)
                self.usual = 0


_room = _Room()


def recursing[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For each function through which users reach an interpretation of terms: it runs with room for the deepest."""

    @wraps(function)
    def with_room(*args: P.args, **options: P.kwargs) -> T:
        __tracebackhide__ = True
        with _room:
            return function(*args, **options)

    return with_room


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
