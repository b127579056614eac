"""Why a predicate is false of some values, in words."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opsem.reference.dtypes import DType
from opsem.reference.program import Program
from opsem.spec.simplify import call, op
from opsem.spec.sorts import INT
from opsem.spec.terms import Kind, Term, make, subterms


@lru_cache(maxsize=1 << 10)
def _program(variables: tuple[Term, ...], term: Term) -> Program:
    return Program(variables, [term])


class Blame:
    def __init__(self, variables: Sequence[Term], values: Sequence[Any], dtype: DType) -> None:
        self.known, self.dtype = dict(zip(variables, values, strict=True)), dtype

    def value(self, term: Term) -> Any:
        return _program(tuple(self.known), term).run(self.dtype, list(self.known.values()))[0]

    def explain(self, stated: Term, ranked: Term) -> str:
        """The arguments that a false predicate speaks of, and the first elements at which it fails."""
        given = [_shown(symbol, value) for symbol, value in self.known.items() if symbol in stated.free]
        count = len(self.known)
        part = self._culprit(ranked)
        reads = [term for term in subterms([part]) if term.kind is Kind.READ and not term.level]
        entries = [self._element(term) for term in reads if term.args[0].kind is Kind.VAR]
        points = [str(value) for value in list(self.known.values())[count:]]
        first = [f"it first fails at [{', '.join(points)}]"] if points and not entries else []
        return ", ".join(dict.fromkeys([*entries, *filter(None, given), *first]))

    def _culprit(self, predicate: Term) -> Term:
        if predicate.kind is Kind.AND:
            return self._culprit(next(part for part in predicate.args if not self.value(part)))
        if predicate.kind is Kind.OR:
            return op(Kind.OR, *predicate.args[:-1], self._culprit(predicate.args[-1]))
        if predicate.kind is not Kind.ALL:
            return predicate
        # Halve the range, so that a long one is never held whole.
        domain, function = predicate.args
        point = make(Kind.VAR, INT, (), f"point {len(self.known)}")
        low, high = 0, self.value(domain)
        prefix = make(Kind.ALL, predicate.sort, (point, function))
        while high - low > 1:
            self.known[point] = middle = (low + high) // 2
            low, high = (middle, high) if self.value(prefix) else (low, middle)
        self.known[point] = low
        return self._culprit(call(function, point))

    def _element(self, term: Term) -> str:
        tensor, index = term.args
        place, array = self.value(index), self.known[tensor]
        text = f"{tensor.payload}[{', '.join(map(str, place)) or '()'}]"
        inside = all(0 <= k < size for k, size in zip(place, array.shape, strict=True))
        return f"{text} = {array[place]}" if inside else f"{text} is outside"


def _shown(symbol: Term, value: Any) -> str | None:
    name = symbol.payload
    if isinstance(value, np.ndarray):
        is_short = value.size <= 8 and value.dtype.kind in "iuO" and value.ndim == 1
        return f"{name}.shape = {value.shape}" + (f", {name} = {value.tolist()}" if is_short else "")
    if isinstance(value, list):
        return f"{name} has shapes {[part.shape for part in value[:8]]}" + (" and more" if len(value) > 8 else "")
    return None if symbol.sort.is_function else f"{name} = {value}"
