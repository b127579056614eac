"""The body of a loop as Python statements that know no rank, size or layout. Both back ends run these.

A body sees memory through *operands*. Each is an offset that moves by a fixed step along each axis: into an array, or
by itself as a counter. Operand 0 is the target. Static scalars come as 64-bit *words*.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler.builder import constants_cast, cost
from opsem.compiler.pieces import COMPARISONS
from opsem.compiler.scalars import LEAVES_INT64, computed, narrowed, stored_as, widened
from opsem.compiler.shorthands import add, extent, floordiv, greatest, static_steps, volume
from opsem.compiler.statics import Float, Statics, product, word_size
from opsem.compiler.steps import Loop, Mode, NotCompiled, Terms, is_static
from opsem.reference.dtypes import FLOAT32, FLOAT64, FLOATS, INTEGERS
from opsem.reference.patterns import new_axis
from opsem.spec.polynomials import as_term, polynomial
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const

TARGET, STATE = 0, -1
"""What depends on a recursion's state is said to depend on the operand STATE, which moves along every axis."""
MOST_OPERANDS = 128
"""A kernel with more takes too long to compile."""
_EXACT_SUM = 1 << 56
"""What the terms of a sum of indices may add up to. It leaves room for a fold that is cut into a hundred boxes."""
_EXACT = const(0.0), const(1.0), const(math.inf), const(-math.inf)
"""Numbers that are often compared, and that every float dtype holds."""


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

    @property
    def size(self) -> int:
        return np.dtype(self.type).itemsize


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


class Access(NamedTuple):
    """What the host needs to know of an operand."""

    source: Term | None
    coordinates: Terms
    steps: dict[Term, str]
    """The host's name for its step along each axis that moves it, and under ONE for its first offset."""
    alone: Terms = ()
    """The axes that are a coordinate all by themselves, and move no other."""


def _split(term: Term) -> tuple[dict[Term, Term], Term]:
    """An integer's affine part, and the rest."""
    parts = [as_term({factors: n}) for factors, n in polynomial(term).items()]
    plain = [part for part in parts if static_steps(part)]
    return static_steps(add(*plain)) or {ONE: ZERO}, add(*[part for part in parts if part not in plain])


class Writer:
    """Writes a loop's `body`, and lists the `accesses` and `words` that the host must supply to run it."""

    def __init__(self, loop: Loop, host: Statics) -> None:
        self.loop, self.host, self.work = loop, host, host.lowered.work
        self.accesses, self._operands = list[Access](), list[Operand]()
        self.words, self._statements = list[str](), list[Statement]()
        self._depends_on = {"total": frozenset([STATE])}
        self._known: dict[Any, str] = {}
        self.dtype = host.lowered.dtypes[loop.target] if loop.target else np.dtype(bool)
        term = constants_cast(loop.value)
        is_moved = not loop.combine and term.sort is REAL and host.lowered.moved_dtypes(term) <= {self.dtype}
        self._bits = f"uint{8 * word_size(self.dtype)}"
        self.pieces = new_axis(const(self.dtype.itemsize // word_size(self.dtype)), loop.axes)
        """An axis along the words of one element."""
        if loop.combine is Kind.PRODUCT and term.sort is INT:
            raise NotCompiled("a product of indices may not fit 64 bits")
        self._counter({})
        if loop.target:
            self.accesses[TARGET], self._operands[TARGET] = self._access(loop.target, loop.index, is_moved)
        value = self._scalar(term, is_moved)
        guard = "" if loop.guard is TRUE else self._scalar(loop.guard)
        if loop.combine is Kind.SUM and term.sort is INT and term is not ONE:
            limit = self._scalar(floordiv(const(_EXACT_SUM), greatest(volume(loop.over or loop.axes), ONE)))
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
        if term.sort is REAL and self.work not in FLOATS | INTEGERS:
            raise NotCompiled(f"values of {self.work} are compared")
        return self.host.lowered.dtype_for(term.sort).name

    def _let(self, expression: str, *needed: str, operand: int = TARGET, name: str = "") -> str:
        name = name or f"value{len(self._statements)}"
        own = frozenset([operand] if operand else [])
        self._depends_on[name] = own.union(*[self._depends_on.get(each, ()) for each in needed])
        self._statements.append(Statement(name, expression, self._depends_on[name], operand))
        return name

    def _fail_if(self, predicate: str, *needed: str) -> None:
        self._let(f"failed | ({predicate})", *needed, name="failed")

    def _word(self, name: str) -> str:
        self.words.append(name)
        return f"word{len(self.words) - 1}"

    def _operand(self, access: Access, operand: Operand) -> int:
        self.accesses.append(access)
        self._operands.append(operand)
        return len(self.accesses) - 1

    def _counter(self, steps: dict[Term, Term]) -> int:
        names = {axis: self.host.value(step) for axis, step in steps.items()}
        if not {ZERO, ONE}.issuperset(steps.values()):
            ends = [
                f"abs({name} * {1 if axis is ONE else self.host.value(extent(axis))})" for axis, name in names.items()
            ]
            self.host.decline_if(f"{' + '.join(ends)} >> 63", "an integer does not fit 64 bits")
        return self._operand(Access(None, (), names), Operand(""))

    def _access(self, source: Term, index: Terms, is_moved: bool) -> tuple[Access, Operand]:
        """A shift may wrap, since an offset that is in bounds still comes out right."""
        parts, shift, clamps, is_bounded = defaultdict(list), "", [], True
        if is_moved and extent(self.pieces) is not ONE:
            parts[self.pieces].append("1")
        for number, coordinate in enumerate(index):
            (steps, rest), stride = _split(coordinate), self.host.stride(source, number)
            if rest is not ZERO and len(steps) == 1:  # clamping it saves a test at each point of a row
                steps, point = {}, self._wrapping(coordinate)
                clamps.append(len(self.words))
                size = self._word(self.host.size(source, number))
                point = self._let(f"select(U({point}) < U({size}), {point}, int64(0))", point)
            elif rest is not ZERO:
                point, is_bounded = self._wrapping(rest), False
            if rest is not ZERO:
                shift = self._let(f"moved({shift or 0}, {point}, {self._word(stride)})", shift, point)
            for axis, step in steps.items():
                if step is not ZERO:
                    parts[axis].append(product(self.host.value(step), stride))
        names = {axis: self.host.let(" + ".join(each)) for axis, each in parts.items()}
        access = Access(source, index, names, [axis for axis in index if len(parts.get(axis, ())) == 1])
        stored = self._bits if is_moved else stored_as(self.host.lowered.dtype_of(source).name)
        return access, Operand(stored, shift, tuple(clamps) if is_bounded else None)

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
            return self._let("int64({at})", operand=self._counter(steps))
        if term.kind is Kind.READ:
            return self._load(term, kind, is_moved)
        if term.kind is Kind.CAST:
            return self._cast(term, kind)
        if term.kind is Kind.WHERE:
            parts = self._scalar(term.args[0]), *[self._scalar(branch, is_moved) for branch in term.args[1:]]
            return self._let(computed("WHERE", kind, *parts), *parts)
        if term.kind in COMPARISONS and term.args[0].sort is REAL:
            sides = [*map(self._compared, term.args)]
            return self._let(computed(term.kind.name, kind, *sides), *sides)
        name = term.payload if term.kind is Kind.MATH else term.kind.name
        total, *others = map(self._scalar, term.args)
        if name == "rounded" and "float" in kind:
            dtype = self.host.lowered.dtype.name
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
        if term.sort is not REAL:
            return self._let(widened(self._word(self.host.value(term)), kind, kind))
        dtype = self.dtype if is_moved else self.work
        if dtype not in (FLOAT32, FLOAT64):
            return self._let(f"{kind}({self._word(self.host.bits(term, dtype))})")
        return self._let(f"{dtype}({self._float64(term)}){f'.view({kind})' * is_moved}")

    def _float64(self, term: Term) -> str:
        return self._let(f"int64({self._word(Float(self.host.value(term)))}).view(float64)")

    def _compared(self, term: Term) -> str:
        """A number that is compared with the values is not first rounded, or wrapped, to their dtype."""
        if not is_static(term):
            if term.kind is Kind.CAST and self.work in INTEGERS:
                raise NotCompiled("integer values are compared with an index")
            return self._scalar(term)
        if self.work not in FLOATS:
            return self._let(f"{self._kind(term)}({self._word(self.host.bits(term, self.work, is_compared=True))})")
        return self._scalar(term) if term in _EXACT else self._float64(term)

    def _load(self, term: Term, kind: str, is_moved: bool) -> str:
        source, index = term.args
        access, operand = self._access(source, index.args, is_moved)
        dtype = kind if is_moved else self.host.lowered.dtype_of(source).name
        value = self._let(widened("{load}", dtype, kind), operand.shift, operand=self._operand(access, operand))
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
