"""The lines for a sum, product, maximum or ∀, by the first pattern that fits it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from opsem.reference import patterns
from opsem.reference.codegen import ragged, searches
from opsem.reference.patterns import Limit, Nest, axes_in, in_order, new_axis
from opsem.reference.quantifiers import hastened, surely
from opsem.spec import simplify
from opsem.spec.simplify import minus, op
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, const

if TYPE_CHECKING:
    from opsem.reference.codegen.planner import Planner

_UFUNCS = {Kind.SUM: "add", Kind.PRODUCT: "multiply", Kind.MAX: "maximum", Kind.ALL: "logical_and"}


def fold(planner: Planner, term: Term) -> str:
    nest = patterns.nest(term, with_premises=True)
    dtype = {REAL: planner.work, INT: "None", BOOL: planner.dtype("bool")}[term.sort]
    total = Folder(planner, f"(np.{_UFUNCS[term.kind]}, {dtype})").unless_empty(nest)
    return total if term.sort is REAL or axes_in(term) else f"scalar({total})"


def rounded_if_single(planner: Planner, term: Term, dtype: str) -> str | None:
    """A sum over the axes that a broadcast repeated often has one term, which need not be widened."""
    nest = patterns.nest(term)
    extents = [axis.payload.extent for axis in nest.axes]
    if not all(extent.kind is Kind.WHERE and extent.args[2] is ONE for extent in extents):
        return None
    single = nest.changed(dict.fromkeys(nest.axes, ZERO))
    is_single = op(Kind.AND, *[op(Kind.EQ, extent, ONE) for extent in extents], *map(surely, single.guards))
    if is_single.kind is Kind.CONST:
        return planner.rounded(single.body, dtype) if is_single is TRUE else None
    return planner.either(
        planner.value(is_single),
        lambda: planner.rounded(single.body, dtype),
        lambda: f"narrow({planner.value(term)}, {dtype})",
    )


def _with_keys(nest: Nest, condition: Term, kept: Term, other: Term) -> Nest | None:
    """The fold of where(condition, kept, other) where the condition holds, if a scatter or a sort finds where."""
    parts = patterns.conjuncts(condition)
    keys = [part for part in parts if nest.is_inner(part)]
    body = op(Kind.WHERE, op(Kind.AND, *[part for part in parts if part not in keys]), kept, other)
    hits = replace(nest, guards=(*nest.guards, *keys), body=body)
    is_keyed = keys and (patterns.scatter(hits)[0] or patterns.search(hits) or patterns.intervals(hits))
    return hits if is_keyed else None


class Folder:
    """Writes the folds of one monoid. Each rule gives an expression, or None if its pattern does not fit."""

    def __init__(self, planner: Planner, monoid: str) -> None:
        self.planner, self.monoid, self.neutral = planner, monoid, f"neutral({monoid})"

    def unless_empty(self, nest: Nest) -> str:
        return self.planner.unless_empty(nest.axes, self.neutral, lambda: self.value(nest))

    def value(self, nest: Nest) -> str:
        """The fold over axes that are not empty."""
        outer = [guard for guard in nest.guards if not nest.is_inner(guard)]
        if outer:
            return self._masked(outer, self.value(nest.without(*outer)), nest)
        if not nest.axes:
            return self.planner.value(nest.body)
        keyed = self._keyed_maximum, self._keyed_claim, self._halves, self._between, self._intervals
        rules = self._bounded, self._branches, self._in_order, self._running, *keyed
        found = next(filter(None, (rule(nest) for rule in rules)), None)
        return self.planner.let(found or ragged.fold(self, nest) or self.padded(nest))

    def padded(self, nest: Nest) -> str:
        rules = self.scatter, self.search, self._outermost, self._contraction, self._sum_of_sums, self._pairs
        return next(filter(None, (rule(nest) for rule in rules)), None) or self._dense(nest)

    def _dense(self, nest: Nest) -> str:
        return self._chunked(nest) if patterns.is_expansive(nest) else self._plain(nest)

    def _bound_last(self, nest: Nest, limit: Limit) -> str | None:
        """The axes that move a limit's bound are folded after the rest."""
        later = [axis for axis in nest.axes if axis in limit.bound.free]
        return self.over(later, self.value(nest.without(*later))) if later else None

    def _mask(self, guards: Iterable[Term]) -> str:
        return self.planner.value(op(Kind.AND, *map(hastened, guards)))

    def _masked(self, guards: Iterable[Term], value: str, nest: Nest) -> str:
        mask = self._mask(guards)
        if mask == "True":
            return value
        if nest.body.sort is INT:
            value = self.planner.let(f"integers({value})")
        return self.planner.let(f"select({mask}, {value}, neutral({self.monoid}, {value}))")

    def over(self, axes: Iterable[Term], value: str) -> str:
        return f"fold({self.monoid}, {value}, {self.planner.extents(axes)}, N)"

    def _plain(self, nest: Nest) -> str:
        if nest.kind is Kind.SUM and nest.body is ONE:
            return self.over(nest.axes, self._mask(nest.guards))
        return self.over(nest.axes, self._masked(nest.guards, self.planner.value(nest.body), nest))

    def _chunked(self, nest: Nest) -> str:
        """In pieces along one axis, so that the whole grid is never built."""
        spanned = axes_in(nest.body, *nest.guards)
        axis = next(axis for axis in nest.axes if axis in spanned)
        return self._in_pieces(nest, axis, ["1", *map(self.planner.extent, in_order(spanned - {axis}))], self._plain)

    def _in_pieces(self, nest: Nest, axis: Term, sizes: list[str], rule: Callable[[Nest], str]) -> str:
        planner, others = self.planner, " * ".join(sizes)
        planner.hoist([nest.body, *nest.guards], [axis])
        total = planner.variable("None")
        start, count = planner.symbol(planner.name(), INT), planner.symbol(planner.name(), INT)
        step = new_axis(count, nest.grid - {axis})
        with planner.block(f"for {start.payload}, {count.payload} in chunks({planner.extent(axis)}, {others})", count):
            piece = planner.let(rule(nest.changed({axis: op(Kind.ADD, start, step)}, [step])))
            planner.write(f"{total} = merged({self.monoid}, {total}, {piece}) if {start.payload} else {piece}")
        return total

    def _bounded(self, nest: Nest) -> str | None:
        """A claim that all of some integers are above one bound, or below it, needs their least or greatest alone."""
        claim = nest.body
        if nest.kind is not Kind.ALL or nest.guards or claim.kind not in (Kind.LT, Kind.LE):
            return None
        low, high = claim.args
        if low.sort is not INT or (axes_in(low) and axes_in(high)) or axes_in(claim) != set(nest.axes):
            return None
        if patterns.is_expansive(nest):
            return None
        planner, sides = self.planner, self.planner.values(claim.args)
        ends = planner.let(f"span({sides[0] if axes_in(low) else sides[1]})")
        a, b = (f"{ends}[1]", sides[1]) if axes_in(low) else (sides[0], f"{ends}[0]")
        return f"{a} {'<' if claim.kind is Kind.LT else '<='} {b}"

    def _branches(self, nest: Nest) -> str | None:
        """A choice that moves along outer axes alone is made after each branch is folded."""
        if nest.body.kind is not Kind.WHERE:
            return None
        condition, a, b = nest.body.args
        if nest.is_inner(condition) or axes_in(condition) <= axes_in(a, b, *nest.guards):
            return None
        folded = [self.value(replace(nest, body=branch)) for branch in (a, b)]
        exact = [f"integers({value})" for value in folded] if a.sort is INT else folded
        return f"select({self.planner.value(condition)}, {', '.join(exact)})"

    def _running(self, nest: Nest) -> str | None:
        limit = patterns.running(nest)
        if limit is None:
            return None
        if folded := self._bound_last(nest, limit):
            return folded
        planner, position = self.planner, self.planner.position(limit.axis)
        entries, extent = self.value(nest.without(limit.guard, limit.axis)), planner.extent(limit.axis)
        table = f"accumulated({self.monoid}, {entries}, {position}, {extent}, {limit.is_upper}, N)"
        return f"look_up({table}, {position}, {planner.coordinate(limit.bound)}, N)"

    def _scattered(self, rest: Nest, sources: Iterable[Term], keys: str) -> str:
        keyed = [axis for axis in rest.axes if axis in axes_in(*sources)]
        entries = self.value(rest.without(*keyed))
        return f"scattered({self.monoid}, {entries}, {keys}, {self.planner.extents(keyed)}, N)"

    def scatter(self, nest: Nest) -> str | None:
        keys, rest = patterns.scatter(nest)
        return self._scattered(rest, keys.values(), self.planner.keys(keys)) if keys else None

    def _in_order(self, nest: Nest) -> str | None:
        """The folds that need their points sorted, where a running fold or a scatter would build a far larger grid."""
        if chosen := patterns.selection(nest):
            return searches.selected(self.planner, chosen)
        if among := searches.among_members(self.planner, nest):
            return self.unless_empty(among)
        found = patterns.search(nest)
        if found is None:
            return None
        if found.cut is None:  # the sizes of groups are kept, where a scatter would count them again
            return (
                self.search(nest) if found.is_count and len(found.wanted) == 1 and not patterns.ragged(nest) else None
            )
        if (limit := patterns.ragged(nest)) and axes_in(limit.bound) <= set(found.grouping.axes):
            return None  # the points are laid end to end first
        has_keys = any(nest.is_inner(a) and axes_in(b) for a, b in zip(found.grouping.keys, found.wanted, strict=True))
        return self.search(nest) if has_keys or not patterns.running(nest) else None

    def search(self, nest: Nest) -> str | None:
        found = patterns.search(nest)
        if found is None:
            return None
        planner, rest = self.planner, found.rest
        if rising := searches.rising(found):
            lasts, axis = rising
            return f"counts_below({planner.value(lasts)}, {planner.position(axis)}, {planner.extent(axis)}, N)"
        if found.is_count and found.cut and not patterns.place(found):
            is_small = f"is_small({', '.join(map(planner.extent, in_order(nest.grid)))})"
            return planner.either(is_small, lambda: self._plain(nest), lambda: searches.counted(planner, found))
        if found.is_count:
            return searches.counted(planner, found)
        groups, group = searches.located(planner, found)
        position, points = planner.position(new_axis(ONE, nest.grid)), planner.extents(rest.axes)
        if found.cut:
            entries = self.value(rest.without(*rest.axes))
            table = planner.let(f"{groups}.scanned({self.monoid}, {entries}, {points}, {position}, N)")
            entry = f"{groups}.ends({group}, {searches.counted(planner, found)})"
            return f"look_up({table}, {position}, {entry}, N)"
        key = f"{{{position}: ({groups}.codes({points}, N), {groups}.count + 1)}}"
        return f"look_up({self._scattered(rest, rest.axes, key)}, {position}, {group}, N)"

    def _pairs(self, nest: Nest) -> str | None:
        """A fold over pairs of points may be a search for each first point."""
        for axis in nest.axes if len(nest.axes) > 1 and nest.guards and patterns.is_expansive(nest) else ():
            if patterns.search(nest.without(axis)):
                return self.over([axis], self.value(nest.without(axis)))
        return None

    def _halves(self, nest: Nest) -> str | None:
        found = patterns.halves(nest)
        return found and f"merged({self.monoid}, {', '.join(map(self.value, found))})"

    def _between(self, nest: Nest) -> str | None:
        found = patterns.between(nest)
        return found and "np.maximum({} + {} - {}, 0)".format(*map(self.value, found))

    def _intervals(self, nest: Nest) -> str | None:
        spread = patterns.intervals(nest)
        return self.unless_empty(spread) if spread else None

    def _keyed_maximum(self, nest: Nest) -> str | None:
        """max where(key == i, a, b) is that of the points with the key, and of b if any other point is left."""
        for guard, kept, other in patterns.both_ways(nest.body) if nest.kind is Kind.MAX else ():
            if not nest.is_inner(other) and (hits := _with_keys(nest, guard, kept, other)):
                counter = Folder(self.planner, "(np.add, None)")
                counts = ", ".join(counter.value(replace(part, kind=Kind.SUM, body=ONE)) for part in (hits, nest))
                return f"with_others({self.monoid}, {self.value(hits)}, {self.planner.value(other)}, {counts})"
        return None

    def _outermost(self, nest: Nest) -> str | None:
        """The first or the last place where something holds."""
        if nest.kind is not Kind.MAX or nest.guards or nest.body.sort is not INT:
            return None
        planner, axis = self.planner, nest.axes[0]
        for holds, place, other in patterns.both_ways(nest.body):
            start = simplify.replace(place, {axis: ZERO})
            slope = {axis: 1, op(Kind.NEG, axis): -1}.get(minus(place, start))
            if slope and len(nest.axes) == 1 and not axes_in(start, other) and not patterns.is_expansive(nest):
                line = f"{planner.value(holds)}, {planner.position(axis)}, {planner.extent(axis)}"
                return f"outermost({line}, {slope}, {', '.join(planner.values([start, other]))}, N)"
        return None

    def _keyed_claim(self, nest: Nest) -> str | None:
        """A ∀ can only fail at the points with the key, as when it says that no point has it."""
        hits = _with_keys(nest, op(Kind.NOT, nest.body), FALSE, TRUE) if nest.kind is Kind.ALL else None
        return self.value(hits) if hits else None

    def _contraction(self, nest: Nest) -> str | None:
        if patterns.contraction(nest) is None:
            return self._mask_product(nest)
        if self.planner.is_large and len(nest.axes) > 2 and patterns.is_expansive(nest):
            # Windows are copied to make the matrices. Each piece is still a long sum.
            sizes = ["64", *map(self.planner.extent, nest.axes[1:])]
            return self._in_pieces(nest, nest.axes[0], sizes, self._product)
        return self._product(nest)

    def _product(self, nest: Nest) -> str:
        factors = patterns.contraction(nest)
        if factors is None:
            return self._plain(nest)
        # Each guard goes with the factor to which it adds fewer axes.
        a, b = map(axes_in, factors)
        left = [guard for guard in nest.guards if len(axes_in(guard) - a) <= len(axes_in(guard) - b)]
        masks = f"{self._mask(left)}, {self._mask(nest.without(*left).guards)}"
        operands = ", ".join(self.planner.values(factors))
        return f"contract({self.monoid}, ({operands}), ({masks}), {self.planner.extents(nest.axes)}, N)"

    def _mask_product(self, nest: Nest) -> str | None:
        """Guards and a body that each have an outer axis of their own are two matrices."""
        guarded, own = axes_in(*nest.guards), axes_in(nest.body)
        is_product = (guarded - own).difference(nest.axes) and (own - guarded).difference(nest.axes)
        if nest.kind is not Kind.SUM or nest.body.sort is not REAL or not is_product:
            return None
        operands, mask = ", ".join(self.planner.values([const(1.0), nest.body])), self._mask(nest.guards)
        return f"contract({self.monoid}, ({operands}), ({mask}, True), {self.planner.extents(nest.axes)}, N)"

    def _sum_of_sums(self, nest: Nest) -> str | None:
        """Σ (a·b + c·d) is two matrix products."""
        if nest.kind is not Kind.SUM or nest.body.kind is not Kind.ADD or not patterns.is_expansive(nest):
            return None
        parts = [replace(nest, body=part) for part in nest.body.args]
        if nest.body.sort is INT or not any(map(patterns.contraction, parts)):
            return None
        return f"merged({self.monoid}, {self.value(parts[0])}, {self.value(parts[1])})"
