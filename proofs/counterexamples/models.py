"""Z3's models of ground claims, smallest first. Nothing found here is believed until it has been replayed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import z3

from opsem.proofs.core.smt import Script
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import Term

_STEPS = 400_000
_BACKSTOP_MS = 2_000
_BRIEF_SHARE = 8


class TooHard(Exception):
    """A brief search met a query that Z3 could not settle."""


class Models:
    def __init__(self, claims: Sequence[Term], unknowns: Sequence[Term], brief: bool = False) -> None:
        self.brief, share = brief, _BRIEF_SHARE if brief else 1
        script = Script(claims, linear=False)
        for number, unknown in enumerate(unknowns):
            name = script.name(unknown)
            script.lines.append(f"(declare-const u{number} {unknown.sort})(assert (= u{number} {name}))")
        self.solver = script.solver(_STEPS // share)
        self.solver.set("timeout", _BACKSTOP_MS // share)
        makers = {INT: z3.Int, REAL: z3.Real, BOOL: z3.Bool}
        self.symbols = {u: makers[u.sort](f"u{number}", self.solver.ctx) for number, u in enumerate(unknowns)}

    def _model(self, *extra: Any) -> dict[Term, Any] | None:
        if (answer := self.solver.check(*extra)) == z3.unknown and self.brief:
            raise TooHard
        if answer != z3.sat:
            return None
        model = self.solver.model()
        return {unknown: _python(model.eval(symbol, True)) for unknown, symbol in self.symbols.items()}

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
        # Of two values of one size, the negative one comes second.
        size = z3.Sum(z3.IntVal(0, self.solver.ctx), *[z3.If(s < 0, 1 - s, s) for s in symbols])
        least = 0
        while (found := self._model()) is not None:
            is_first = True
            while (most := sum(abs(found[u]) + (found[u] < 0) for u in ranked)) > least:
                middle = least if is_first else min((least + most) // 2, 2 * least + 2)
                is_first = False
                smaller = self._model(size <= middle)
                found, least = (smaller, least) if smaller is not None else (found, middle + 1)
            yield found
            if not symbols:
                return
            self.solver.add(z3.Or([symbol != found[u] for u, symbol in zip(ranked, symbols, strict=True)]))


def _python(value: Any) -> bool | int | Fraction:
    if z3.is_bool(value):
        return bool(z3.is_true(value))
    if z3.is_int_value(value):
        return int(value.as_long())
    return Fraction((value.approx(6) if z3.is_algebraic_value(value) else value).as_fraction())
