"""The grids on which the reference works, read off a ranked term. The tester's budgets and the manual both use them.

Each part of a term is computed once for each point of the axes that it mentions.
"""

from enum import Enum, auto
from typing import NamedTuple

from opsem.reference.axes import axes_in, new_axis, read
from opsem.reference.patterns import Nest, Search, Selection, nest
from opsem.reference.patterns import reductions as forms
from opsem.reference.ranges import ceiling
from opsem.spec.simplify import at, call, length, op, rewrite
from opsem.spec.terms import FOLDS, ONE, Kind, Term, variable

type Grid = frozenset[Term]


class Work(Enum):
    """What is done at each point of a grid."""

    ELEMENT = auto()
    PRODUCT = auto()
    """A multiplication and an addition inside a matrix product."""
    SORT = auto()
    STEP = auto()
    """One step of a recursion."""
    PART = auto()
    """One tensor of a list."""


class Visit(NamedTuple):
    work: Work
    grid: Grid
    terms: tuple[Term, ...] = ()
    """What a reduction computes there."""


class Workload:
    def __init__(self) -> None:
        self.visits: list[Visit] = []
        self.tables: list[Grid] = []
        """Those that are kept for reuse."""
        self._seen: set[Term] = set()

    def add(self, term: Term, outer: Grid = frozenset()) -> Grid:
        """The work for each element of a scalar, a tensor or a list. Gives their grid."""
        if term.sort.is_scalar:
            self._visit(term, outer)
            return outer
        sizes = op(Kind.SHAPE, term).args if term.sort.is_tensor else (length(term),)
        axes: list[Term] = []
        for size in sizes:
            self._visit(size, outer)
            axes.append(new_axis(ceiling(size), [*outer, *axes]))
        grid = outer.union(axes)
        if term.sort.element.parts:
            self.visits.append(Visit(Work.PART, grid))
        if term.kind in (Kind.TENSOR, Kind.SEQ):
            return self.add(call(term.args[1], *axes), grid)
        return self.add(read(term, axes) if term.sort.is_tensor else at(term, axes[0]), grid)

    def _visit(self, term: Term, grid: Grid) -> None:
        """`grid` has the axes along which the term is used."""
        if term.kind in FOLDS and axes_in(term) < grid:
            self.tables.append(axes_in(term))
        if term in self._seen or term.kind is Kind.SHAPE:
            return
        self._seen.add(term)
        if term.kind in FOLDS:
            self.visits.append(Visit(Work.ELEMENT, axes_in(term)))
            self._reduction(nest(term, True))
        elif term.kind is Kind.RECURSE:
            self._recursion(term)
        elif term.kind in (Kind.TENSOR, Kind.SEQ):
            self.tables.append(self.add(term, axes_in(term)))
        else:
            for arg in term.args:
                self._visit(arg, grid)

    def _reduction(self, whole: Nest, around: Grid = frozenset()) -> None:
        """`around` has the axes that are reduced after it."""
        form, grid = forms.classify(whole), frozenset[Term]()
        terms: tuple[Term, ...] = ()
        parts: tuple[Nest, ...] = ()
        match form.padded if isinstance(form, forms.Ragged) else form:
            case forms.Guarded(condition, rest):
                terms, parts = (condition,), (rest,)
            case forms.Branches(condition, then, otherwise):
                terms, parts = (condition,), (then, otherwise)
            case forms.Merged(parts) | forms.Between(parts) | forms.KeyedMaximum(_, parts):
                pass
            case forms.Staged(axes, rest):
                grid, parts = frozenset(axes), (rest,)
            case forms.Running(limit, rest):
                grid, terms, parts = frozenset([limit.axis]), (limit.bound,), (rest,)
            case forms.Scatter(keys, _, rest):
                grid, terms, parts = axes_in(*keys.values()), tuple(keys.values()), (rest,)
            case Search(grouping, wanted, cut, rest):
                self._sort(grouping.axes, (*grouping.keys, *([cut.rank] if cut else [])))
                grid = frozenset(rest.axes)
                parts = () if rest.body is ONE and not rest.guards else (rest.without(*rest.axes),)
                terms = (*wanted, *([cut.bound] if cut else []))
            case Selection(grouping, wanted, number):
                self._sort(grouping.axes, grouping.keys)
                terms = (*wanted, number)
            case forms.MatrixProduct(factors, masks):
                grid, terms = whole.grid | around, (*factors, *masks)
                self.visits.append(Visit(Work.PRODUCT, grid, terms))
                self.visits += [Visit(Work.ELEMENT, axes_in(*pair), pair) for pair in zip(factors, masks, strict=True)]
            case _:
                grid, terms = whole.grid | around, (whole.body, *whole.guards)
                self.visits.append(Visit(Work.ELEMENT, grid, terms))
        for term in terms:
            self._visit(term, grid)
        for part in parts:
            self._reduction(part, around | grid)

    def _sort(self, axes: tuple[Term, ...], keys: tuple[Term, ...]) -> None:
        self.visits.append(Visit(Work.SORT, frozenset(axes), keys))
        for key in keys:
            self._visit(key, frozenset(axes))

    def _recursion(self, term: Term) -> None:
        steps, start, step = term.args
        # Where only the number of steps varies, one run passes through every wanted state.
        outer, state = axes_in(start, step) if start.sort.is_scalar else axes_in(term), variable("state", start.sort)
        number = new_axis(ceiling(steps), axes_in(term))
        following = call(step, number, state)
        self.tables.append(self.add(start, outer))
        if start.sort.is_seq:
            if _shrinks(length(following), length(state)):
                return
            following = rewrite(following, {length(state): length(start)})
        self.visits += [
            Visit(Work.STEP, frozenset([number])),
            Visit(Work.ELEMENT, self.add(following, outer | {number})),
        ]


def _shrinks(following: Term, size: Term) -> bool:
    """Whether each step divides the length, so that all of them together cost about as much as the first."""
    if following.kind is not Kind.FLOORDIV or following.args[1].kind is not Kind.CONST:
        return False
    return following.args[1].payload > 1 and op(Kind.ADD, following.args[0], op(Kind.NEG, size)).kind is Kind.CONST
