"""Static terms as lines of plain Python, whose integers are exact. What is rare is left to the reference's programs."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from opsem.compiler.builder import Builder
from opsem.compiler.shorthands import either, greatest
from opsem.compiler.steps import FETCHED, NotCompiled, Terms
from opsem.reference.dtypes import FLOATS, VALUES, Array, DType
from opsem.reference.patterns import conjuncts
from opsem.reference.program import Program
from opsem.reference.ranges import is_size
from opsem.spec.simplify import call
from opsem.spec.sorts import INT, REAL, seq_of, tensor_of
from opsem.spec.terms import ONE, ZERO, Kind, Term, contains, variable

_LIST = seq_of(tensor_of(REAL))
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
    Kind.DIV: "{0} / {1}",
    "abs": "abs({0})",
    "bit_and": "{0} & {1}",
    "sqrt": "sqrt({0})",
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
}


def _element(array: Array, *index: int) -> Any:
    return array.item(index) if all(0 <= k < size for k, size in zip(index, array.shape, strict=True)) else 0


def _is_evident(claim: Term) -> bool:
    """Whether it only says that sizes are not negative."""
    if claim.kind is Kind.ALL:
        return _is_evident(claim.args[1].body)
    return claim.kind is Kind.LE and claim.args[0] is ZERO and is_size(claim.args[1])


def _shape_alone(value: Any) -> Any:
    """A program takes no array on a GPU, and only needs its shape."""
    if type(value) is list:
        return [*map(_shape_alone, value)]
    is_foreign = hasattr(value, "shape") and type(value) is not np.ndarray
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if is_foreign else value


def _bits(dtype: DType, value: Any, exact: Any = None) -> int:
    """`value` is in the dtype. A number that is compared also comes as an `exact` float64."""
    if exact is not None and exact != float(value):
        raise NotCompiled("a number that is compared does not fit the values' dtype")
    text, size = np.array(value, dtype).tobytes(), word_size(dtype)
    if text != text[:size] * (len(text) // size):
        raise NotCompiled("a constant is wider than a word")
    return int.from_bytes(text[:size], sys.byteorder, signed=True)


def word_size(dtype: DType) -> int:
    """A kernel moves wider elements in pieces of this size, and counts offsets in them."""
    return math.gcd(dtype.itemsize, 8)


def product(*factors: str) -> str:
    return "0" if "0" in factors else " * ".join(factor for factor in factors if factor != "1") or "1"


class Float(str):
    """The name of a word that holds a float64. All others hold integers."""


class Statics:
    """The source of one function. Each expression gets a variable, so that equal ones are computed once."""

    def __init__(self, lowered: Builder, names: dict[Any, str]) -> None:
        self.lowered, self.names, self.lines = lowered, names, list[str]()
        self.scope: dict[str, Any] = {"NotCompiled": NotCompiled, "element": _element, "sqrt": math.sqrt}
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
                    self.require(either(*part.args[1:]), reason)
            elif not _is_evident(part):
                self.decline_if(f"not {self.value(part)}", reason)

    def value(self, term: Term) -> str:
        if term not in self.names:
            self.names[term] = self.let(self._plain(term) or self._programmed([term]))
        return self.names[term]

    def sizes(self, terms: Terms) -> list[str]:
        return [self.value(term if self.lowered.ranges.is_natural(term) else greatest(term, ZERO)) for term in terms]

    def size(self, source: Term, number: int) -> str:
        if source in self.lowered.buffers:
            return self.sizes(self.lowered.buffers[source])[number]
        return self.let(f"{self.let(self.value(source) + '.shape')}[{number}]")

    def stride(self, source: Term, number: int) -> str:
        """In units of the array's `word_size`."""
        dtype = self.lowered.dtype_of(source)
        unit = word_size(dtype)
        if source in self.lowered.buffers:
            return self.let(
                product(*self.sizes(self.lowered.buffers[source][number + 1 :]), str(dtype.itemsize // unit))
            )
        found = f"{self.let(self.value(source) + '.strides')}[{number}]"
        if found not in self.names:
            self.decline_if(f"{self.let(found)} % {unit}", "a stride is no multiple of the elements' size")
        return self.let(f"{self.let(found)} // {unit}")

    def bits(self, term: Term, dtype: DType, is_compared: bool = False) -> str:
        """Those of a real in a dtype, as an integer."""
        if (key := (term, dtype, is_compared)) not in self.names:
            names = [VALUES if dtype == self.lowered.dtype else dtype.name, *["float64"] * is_compared]
            self.names[key] = self.let(self._programmed([term] * len(names), names, partial(_bits, dtype)))
        return self.names[key]

    def _programmed(self, terms: Terms, dtypes: Any = None, then: Any = lambda value: value) -> str:
        program = Program(list(terms[0].free), terms, dtypes)

        def run(*values: Any) -> Any:
            return then(*program.run(self.lowered.dtype, [*map(_shape_alone, values)]))

        if not program.variables:
            return self.constant(run())
        return f"{self.constant(run)}({', '.join(self.names[each] for each in program.variables)})"

    def _plain(self, term: Term) -> str | None:
        kind, args = term.kind, term.args
        if term.sort is REAL and self.lowered.dtype not in FLOATS:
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
        if kind is Kind.SUM and args[1].body is ONE:
            return f"max({self.value(args[0])}, 0)"
        if kind is Kind.ALL and any(each.sort is _LIST or FETCHED in each.payload for each in term.free):
            return f"all({self.each(args[0], args[1])})"
        return self._at(term, *args) if kind is Kind.AT else None

    def _at(self, term: Term, seq: Term, position: Term) -> str | None:
        if term.sort.is_tensor and seq.kind is Kind.VAR:
            parts, k = self.value(seq), self.value(position)
            lacking = f"empty({(1,) * self.lowered.ranks[seq]}, {self.constant(self.lowered.dtype)})"
            return f"{parts}[{k}] if 0 <= {k} < len({parts}) else {lacking}"
        is_shape = seq.kind is Kind.SHAPE
        whole = seq.args[0] if is_shape else seq
        rank = self.lowered.ranks.get(whole.args[0] if whole.kind is Kind.AT else whole)
        if position.kind is not Kind.CONST or type(rank) is not int or not 0 <= position.payload < rank:
            return None
        return f"{self.let(self.value(whole) + '.shape' * is_shape)}[{position.payload}]"

    def each(self, number: Term, function: Term) -> str:
        """An iterator over a function's values, for as many points as a list has parts."""
        name, point = self.fresh(), variable(self.fresh(), INT)
        count = self.value(number)
        with self.block(f"def {name}({point.payload})"):
            self.names[point] = point.payload
            self.write(f"return {self.value(call(function, point))}")
        return f"map({name}, range({count}))"
