"""Functions that stand for a kernel's values. What one means is worked out only if the goal `value` needs it."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.proving.symbols import applied, function_named
from opsem.spec.simplify import build, op, replace, rewrite
from opsem.spec.sorts import Sort
from opsem.spec.terms import FALSE, TRUE, Kind, Term, bind, conjuncts


class Definitions:
    def __init__(self) -> None:
        self._meanings: dict[Term, tuple[Sequence[Term], Callable[[], Term]]] = {}
        self._resolved: dict[Term, Term] = {}
        self._under_way: list[Term] = []
        self._unknown: dict[Term, str] = {}
        """What each of the others stands for."""

    def add(self, name: str, sort: Sort, variables: Sequence[Term], meaning: Callable[[], Term] | str) -> Term:
        """Returns the function at these variables, which are all that its value may depend on."""
        function = function_named(name, sort, len(variables))
        if isinstance(meaning, str):
            self._unknown[function] = meaning
        else:
            self._meanings[function] = variables, meaning
        return applied(function, variables)

    def resolved(self, term: Term, kept: Term | None = None) -> Term:
        """With what each function means in its place, but for the one that is `kept`."""
        functions = sorted(term.free.intersection(self._meanings) - {kept}, key=attrgetter("digest"))
        return replace(term, {function: self._meaning(function, kept) for function in functions})

    def _meaning(self, function: Term, kept: Term | None) -> Term:
        if function in self._resolved:
            return self._resolved[function]
        if function in self._under_way:
            raise Unsupported("a loop in which several tiles feed each other")
        variables, meaning = self._meanings[function]
        self._under_way.append(function)
        try:
            body = self.resolved(meaning(), kept)
        finally:
            self._under_way.pop()
        found = bind(variables, body, build) if variables else body
        if kept not in found.free:
            self._resolved[function] = found
        return found

    def unknowns_in(self, terms: Iterable[Term]) -> list[str]:
        free = frozenset().union(*[term.free for term in terms])
        return [what for function, what in self._unknown.items() if function in free]


def chosen(test: Term, then: Term, otherwise: Term) -> Term:
    """A choice, each side of which knows how the test came out."""
    then = rewrite(then, dict.fromkeys(conjuncts(test), TRUE))
    return op(Kind.WHERE, test, then, otherwise if test is FALSE else rewrite(otherwise, {test: FALSE}))
