"""The state of a program while it is written: which values have names, and on which grid.

In the source, `D` is the values' dtype, `F` is float64, `N` is the number of the grid's dimensions, and `M` holds
what is `kept`. An integer or a truth without axes is Python's own. A real is held in any dtype that keeps it exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from opsem.reference.codegen import blocks, recursion, rules
from opsem.reference.codegen.source import Source, listed
from opsem.reference.dtypes import follows_values, is_values
from opsem.reference.patterns import Nest, affine, axes_in, in_order, is_count, opened, read, tabulated
from opsem.spec.errors import SpecError
from opsem.spec.simplify import rewrite
from opsem.spec.sorts import BOOL, INT, REAL, Sort
from opsem.spec.terms import FOLDS, ONE, Kind, Term, subterms, variable


def _is_array(given: Term) -> bool:
    return given.sort.is_tensor or is_values(given)


class Planner(Source):
    def __init__(self, variables: Sequence[Term], on_integers: bool, is_large: bool = False) -> None:
        super().__init__()
        self.names = {given: f"a{k}" for k, given in enumerate(variables)}
        self.on_integers, self.is_large = on_integers, is_large
        self.work = "D" if on_integers else "F"
        """The dtype that reals are computed in at this place."""
        self.ndim = 0
        self.variables = tuple(variables)
        self.turn: Term | None = None
        """The position in a list, while its parts are computed one by one."""

    def arrays(self, is_wanted: Callable[[Term], bool] = _is_array) -> list[str]:
        """The arguments that are arrays, as the items of a list."""
        return ["*" * each.sort.element.is_tensor + self.names[each] for each in filter(is_wanted, self.variables)]

    def value(self, term: Term) -> str:
        """The name that holds a term's value."""
        with self.working_on(term):
            key = (term, self.work if term.sort not in (INT, BOOL) else None)
            return self.remembered(key, lambda: self.let(rules.expression(self, term)))

    def values(self, terms: Iterable[Term]) -> list[str]:
        return [self.value(term) for term in terms]

    @contextmanager
    def working_on(self, *terms: Term) -> Iterator[None]:
        outer = self.work
        if self.on_integers and terms[0].sort is REAL and (follows := follows_values(*terms)) is not None:
            self.work = "D" if follows else "F"
        yield
        self.work = outer

    def symbol(self, name: str, sort: Sort) -> Term:
        """A variable for a value that the source already has."""
        given = variable(name, sort)
        self.names[given] = name
        return given

    def position(self, axis: Term) -> int:
        self.ndim = max(self.ndim, axis.payload.position + 1)
        return int(axis.payload.position)

    def extent(self, axis: Term) -> str:
        return self.value(axis.payload.extent)

    def extents(self, axes: Iterable[Term]) -> str:
        return "{" + ", ".join(f"{self.position(axis)}: {self.extent(axis)}" for axis in axes) + "}"

    def keys(self, points: Mapping[Term, Term]) -> str:
        """The runtime's `Keys`, for a point along each of some axes."""
        places = [f"{self.position(axis)}: ({self.coordinate(at)}, {self.extent(axis)})" for axis, at in points.items()]
        return "{" + ", ".join(places) + "}"

    def unless_empty(self, axes: Iterable[Term], otherwise: str, compute: Callable[[], str]) -> str:
        """Nothing is computed on an empty grid, however long its other axes are."""
        doubted = {axis.payload.extent: self.extent(axis) for axis in axes if axis.payload.extent not in self.facts}
        if not doubted:
            return compute()
        condition = " and ".join(f"{size} > 0" for size in doubted.values())
        return self.either(condition, compute, lambda: otherwise, *doubted)

    def hoist(self, terms: Iterable[Term], changing: Iterable[Term] = ()) -> None:
        """Before a loop, compute the costly parts that are the same in each turn."""
        moving = frozenset(changing)

        def is_ready(term: Term) -> bool:
            costly = term.kind in (*FOLDS, Kind.RECURSE) or (term.sort is REAL and term.args)
            return bool(costly or term.payload is True) and not term.level and moving.isdisjoint(term.free)

        for term in filter(is_ready, subterms(terms, lambda term: not is_ready(term))):
            if term.kind is Kind.RECURSE:
                self.spelt_out(term)
            else:
                self.value(term)

    @contextmanager
    def turning(self, position: Term) -> Iterator[None]:
        outer, self.turn = self.turn, position
        yield
        self.turn = outer

    def kept(self, tables: Sequence[Term], detail: object, compute: Callable[[], str]) -> str:
        """A value that these closed terms decide. The turns of a loop share it, and so do the programs of a call."""
        if not all(table.free.issubset(self.variables) for table in tables):
            return self.let(compute())

        def fetched() -> str:
            key = self.constant((*tables, detail))
            name = self.variable(f"M.get({key})")
            with self.block(f"if {name} is None", object()):
                self.write(f"{name} = M[{key}] = {compute()}")
            return name

        return self.remembered((*tables, detail), fetched)

    def with_tables(self, nest: Nest, *axes: Term) -> Nest:
        """Before these axes get other values: the folds along them alone, as reads of tables."""
        along, terms = frozenset(axes), [nest.body, *nest.guards]

        def is_table(term: Term) -> bool:
            moving = term.free.difference(self.variables)
            is_held = term.sort is INT or (term.sort is REAL and not self.on_integers)
            return term.kind in FOLDS and is_held and bool(moving) and moving <= along

        def entry(fold: Term) -> Term:
            table = tabulated(own := in_order(axes_in(fold)), fold)
            return read(self.symbol(self.kept([table], "table", lambda: self.value(table)), table.sort), own)

        changes = {fold: entry(fold) for fold in subterms(terms, lambda term: not is_table(term)) if is_table(fold)}
        body, *guards = [rewrite(term, changes) for term in terms]
        return replace(nest, body=body, guards=tuple(guards))

    def compared(self, a: Term, b: Term, side: Term) -> str:
        """One side of a comparison."""
        with self.working_on(a, b):
            return self.unadapted(side) if self.on_integers else self.unwidening(side)

    def unwidening(self, term: Term) -> str:
        """A value that meets the entries of a tensor. As a float64, a constant would widen them all."""
        is_constant = term.sort is REAL and rules.is_short(term)
        return self.let(f"beside({self.value(term)}, D)") if is_constant else self.value(term)

    def spelt_out(self, term: Term) -> Term:
        """A recursion as a term that the other rules know."""
        if term.kind is not Kind.RECURSE:
            return term
        return self.remembered(("spelt", term), lambda: recursion.final_state(self, term))

    def magnitude(self, term: Term) -> str:
        """A Python integer above every absolute value that an integer takes on the grid."""
        if term.kind is Kind.CONST:
            return str(abs(term.payload) + 1)
        if not axes_in(term):
            return self.let(f"abs({self.value(term)}) + 1")
        if term.kind is Kind.VAR:
            return self.extent(term)
        if term.kind is Kind.FLOORDIV or is_count(term):
            return self.magnitude(term.args[0])
        if term.kind is Kind.MOD:
            return self.magnitude(term.args[1])
        if term.kind in (Kind.ADD, Kind.MUL, Kind.WHERE):
            parts = term.args[1:] if term.kind is Kind.WHERE else term.args
            joint = " * " if term.kind is Kind.MUL else " + "
            return self.remembered(("size", term), lambda: self.let(joint.join(map(self.magnitude, parts))))
        return self.let(f"magnitude({self.value(term)})")

    def coordinate(self, term: Term) -> str:
        """An index along one dimension: a walk if it is affine."""
        wraps = term.kind is Kind.MOD and not axes_in(term.args[1])
        steps = affine(term.args[0] if wraps else term)
        if steps is None:
            return self.value(term)
        axes = in_order(steps.keys() - {ONE})
        moves = listed(f"({self.position(axis)}, {self.value(steps[axis])}, {self.extent(axis)})" for axis in axes)
        return f"({self.value(steps[ONE])}, {moves}, {self.value(term.args[1]) if wraps else 0})"

    def rounded(self, term: Term, dtype: str) -> str:
        """A number in a dtype. What is only moved is never widened, so it keeps its bits."""
        return self.remembered((term, "as", dtype), lambda: self.let(rules.rounded(self, term, dtype)))

    def unadapted(self, term: Term) -> str:
        """A constant or a parameter as it was given, which may not fit the values' dtype."""
        if term.kind is Kind.CONST and term.sort is REAL and self.on_integers and term.payload.is_integer():
            return f"({int(term.payload)})"
        if term.kind is Kind.CAST and term.payload is None and self.on_integers:
            return self.value(term.args[0])
        return self.names.get(term) or self.value(term)

    def dtype(self, name: str) -> str:
        if name in ("D", "F"):
            return name
        self.constants[f"{name}_"] = np.dtype(name)
        return f"{name}_"

    def tensor(self, term: Term, dtype: str | None = None) -> str:
        """A tensor that is given by a formula, rounded if there is a dtype."""
        sizes = term.args[0]
        if sizes.kind is not Kind.LIST:
            raise SpecError(f"a tensor of shape {sizes} cannot be run: its rank is above 64 or depends on data")
        axes, body = opened(term)
        self.ndim = max(self.ndim, len(axes))
        shape = self.let(listed(self.values(sizes.args)))
        self.write(f"room({shape}, {dtype or 'F'})")
        zero = f"np.zeros((), {dtype or {REAL: 'D', INT: 'int', BOOL: 'bool'}[body.sort]})"

        def compute() -> str:
            return self.rounded(body, dtype) if dtype else blocks.stored_in_blocks(self, term) or self.value(body)

        entries = self.unless_empty(axes, zero, compute)
        if body.sort is INT and not dtype:
            entries = f"integers({entries})"
        return self.let(f"whole({entries}, {shape})")
