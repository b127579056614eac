"""Static terms as lines of plain Python, whose integers are exact. What is rare is left to the reference's programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np

from opsem.compiler.bodies import Number, word_size
from opsem.compiler.steps import NotCompiled
from opsem.reference.dtypes import FLOAT64, FLOATS, VALUES, Array, DType
from opsem.reference.patterns import conjuncts
from opsem.reference.program import Program
from opsem.spec.simplify import call, op
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind, Term, contains, variable

_SIGNS = {
    **{Kind.ADD: " + ", Kind.MUL: " * ", Kind.AND: " and ", Kind.OR: " or "},
    **{Kind.EQ: " == ", Kind.LT: " < ", Kind.LE: " <= "},
}
_TEMPLATES: dict[Any, str] = {
    Kind.NEG: "-{0}",
    Kind.NOT: "not {0}",
    Kind.WHERE: "{1} if {0} else {2}",
    Kind.FLOORDIV: "{0} // {1} if {1} else 0",
    Kind.MOD: "{0} % {1} if {1} else {0}",
    "abs": "abs({0})",
    "bit_and": "{0} & {1}",
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
}
_OVER_LISTS = {Kind.ALL: ("True", "and"), Kind.SUM: ("0", "+")}


def _element(array: Array, *index: int) -> Any:
    return array.item(index) if all(0 <= k < size for k, size in zip(index, array.shape, strict=True)) else 0


def _outline(value: Any) -> Any:
    """A program takes no array on a GPU, and only needs its shape."""
    if type(value) is list:
        return [*map(_outline, value)]
    is_foreign = hasattr(value, "shape") and type(value) is not np.ndarray
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if is_foreign else value


@np.errstate(all="ignore")
def _bits(number: Number, value: Any, exact: Any) -> int:
    """`value` is in the number's dtype, and `exact` in float64."""
    dtype = number.dtype
    if number.is_compared and exact != float(value):
        if number.toward is None:
            raise NotCompiled("a number that is compared does not fit the values' dtype")
        if not (float(value) - exact) * number.toward > 0:
            value = np.nextafter(dtype.type(value), dtype.type(number.toward))
    text, size = np.array(value, dtype).tobytes(), word_size(dtype)
    if text != text[:size] * (len(text) // size):
        raise NotCompiled("a constant is wider than a word")
    return int(np.frombuffer(text[:size], f"i{size}")[0])


class Statics:
    """The source of one function. Each expression gets a variable, so that equal ones are computed once."""

    def __init__(self, names: Mapping[Term, str], ranks: Mapping[Term, Any], dtype: DType) -> None:
        self.ranks, self.dtype, self.lines = ranks, dtype, list[str]()
        self.scope: dict[str, Any] = {"NotCompiled": NotCompiled, "element": _element}
        self.names: dict[Any, str] = dict(names)
        self._indent, self._numbers = "    ", count()

    def write(self, line: str) -> None:
        self.lines.append(self._indent + line)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.write(f"{header}:")
        saved = self.names, self._indent
        self.names, self._indent = dict(self.names), self._indent + "    "
        self.write("pass")
        yield
        self.names, self._indent = saved

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        self.scope[name := self.fresh()] = value
        return name

    def let(self, expression: str) -> str:
        if expression.isalnum():
            return expression
        if expression not in self.names:
            self.names[expression] = self.fresh()
            self.write(f"{self.names[expression]} = {expression}")
        return self.names[expression]

    def decline_if(self, predicate: str, reason: str) -> None:
        self.write(f"if {predicate}: raise NotCompiled({reason!r})")

    def require(self, predicate: Term, reason: str) -> None:
        """A costly alternative is only tried once those before it have failed."""
        for part in conjuncts(predicate):
            if part.kind is Kind.OR and contains(part, Kind.LAMBDA):
                with self.block(f"if not {self.value(part.args[0])}"):
                    self.require(op(Kind.OR, *part.args[1:]), reason)
            else:
                self.decline_if(f"not {self.value(part)}", reason)

    def value(self, term: Term) -> str:
        if term not in self.names:
            expression = self._plain(term) or f"{self._programmed([term])}[0]"
            self.names[term] = self.let(expression)
        return self.names[term]

    def word(self, number: Number) -> str:
        """An integer, or for float64 a float."""
        if number.term.sort is not REAL or number.dtype == FLOAT64:
            return self.value(number.term)
        name = VALUES if number.dtype == self.dtype else number.dtype.name
        names = [name, "float64" if number.is_compared else name]
        return self.let(self._programmed([number.term] * 2, names, lambda pair: _bits(number, *pair)))

    def _programmed(self, terms: list[Term], dtypes: Any = None, then: Callable[[Any], Any] = tuple) -> str:
        program = Program(list(terms[0].free), terms, dtypes)

        def run(*values: Any) -> Any:
            return then(program.run(self.dtype, [*map(_outline, values)]))

        if not program.variables:
            return self.constant(run())
        return f"{self.constant(run)}({', '.join(self.names[each] for each in program.variables)})"

    def _plain(self, term: Term) -> str | None:
        kind, args = term.kind, term.args
        if term.sort is REAL and self.dtype not in FLOATS:
            return None
        if kind is Kind.CONST:
            return self.constant(term.payload) if term.sort is REAL else repr(term.payload)
        if kind in _SIGNS and args[0].sort.is_scalar:
            return _SIGNS[kind].join(map(self.value, args))
        if term.sort.is_scalar and (template := _TEMPLATES.get(term.payload if kind is Kind.MATH else kind)):
            return template.format(*map(self.value, args))
        if kind is Kind.CAST and term.payload is None and args[0].sort is INT:
            return f"float({self.value(args[0])})"
        if kind is Kind.READ and args[0].kind is Kind.VAR:
            return f"element({', '.join(map(self.value, (args[0], *args[1].args)))})"
        if kind is Kind.LEN and args[0].kind is Kind.VAR:
            return f"len({self.value(args[0])})"
        if kind in _OVER_LISTS and args[0].kind is Kind.LEN and term.sort is not REAL:
            return self._folded(term, *_OVER_LISTS[kind])
        return self._at(term, *args) if kind is Kind.AT else None

    def _at(self, term: Term, seq: Term, position: Term) -> str | None:
        if term.sort.is_tensor and seq.kind is Kind.VAR:
            parts, k = self.value(seq), self.value(position)
            lacking = f"empty({(1,) * self.ranks[seq]}, {self.constant(self.dtype)})"
            return f"{parts}[{k}] if 0 <= {k} < len({parts}) else {lacking}"
        is_shape = seq.kind is Kind.SHAPE
        whole = seq.args[0] if is_shape else seq
        rank = self.ranks.get(whole.args[0] if whole.kind is Kind.AT else whole)
        if position.kind is not Kind.CONST or type(rank) is not int or not 0 <= position.payload < rank:
            return None
        return f"{self.let(self.value(whole) + '.shape' * is_shape)}[{position.payload}]"

    def _folded(self, fold: Term, start: str, sign: str) -> str:
        total, point = self.fresh(), variable(self.fresh(), INT)
        self.write(f"{total} = {start}")
        with self.block(f"for {point.payload} in range({self.value(fold.args[0])})"):
            self.names[point] = point.payload
            self.write(f"{total} = {total} {sign} {self.value(call(fold.args[1], point))}")
        return total
