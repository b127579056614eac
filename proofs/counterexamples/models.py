"""Z3's models of ground claims, smallest first. Nothing found here is believed until it has been replayed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import z3

from opsem.proofs.core.smt import Script, Solver
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import Term
from opsem.spec.work import spend

_STEPS = 400_000
_TERM_WORK = 60
"""Of making or reading one term through Z3's Python interface."""
_BRIEF_SHARE = 8

type Wish = tuple[Term, Any, Any]
"""A soft constraint: an unknown, with the least and the greatest value that is wanted of it. Either may be None."""


def exactly(values: Mapping[Term, Any]) -> list[Wish]:
    return [(unknown, value, value) for unknown, value in values.items()]


def magnitude(values: Mapping[Term, int]) -> int:
    """Of two values of one size, the negative one comes second."""
    return sum(abs(value) + (value < 0) for value in values.values())


class TooHard(Exception):
    """A brief search met a query that Z3 could not settle."""


class Models:
    def __init__(
        self, claims: Sequence[Term], unknowns: Sequence[Term], context: z3.Context, brief: bool = False
    ) -> None:
        self.context, self.brief = context, brief
        script = Script(claims, linear=False)
        for number, unknown in enumerate(unknowns):
            name = script.name(unknown)
            script.lines.append(f"(declare-const u{number} {unknown.sort})(assert (= u{number} {name}))")
        self.solver = Solver(script, _STEPS // _BRIEF_SHARE if brief else _STEPS, context)
        makers = {INT: z3.Int, REAL: z3.Real, BOOL: z3.Bool}
        self.symbols = {u: makers[u.sort](f"u{number}", self.context) for number, u in enumerate(unknowns)}
        self.wishes: dict[Wish, z3.BoolRef] = {}

    def _model(self, *extra: Any) -> dict[Term, Any] | None:
        if (answer := self.solver.check(*extra)) == z3.unknown and self.brief:
            raise TooHard
        return self._values() if answer == z3.sat else None

    def _values(self) -> dict[Term, Any]:
        spend(_TERM_WORK * len(self.symbols))
        model = self.solver.z3.model()
        return {unknown: _python(model.eval(symbol, True)) for unknown, symbol in self.symbols.items()}

    def _formula(self, wish: Wish) -> z3.BoolRef:
        if wish not in self.wishes:
            spend(2 * _TERM_WORK)
            symbol, least, most = self.symbols[wish[0]], *wish[1:]
            if least == most:
                self.wishes[wish] = symbol == least
            elif least is None or most is None:
                self.wishes[wish] = symbol <= most if least is None else symbol >= least
            else:
                self.wishes[wish] = z3.And(symbol >= least, symbol <= most)
        return self.wishes[wish]

    def near(self, *groups: Iterable[Wish], needs: Iterable[Wish] = ()) -> dict[Term, Any] | None:
        """A model that grants the needs and many of the wishes, those of earlier groups first."""
        granted = list(map(self._formula, needs))
        groups = tuple(map(list, groups))
        if found := self._model(*granted, *[self._formula(wish) for group in groups for wish in group]):
            return found
        for group in groups:
            wanted = {formula.get_id(): formula for formula in map(self._formula, group)}
            while wanted and (answer := self.solver.check(*granted, *wanted.values())) != z3.sat:
                core = {part.get_id() for part in self.solver.z3.unsat_core()} if answer == z3.unsat else set()
                blamed = [key for key in wanted if key in core]
                for key in blamed[-1:] or list(wanted):
                    del wanted[key]
            granted += wanted.values()
        return self._values() if self.solver.check(*granted) == z3.sat else None

    def simple(self) -> dict[Term, Any] | None:
        """One model, in small whole numbers if there is such a one."""
        if (found := self._model()) is None:
            return None
        reals = [symbol for unknown, symbol in self.symbols.items() if unknown.sort is REAL]
        integers = [symbol for unknown, symbol in self.symbols.items() if unknown.sort is INT]
        small = [z3.Or([symbol == value for value in range(-2, 4)]) for symbol in reals]
        return self._model(*small, *[z3.And(symbol >= -9, symbol <= 9) for symbol in integers]) or found

    def ascending(self, ranked: Sequence[Term]) -> Iterator[dict[Term, Any]]:
        """Models that differ in the `ranked` integers, by the sum of their sizes."""
        symbols = [self.symbols[unknown] for unknown in ranked]
        size = z3.Sum(z3.IntVal(0, self.context), *[z3.If(s < 0, 1 - s, s) for s in symbols])
        least = 0
        while (found := self._model()) is not None:
            is_first = True
            while (most := magnitude({u: found[u] for u in ranked})) > least:
                middle = least if is_first else min((least + most) // 2, 2 * least + 2)
                is_first = False
                smaller = self._model(size <= middle)
                found, least = (smaller, least) if smaller is not None else (found, middle + 1)
            yield found
            if not symbols:
                return
            self.solver.z3.add(z3.Or([symbol != found[u] for u, symbol in zip(ranked, symbols, strict=True)]))


def _python(value: Any) -> bool | int | Fraction:
    if z3.is_bool(value):
        return bool(z3.is_true(value))
    if z3.is_int_value(value):
        return int(value.as_long())
    return Fraction((value.approx(6) if z3.is_algebraic_value(value) else value).as_fraction())
