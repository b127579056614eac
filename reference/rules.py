"""From each kind of term to the lines of NumPy that compute it on the grid.

In the source, `D` is the values' dtype, `F` is float64 `N` is the number of the grid's dimensions, and
`M` holds what is `kept`.
An integer or a truth without axes is Python's own. A real is held in any dtype that keeps it exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import numpy as np

from opsem.reference import blocks, choices, folds, reads, recursion
from opsem.reference.dtypes import follows_values, is_values
from opsem.reference.factoring import FINITE
from opsem.reference.source import Source, listed
from opsem.spec.errors import SpecError
from opsem.spec.patterns import Axis, affine, axes_in, in_order, opened, read, tabulated
from opsem.spec.simplify import call, op, over, rewrite
from opsem.spec.sorts import BOOL, INT, REAL, Sort
from opsem.spec.terms import FOLDS, ONE, Kind, Term, const, subterms, variable


class Planner(Source):
    def __init__(self, variables: Sequence[Term], on_integers: bool, is_large: bool = False) -> None:
        super().__init__()
        self.names = {given: f"a{k}" for k, given in enumerate(variables)}
        self.on_integers, self.is_large = on_integers, is_large
        self.work = "D" if on_integers else "F"
        """The dtype that reals are computed in at this place."""
        self.ndim = 0
        self.variables = tuple(variables)
        self.arrays = [
            ("*" if given.sort.element.is_tensor else "") + name
            for given, name in self.names.items()
            if given.sort.is_tensor or is_values(given)
        ]
        """The arguments that are arrays, as the items of a list."""
        self.turn: Term | None = None
        """The position in a list, while its parts are computed one by one."""

    def value(self, term: Term) -> str:
        """The name that holds a term's value."""
        with self.working_on(term):
            key = (term, self.work if term.sort not in (INT, BOOL) else None)
            return str(self.remembered(key, lambda: self.let(_RULES.get(term.kind, _unrunnable)(self, term))))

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

    def unless_empty(self, axes: Iterable[Term], otherwise: str, compute: Callable[[], str]) -> str:
        """Nothing is computed on an empty grid, however long its other axes are."""
        doubted = {axis.payload.extent: self.extent(axis) for axis in axes if axis.payload.extent not in self.facts}
        if not doubted:
            return compute()
        result = self.variable(otherwise)
        with self.block("if " + " and ".join(f"{size} > 0" for size in doubted.values()), *doubted):
            self.write(f"{result} = {compute()}")
        return result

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
        key = self.constant((*tables, detail))
        name = self.variable(f"M.get({key})")
        with self.block(f"if {name} is None", object()):
            self.write(f"{name} = M[{key}] = {compute()}")
        return name

    def with_tables(self, terms: Sequence[Term], axes: Iterable[Term]) -> list[Term]:
        """Before these axes get other values: the folds along them alone, as reads of tables."""
        along = frozenset(axes)

        def is_table(term: Term) -> bool:
            moving = term.free.difference(self.variables)
            is_held = term.sort is INT or (term.sort is REAL and not self.on_integers)
            return term.kind in FOLDS and is_held and bool(moving) and moving <= along

        def entry(fold: Term) -> Term:
            table = tabulated(own := in_order(axes_in(fold)), fold)
            return read(self.symbol(self.kept([table], "table", lambda: self.value(table)), table.sort), own)

        changes = {fold: entry(fold) for fold in subterms(terms, lambda term: not is_table(term)) if is_table(fold)}
        return [rewrite(term, changes) for term in terms]

    def compared(self, a: Term, b: Term, side: Term) -> str:
        """One side of a comparison."""
        with self.working_on(a, b):
            if self.on_integers:
                return self.unadapted(side)
            # A float64 constant would widen the whole of the other side.
            return f"beside({self.value(side)}, D)" if side.sort is REAL and _is_short(side) else self.value(side)

    def spelt_out(self, term: Term) -> Term:
        """A recursion as a term that the other rules know."""
        if term.kind is not Kind.RECURSE:
            return term
        found: Term = self.remembered(("spelt", term), lambda: recursion.final_state(self, term))
        return found

    def magnitude(self, term: Term) -> str:
        """A Python integer above every absolute value that an integer takes on the grid."""
        if term.kind is Kind.CONST:
            return str(abs(term.payload) + 1)
        if not axes_in(term):
            return self.let(f"abs({self.value(term)}) + 1")
        if term.kind is Kind.VAR:
            return self.extent(term)
        if term.kind in (Kind.FLOORDIV, Kind.MOD):
            return self.magnitude(term.args[term.kind is Kind.MOD])
        if term.kind in (Kind.ADD, Kind.MUL, Kind.WHERE):
            parts = term.args[1:] if term.kind is Kind.WHERE else term.args
            joint = " * " if term.kind is Kind.MUL else " + "
            return str(self.remembered(("size", term), lambda: self.let(joint.join(map(self.magnitude, parts)))))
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
        return str(self.remembered((term, "as", dtype), lambda: self.let(self._rounded(term, dtype))))

    def _rounded(self, term: Term, dtype: str) -> str:
        if term.kind is Kind.WHERE:
            return choices.choice(self, term, lambda branch: self.rounded(branch, dtype))
        if term.kind is Kind.CAST and term.sort is REAL and (not term.payload or dtype == self.dtype(term.payload)):
            return self.rounded(term.args[0], dtype)
        if term.sort is REAL and not self.on_integers:
            if term.kind in _BASIC:
                ufunc, a, b = _operation(term)
                names = [self.rounded(x, "D") if dtype == "D" and _is_short(x) else self.value(x) for x in (a, b)]
                return f"once({ufunc}, {', '.join(names)}, {dtype})"
            if dtype == "D" and term.kind is Kind.MATH and term.payload in _ORDERLY:
                return _FUNCTIONS[term.payload].format(*[self.rounded(arg, dtype) for arg in term.args])
            if dtype == "D" and term.kind is Kind.MATH and term.payload == "sqrt":
                return f"root({self.value(term.args[0])}, D)"
            if term.kind is Kind.SUM and (single := folds.rounded_if_single(self, term, dtype)):
                return single
        return f"narrow({self.unadapted(term) if term.kind is not Kind.CAST else self.value(term)}, {dtype})"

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


def _unrunnable(planner: Planner, term: Term) -> NoReturn:
    reason = "a ∀ over a whole type" if term.kind is Kind.EVERY else f"a {term.sort} of this kind"
    raise SpecError(f"{reason} cannot be run on values")


def _variable(planner: Planner, term: Term) -> str:
    if type(term.payload) is Axis:
        extent = planner.extent(term)
        planner.write(f"room(({extent},), F)")
        return f"along(np.arange({extent}), {planner.position(term)}, N)"
    return f"narrow({planner.names[term]}, {planner.work})" if term.sort is REAL else planner.names[term]


def _constant(planner: Planner, term: Term) -> str:
    if term.sort is not REAL:
        return repr(term.payload)
    if planner.work == "D":
        return f"narrow({planner.unadapted(term)}, D)"
    return planner.constant(np.float64(term.payload))


def _exactly(planner: Planner, template: str, operands: Sequence[Term], *largest: Term) -> str:
    """Integer arithmetic on the grid: in int64 if the `largest` terms are sure to fit, and otherwise in Python's."""
    names = planner.values(operands)
    bound = " + ".join(map(planner.magnitude, largest))
    return f"{template.format(*names)} if {bound} < LIMIT else {template.format(*map('unbounded({})'.format, names))}"


_BASIC = {Kind.ADD: "np.add", Kind.MUL: "np.multiply", Kind.DIV: "np.divide"}


_ORDERLY = ("maximum", "minimum", "abs")
"""Functions that give the same whether their operands are rounded or their result is."""


def _is_short(term: Term) -> bool:
    """Whether it is a constant that every float dtype holds, or a choice among such."""
    if term.kind is Kind.WHERE:
        return all(map(_is_short, term.args[1:]))
    return term.kind is Kind.CONST and abs(term.payload) <= 16 and term.payload * 16 % 1 == 0


def _operation(term: Term) -> tuple[str, Term, Term]:
    a, b = term.args
    return ("np.subtract", a, b.args[0]) if term.kind is Kind.ADD and b.kind is Kind.NEG else (_BASIC[term.kind], a, b)


def _operand(planner: Planner, term: Term) -> str:
    is_wide = planner.on_integers or term.kind in (*_BASIC, Kind.CONST, Kind.VAR) or term.payload in _REAL_FUNCTIONS
    return planner.value(term) if is_wide else planner.let(f"wide({planner.value(term)})")


def _arithmetic(planner: Planner, term: Term) -> str:
    if term.sort is REAL:
        ufunc, a, b = _operation(term)
        return f"{ufunc}({_operand(planner, a)}, {_operand(planner, b)}, dtype={planner.work})"
    # Scalars first, so that each array is touched once.
    operands = sorted(term.args, key=lambda arg: len(axes_in(arg)))
    template = (" + " if term.kind is Kind.ADD else " * ").join(["{}"] * len(operands))
    return _exactly(planner, template, operands, term) if axes_in(term) else template.format(*planner.values(operands))


def _division(planner: Planner, term: Term) -> str:
    if axes_in(term):
        template = "quotient({}, {})" if term.kind is Kind.FLOORDIV else "remainder({}, {})"
        return _exactly(planner, template, term.args, *term.args)
    a, b = planner.values(term.args)
    return f"{a} // {b} if {b} else 0" if term.kind is Kind.FLOORDIV else f"{a} % {b} if {b} else {a}"


_REAL_FUNCTIONS = ("exp", "log", "sqrt", "sin", "cos", "tanh")
_FUNCTIONS = {
    **{name: f"np.{name}({{}}, dtype=F)" for name in _REAL_FUNCTIONS},
    **{name: f"np.{name}({{}}, {{}})" for name in ("maximum", "minimum")},
    "abs": "np.abs({})",
    "erf": "erf({}, F)",
    "finite_or_zero": "finite_or_zero({})",
    FINITE: "finite({})",
    "pi": f"np.float64({math.pi})",
}


def _log_of_sum(planner: Planner, total: Term) -> str:
    """float64 has no wider type to keep the small terms beside a 1, so there log Σ is log1p(Σ others + ones - 1)."""
    (domain, function), one, zero = total.args, const(1.0), const(0.0)

    def part(entry: Callable[[Term], tuple[Term, Term]]) -> str:
        return planner.value(
            over(Kind.SUM, domain, lambda k: op(Kind.WHERE, op(Kind.EQ, t := call(function, k), one), *entry(t)))
        )

    result = planner.variable(_FUNCTIONS["log"].format(planner.value(total)))
    with planner.block(f"if D == F and (abs({result}) < 1e-6).any()", object()):
        excess = f"{part(lambda t: (zero, t))} + ({part(lambda _: (one, zero))} - 1)"
        planner.write(f"{result} = np.where(abs({result}) < 1e-6, np.log1p({excess}), {result})")
    return result


def _math(planner: Planner, term: Term) -> str:
    if term.payload == "log" and term.args[0].kind is Kind.SUM and not planner.on_integers:
        return _log_of_sum(planner, term.args[0])
    if term.payload in _REAL_FUNCTIONS:
        return _FUNCTIONS[term.payload].format(_operand(planner, term.args[0]))
    if term.payload != "rounded":
        return _FUNCTIONS[term.payload].format(*planner.values(term.args))
    return planner.rounded(term.args[0], planner.work if planner.on_integers else "D")


def _cast(planner: Planner, term: Term) -> str:
    (value,) = term.args
    if term.payload is None:
        return f"narrow({planner.value(value)}, {planner.work})"
    cast = planner.rounded(value, planner.dtype(term.payload))
    return f"narrow({cast}, F)" if term.sort is REAL else f"integers({cast})" if axes_in(term) else f"{cast}.item()"


def _compare(planner: Planner, term: Term) -> str:
    symbol = {Kind.EQ: "==", Kind.LT: "<", Kind.LE: "<="}[term.kind]
    a, b = (planner.compared(term.args[0], term.args[1], side) for side in term.args)
    return f"bool({a} {symbol} {b})" if term.args[0].sort is REAL and not axes_in(term) else f"{a} {symbol} {b}"


def _connective(planner: Planner, term: Term) -> str:
    """Once a Python truth has decided it, the rest is skipped."""
    is_and = term.kind is Kind.AND
    result = planner.variable(planner.value(term.args[0]))
    passed: list[object] = []
    for part in term.args[1:]:
        passed.append(object())
        with planner.block(f"if {result} is not {not is_and}", *passed):
            value = planner.value(part)
            planner.write(f"{result} = {value} if {result} is {is_and} else {result} {'&' if is_and else '|'} {value}")
    return result


def _where(planner: Planner, term: Term) -> str:
    if term.sort is REAL or not axes_in(term.args[0]):
        return choices.choice(planner, term, planner.value)
    template = f"select({planner.value(term.args[0])}, {{}}, {{}})"
    if term.sort is INT:
        return _exactly(planner, template, term.args[1:], term)
    return template.format(*planner.values(term.args[1:]))


_RULES: dict[Kind, Callable[[Planner, Term], str]] = {
    Kind.VAR: _variable,
    Kind.CONST: _constant,
    **dict.fromkeys(_BASIC, _arithmetic),
    Kind.NEG: lambda planner, term: f"np.negative({planner.value(term.args[0])})",
    **dict.fromkeys((Kind.FLOORDIV, Kind.MOD), _division),
    Kind.MATH: _math,
    Kind.CAST: _cast,
    **dict.fromkeys((Kind.EQ, Kind.LT, Kind.LE), _compare),
    Kind.NOT: lambda planner, term: f"{planner.value(term.args[0])} ^ True",
    **dict.fromkeys((Kind.AND, Kind.OR), _connective),
    Kind.WHERE: _where,
    Kind.LEN: reads.length_of,
    Kind.AT: reads.item,
    Kind.TENSOR: Planner.tensor,
    Kind.SHAPE: lambda planner, term: f"{planner.value(term.args[0])}.shape",
    Kind.READ: reads.entry,
    Kind.RECURSE: lambda planner, term: planner.value(planner.spelt_out(term)),
    **dict.fromkeys(FOLDS, folds.fold),
    Kind.ALL: lambda planner, term: recursion.at_every_step(planner, term) or folds.fold(planner, term),
}
