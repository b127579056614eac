"""The body of a loop as Python statements that know no rank, size or layout. Both back ends run these.

A body sees memory through *operands*. Each is an offset that moves by a fixed step along each axis: into an array, or
by itself as a counter. Operand 0 is the target. Static scalars come as 64-bit *words*.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opsem.compiler.builder import cost, moved_sources, whole_of
from opsem.compiler.integers import add, extent, greatest, static_steps, times
from opsem.compiler.scalars import LEAVES_INT64, computed, narrowed, stored_as, widened
from opsem.compiler.steps import Loop, Lowered, Mode, NotCompiled, is_static
from opsem.reference.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, DType
from opsem.spec.polynomials import as_term, polynomial
from opsem.spec.simplify import build, op
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const

TARGET, STATE = 0, -1
"""What depends on a recursion's state is said to depend on the operand STATE, which moves along every axis."""
MOST_OPERANDS = 128
"""A kernel with more takes too long to compile."""
_EXACT_SUM = 1 << 56
"""What the terms of a sum of indices may add up to. It leaves room for a fold that is cut into a hundred boxes."""
_TOWARD = {Kind.LT: (-math.inf, math.inf), Kind.LE: (math.inf, -math.inf), Kind.EQ: (math.nan, math.nan)}


class Statement(NamedTuple):
    """`name = expression`, in which {at} and {load} stand for the offset of one operand and the element there."""

    name: str
    expression: str
    depends_on: frozenset[int]
    operand: int = TARGET


class Operand(NamedTuple):
    type: str
    """Of the array's elements, or "" for a counter."""
    shift: str = ""
    """The variable that holds the part of its offset which depends on data."""
    clamps: tuple[int, ...] | None = ()
    """The words that bound the shift: each is a size, and the next its stride. None if nothing bounds it."""


class Body(NamedTuple):
    mode: Mode
    combine: str
    kind: str
    """The type of the value."""
    dtype: str
    """That of the target."""
    operands: tuple[Operand, ...]
    words: int
    statements: tuple[Statement, ...]
    value: str
    guard: str = ""
    stop: str = ""
    resumes: bool = False
    cost: int = 1
    is_product: bool = False
    """Whether it is the sum of the products of two affine reads in the target's dtype."""

    def depends_on(self, name: str) -> frozenset[int]:
        return next((each.depends_on for each in self.statements if each.name == name), frozenset())


def reading(mode: Mode, combine: str, kind: str) -> Body:
    """The body that copies or folds one array."""
    load = Statement("value", widened("{load}", kind, kind), frozenset([1]), 1)
    return Body(mode, combine, kind, kind, (Operand(stored_as(kind)),) * 2, 0, (load,), "value")


@dataclass(frozen=True)
class Access:
    """What the host needs to know of an operand: the affine part of each coordinate."""

    source: Term | None
    coordinates: tuple[dict[Term, Term], ...] = ()
    index: tuple[Term, ...] = ()
    is_moved: bool = False
    """Its elements are only moved, so they may be of any size."""


@dataclass(frozen=True)
class Number:
    """A word that holds a static scalar: the bits that it has in a dtype."""

    term: Term
    dtype: DType
    is_compared: bool = False
    toward: float | None = None
    """Where a compared number that its dtype lacks is rounded, so that each comparison comes out as with the number."""


@dataclass(frozen=True)
class Dimension:
    """A word that holds the size or the stride of an array along one dimension."""

    source: Term
    number: int
    is_stride: bool


def word_size(dtype: DType) -> int:
    """A kernel moves wider elements in pieces of this size, and counts offsets in them."""
    return math.gcd(dtype.itemsize, 8)


def constants_cast(term: Term) -> Term:
    """The host casts the constants of a choice."""
    if term.kind is Kind.CAST and (choice := term.args[0]).kind is Kind.WHERE and all(map(is_static, choice.args[1:])):
        branches = [build(term.kind, term.sort, (branch,), term.payload) for branch in choice.args[1:]]
        return op(Kind.WHERE, choice.args[0], *branches)
    return term


def _split(term: Term) -> tuple[dict[Term, Term], Term]:
    """An integer's affine part, and the rest."""
    parts = [as_term({factors: n}) for factors, n in polynomial(term).items()]
    plain = [part for part in parts if static_steps(part)]
    return static_steps(add(*plain)) or {ONE: ZERO}, add(*[part for part in parts if part not in plain])


class Writer:
    """Writes a loop's `body`, and lists the `accesses` and `words` that the host must supply to run it."""

    def __init__(self, loop: Loop, lowered: Lowered) -> None:
        self.loop, self.lowered = loop, lowered
        self.accesses: list[Access] = [Access(None)]
        self.words: list[Number | Dimension] = []
        self._operands = [Operand("")]
        self._statements: list[Statement] = []
        self._depends_on: dict[str, frozenset[int]] = {"total": frozenset([STATE])}
        self._known: dict[tuple[Term, bool], str] = {}
        self.dtype = lowered.dtypes[loop.target] if loop.target else np.dtype(bool)
        self._bits = f"uint{8 * word_size(self.dtype)}"
        term = constants_cast(loop.value)
        sources = moved_sources(term) if not loop.combine and term.sort is REAL else None
        is_moved = sources is not None and all(lowered.dtypes[source] == self.dtype for source in sources)
        if loop.combine is Kind.PRODUCT and term.sort is INT:
            raise NotCompiled("a product of indices may not fit 64 bits")
        if loop.target:
            self._access(TARGET, loop.target, loop.index, is_moved)
        value = self._scalar(term, is_moved)
        guard = "" if loop.guard is TRUE else self._scalar(loop.guard)
        if loop.combine is Kind.SUM and term.sort is INT and term is not ONE:
            count = times(*[extent(axis) for axis in loop.over or loop.axes])
            limit = self._scalar(op(Kind.FLOORDIV, const(_EXACT_SUM), greatest(count, ONE)))
            self._fail_if(f"(({value} >= {limit}) | ({value} <= -{limit})) & {guard or True}", value, guard)
        stop = self._scalar(loop.stop[1]) if loop.stop else ""
        if len(self.accesses) > MOST_OPERANDS:
            raise NotCompiled("one formula has hundreds of reads")
        kind = self._kind(term, is_moved)
        is_of_reads = term.kind is Kind.MUL and all(arg.kind is Kind.READ for arg in term.args) and not guard
        is_product = is_of_reads and "float" in kind and self._operands == [Operand(kind)] * 3
        self.body = Body(
            loop.mode,
            loop.combine.name if loop.combine else "",
            kind,
            kind if is_moved else self.dtype.name,
            tuple(self._operands),
            len(self.words),
            tuple(self._statements),
            value,
            guard,
            stop,
            loop.resumes,
            cost(term) + cost(loop.guard),
            is_product and loop.mode is Mode.FOLD and loop.combine is Kind.SUM,
        )

    def _kind(self, term: Term, is_moved: bool = False) -> str:
        if is_moved:
            return self._bits
        if term.sort is REAL and self.lowered.work not in FLOATS | INTEGERS:
            raise NotCompiled(f"values of {self.lowered.work} are compared")
        return {BOOL: "bool", INT: "int64", REAL: self.lowered.work.name}[term.sort]

    def _let(self, expression: str, *needed: str, operand: int = TARGET, name: str = "") -> str:
        name = name or f"value{len(self._statements)}"
        own = frozenset([operand] if operand else [])
        self._depends_on[name] = own.union(*[self._depends_on.get(each, ()) for each in needed])
        self._statements.append(Statement(name, expression, self._depends_on[name], operand))
        return name

    def _fail_if(self, predicate: str, *needed: str) -> None:
        self._let(f"failed | ({predicate})", *needed, name="failed")

    def _word(self, word: Number | Dimension) -> str:
        self.words.append(word)
        return f"word{len(self.words) - 1}"

    def _new_operand(self, access: Access) -> int:
        self.accesses.append(access)
        self._operands.append(Operand(""))
        return len(self.accesses) - 1

    def _access(self, operand: int, source: Term, index: tuple[Term, ...], is_moved: bool) -> None:
        """A shift may wrap, since an offset that is in bounds still comes out right."""
        coordinates, shift, clamps, is_bounded = [], "", [], True
        for number, entry in enumerate(index):
            steps, rest = _split(entry)
            if rest is not ZERO and len(steps) == 1:  # clamping it saves a test at each point of a row
                steps, point = {ONE: ZERO}, self._wrapping(entry)
                clamps.append(len(self.words))
                size = self._word(Dimension(source, number, False))
                point = self._let(f"select(U({point}) < U({size}), {point}, int64(0))", point)
            elif rest is not ZERO:
                point, is_bounded = self._wrapping(rest), False
            if rest is not ZERO:
                stride = self._word(Dimension(source, number, True))
                shift = self._let(f"moved({shift or 0}, {point}, {stride})", shift, point)
            coordinates.append(steps)
        self.accesses[operand] = Access(source, tuple(coordinates), index, is_moved)
        stored = self._bits if is_moved else stored_as(self.lowered.dtypes[whole_of(source)].name)
        self._operands[operand] = Operand(stored, shift, tuple(clamps) if is_bounded else None)

    def _wrapping(self, term: Term) -> str:
        if term.kind not in (Kind.ADD, Kind.MUL) or is_static(term):
            return self._scalar(term)
        total, *others = map(self._wrapping, term.args)
        for other in others:
            total = self._let(computed(term.kind.name, "int64", total, other), total, other)
        return total

    def _scalar(self, term: Term, is_moved: bool = False) -> str:
        if (term, is_moved) not in self._known:
            self._known[term, is_moved] = self._made(constants_cast(term), is_moved)
        return self._known[term, is_moved]

    def _made(self, term: Term, is_moved: bool) -> str:
        kind = self._kind(term, is_moved)
        if is_static(term):
            return self._static(term, kind, is_moved)
        if term is self.loop.state:
            return "total"
        if term.sort is INT and (steps := static_steps(term)):
            return self._let("int64({at})", operand=self._new_operand(Access(None, (steps,))))
        if term.kind is Kind.READ:
            return self._load(term, kind, is_moved)
        if term.kind is Kind.CAST:
            return self._cast(term, kind)
        if term.kind is Kind.WHERE:
            parts = self._scalar(term.args[0]), *[self._scalar(branch, is_moved) for branch in term.args[1:]]
            return self._let(computed("WHERE", kind, *parts), *parts)
        if term.kind in _TOWARD and term.args[0].sort is REAL:
            sides = [*map(self._compared, term.args, _TOWARD[term.kind])]
            return self._let(computed(term.kind.name, kind, *sides), *sides)
        name = term.payload if term.kind is Kind.MATH else term.kind.name
        total, *others = map(self._scalar, term.args)
        if name == "rounded" and "float" in kind:
            dtype = self.lowered.dtype.name
            return self._let(widened(narrowed(total, kind, dtype), dtype, kind), total)
        if name in ("sin", "cos"):  # further out, taking away the whole turns needs more bits of π than the CPU's have
            self._fail_if(f"({kind}(2.0**45) < abs({total})) & (abs({total}) < {kind}(inf))", total)
        for other in others or [total]:
            a, total = total, self._let(computed(name, kind, total, other), total, other)
            if term.sort is INT and name in LEAVES_INT64:
                self._fail_if(LEAVES_INT64[name].format(r=total, a=a, b=other), total)
        return total

    def _static(self, term: Term, kind: str, is_moved: bool) -> str:
        if term.kind is Kind.CONST and term.sort is not REAL and abs(term.payload) < 2**63:
            return f"int64({term.payload})" if term.sort is INT else str(term.payload)
        dtype = self.dtype if is_moved else self.lowered.work if term.sort is REAL else INT64
        if dtype not in (FLOAT32, FLOAT64):
            return self._let(widened(self._word(Number(term, dtype)), kind, kind))
        real = f"{dtype}(int64({self._word(Number(term, FLOAT64))}).view(float64))"
        return self._let(f"{real}.view({kind})" if is_moved else real)

    def _compared(self, term: Term, toward: float) -> str:
        """A number that is compared with the values is not first rounded, or wrapped, to their dtype."""
        work, kind = self.lowered.work, self._kind(term)
        if term.kind is Kind.CAST and work in INTEGERS and not is_static(term):
            raise NotCompiled("integer values are compared with an index")
        if not is_static(term) or work == FLOAT64:
            return self._scalar(term)
        word = self._word(Number(term, work, True, toward if work == FLOAT32 else None))
        return self._let(f"uint32({word}).view(float32)" if work == FLOAT32 else f"{kind}({word})")

    def _load(self, term: Term, kind: str, is_moved: bool) -> str:
        source, operand = term.args[0], self._new_operand(Access(None))
        self._access(operand, source, term.args[1].args, is_moved)
        dtype = kind if is_moved else self.lowered.dtypes[whole_of(source)].name
        value = self._let(widened("{load}", dtype, kind), self._operands[operand].shift, operand=operand)
        if term.sort is INT and dtype == "uint64":
            self._fail_if(f"{value} < 0", value)
        return value

    def _cast(self, term: Term, kind: str) -> str:
        value, given, dtype = self._scalar(term.args[0]), self._kind(term.args[0]), term.payload
        if "float" in given and "float" not in kind:
            self._fail_if(f"(2.0**63 <= abs({value})) & (abs({value}) < inf)", value)
            value = self._let(f"int64(select(abs({value}) < 2.0**63, {value}, {given}(0)))", value)
            given = "int64"
        value = self._let(widened(narrowed(value, given, dtype), dtype, kind) if dtype else f"{kind}({value})", value)
        if dtype == "uint64" and kind == "int64":
            self._fail_if(f"{value} < 0", value)
        return value
