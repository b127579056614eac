"""The reductions that sort their points by key, and count or pick among them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opsem.reference import patterns
from opsem.reference.axes import axes_in, looked_up, new_axis, read, tabulated
from opsem.reference.interpreter.scope import Scope, planned
from opsem.reference.patterns import Cut, Grouping, Nest, Selection
from opsem.reference.runtime.groups import Groups
from opsem.reference.runtime.numbers import clipped, integers
from opsem.spec.simplify import rewrite
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import FOLDS, Term, subterms, variable


@planned
def _tables(grouping: Grouping, rank: Term) -> list[Term]:
    return [tabulated(grouping.axes, term) for term in (rank, *grouping.keys)]


def located(scope: Scope, grouping: Grouping, wanted: tuple[Term, ...], cut: Cut | None = None) -> tuple[Groups, Any]:
    """The groups, and which of them is wanted. Without a cut, each is in order along the last axis."""
    tables = _tables(grouping, cut.rank if cut else grouping.axes[-1])
    groups = scope.shared(Groups, tables, is_mirrored=bool(cut and cut.is_mirrored))
    return groups, groups.find(scope.each(wanted))


def selected(scope: Scope, whole: Nest, form: Selection) -> Any:
    number, most = scope.each([form.number, form.most])
    found = integers(most)
    if not scope.is_empty(form.grouping.axes):
        groups, group = located(scope, form.grouping, form.wanted)
        position = clipped(groups.rank_at(group, number) + form.shift, 0, most)
        found = np.where(number < groups.sizes[group], position, found)
    return np.where(number < 0, 0, found)


def with_tables(whole: Nest, *along: Term) -> Nest:
    """Before these axes get other values: the reductions along them alone, as reads of tables."""

    def is_table(term: Term) -> bool:
        return term.kind in FOLDS and not term.level and frozenset() < axes_in(term) <= frozenset(along)

    terms = [whole.body, *whole.guards]
    changes = {term: looked_up(term) for term in subterms(terms, lambda term: not is_table(term)) if is_table(term)}
    body, *guards = [rewrite(term, changes) for term in terms]
    return replace(whole, body=body, guards=tuple(guards))


class Members(NamedTuple):
    """A reduction over the points with one key alone. `size` and `points` are the variables that say which."""

    grouping: Grouping
    wanted: Term
    size: Term
    points: Term
    rest: Nest

    def scope(self, outer: Scope) -> Scope:
        groups, group = located(outer, self.grouping, (self.wanted,))
        points = groups.members(group)
        return outer.inner({self.size: len(points), self.points: points})


@planned
def among_members(whole: Nest, turn: Term) -> Members | None:
    """If a key must equal the position in a list, one sort serves all of its parts."""
    whole = patterns.congruent(whole, lambda wanted: turn in wanted.free)
    for guard in whole.guards:
        key, wanted = patterns.equation(whole, guard) or (guard, guard)
        if turn in wanted.free - key.free and not axes_in(wanted) and len(axes_in(key)) == 1:
            (axis,), count, points = axes_in(key), variable("count", INT), variable("points", tensor_of(INT))
            step = new_axis(count, whole.grid)
            rest = with_tables(whole.without(guard), axis).changed({axis: read(points, [step])}, [step])
            return Members(Grouping((axis,), (key,)), wanted, count, points, rest)
    return None
