"""The values that one run has computed, so that each is computed once and let go after its last use."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opsem.reference import axes
from opsem.reference.axes import Axis, Table, axes_in
from opsem.reference.dtypes import FLOAT64, INTEGERS, DType, follows_values
from opsem.reference.patterns import nest
from opsem.spec.sorts import INT
from opsem.spec.terms import FOLDS, Kind, Term

EXACT = np.dtype(object)
_LARGE = 1 << 13
"""A temporary with more elements is let go after its last use. Smaller ones are not worth counting."""

planned = lru_cache(maxsize=1 << 14)
"""For the functions from terms to terms, whose results serve every run."""

opened = planned(axes.opened)


def dim(axis: Term) -> int:
    """The dimension of the grid along which an axis lies."""
    return -1 - int(axis.payload.position)


class Scope(dict[Any, Any]):
    """The value of each term in a run, or in one turn of a loop within it. It is computed when first looked up.

    An integer or a boolean without axes is Python's own. Reals are float64, unless the value tensors hold no floats.
    """

    def __init__(
        self,
        rules: Mapping[Kind, Callable[[Scope, Term], Any]],
        dtype: DType,
        given: Mapping[Term, Any],
        results: tuple[Term, ...] = (),
        outer: Scope | None = None,
        turn: Term | None = None,
    ) -> None:
        super().__init__(given)
        self.rules, self.dtype, self.given, self.results, self.outer = rules, dtype, given, results, outer
        self.on_integers = dtype in INTEGERS
        self.turn = turn
        """The position in a list, while its parts are computed one by one."""
        self._temporaries: dict[Term, tuple[Any, int]] = {}
        """Large values, each with how many more times it will be asked for."""
        self._dropped: set[Term] = set()
        """If one of these is asked for again, its count was too low, and from then on it is kept."""

    def inner(self, given: Mapping[Term, Any], turn: Term | None = None) -> Scope:
        """With values for more variables. What does not depend on them is computed in this scope, and so once."""
        return Scope(self.rules, self.dtype, given, (), self, turn or self.turn)

    def __missing__(self, term: Term) -> Any:
        if term in self._temporaries:
            value, left = self._temporaries.pop(term)
        elif self.outer is not None and _variables(term).isdisjoint(self.given):
            value = self[term] = self.outer[term] = self.outer[term]  # the next turn needs it too
            return value
        else:
            value = self.rules[term.kind](self, term)
            is_large = type(value) is np.ndarray and value.size > _LARGE
            left = _uses(self.results).get(term, 0) if is_large and term not in self._dropped else 0
        if left == 0:
            self[term] = value
        elif left > 1:
            self._temporaries[term] = value, left - 1
        else:
            self._dropped.add(term)
        return value

    def each(self, terms: Iterable[Term]) -> list[Any]:
        return list(map(self.__getitem__, terms))

    def shared[T](self, make: Callable[..., T], terms: Sequence[Term], **options: Any) -> T:
        """`make` of the values of some terms, once for all the turns in which these are the same."""
        if self.outer is not None and all(_variables(term).isdisjoint(self.given) for term in terms):
            return self.outer.shared(make, terms, **options)
        key = make, *terms, *options.values()
        if key not in self:
            self[key] = make(*self.each(terms), **options)
        made: T = self[key]
        return made

    def extents(self, along: Iterable[Term]) -> dict[int, int]:
        return {dim(axis): self[axis.payload.extent] for axis in along}

    def is_empty(self, along: Iterable[Term]) -> bool:
        """Nothing is computed on an empty grid, however long its other axes are."""
        return any(self[axis.payload.extent] <= 0 for axis in along)

    def working_dtype(self, real: Term) -> DType:
        """Beside integer tensors, whole constants and parameters are exact until they meet values of some dtype."""
        if not self.on_integers:
            return FLOAT64
        follows = follows_values(real)
        if follows is not None:
            return self.dtype if follows else FLOAT64
        root = self
        while root.outer is not None:
            root = root.outer
        has_floats = any(isinstance(root.given.get(each), float) or each.sort.is_function for each in real.free)
        return FLOAT64 if has_floats else EXACT


@planned
def _variables(term: Term) -> frozenset[Term]:
    """Those that it mentions, also through the extent of an axis or the formula of a table."""
    extents = [each.payload.extent for each in term.free if type(each.payload) is Axis]
    formulas = [each.payload.tensor for each in term.free if type(each.payload) is Table]
    return term.free.union(*map(_variables, [*extents, *formulas]))


@planned
def _uses(results: tuple[Term, ...]) -> dict[Term, int]:
    """How often each elementwise term on a grid is asked for. These are the temporaries that would pile up."""
    uses, waiting = Counter[Term](), list(results)
    while waiting:
        term = waiting.pop()
        uses[term] += 1
        if uses[term] == 1:
            waiting += _operands(term)
    is_kept = (*FOLDS, Kind.RECURSE, Kind.VAR)
    return {term: count for term, count in uses.items() if term.kind not in is_kept and axes_in(term)}


def _operands(term: Term) -> Sequence[Term]:
    if term.kind in FOLDS and term.args[0].sort is INT:
        whole = nest(term, True)
        return whole.body, *whole.guards
    if term.kind is Kind.TENSOR and term.args[0].kind is Kind.LIST:
        return [opened(term)[1]]
    if term.kind is Kind.READ:
        return term.args[0], *term.args[1].args
    return () if term.kind is Kind.LAMBDA else term.args
