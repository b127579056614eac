"""A loop's scalars as instructions that know no rank, size or layout, so that one kernel serves all of those."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler.builder import cost, moved_sources, whole_of
from opsem.compiler.facts import add, static_steps
from opsem.compiler.steps import Loop, Lowered, Mode, NotCompiled, is_static
from opsem.reference.dtypes import FLOAT32, FLOATS, INTEGERS, DType
from opsem.reference.patterns import axes_in, conjuncts
from opsem.spec.polynomials import as_term, polynomial
from opsem.spec.simplify import build, op
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const

TRUTH, INDEX, NUMBER, BITS = "truth", "index", "number", "bits"
TARGET, DEPTH = range(2)
"""The first forms. The second is 0 where a fold has not yet written to its target."""
VECTOR_BYTES = 64
_MOST_FORMS = 128
"""Each may take a block of the stack."""
_TOWARD = {Kind.LT: (-math.inf, math.inf), Kind.LE: (math.inf, -math.inf), Kind.EQ: (math.nan, math.nan)}


class Instruction(NamedTuple):
    name: str
    sort: str
    operands: tuple[int, ...] = ()
    detail: Any = None


class Body(NamedTuple):
    """All that a kernel's machine code depends on."""

    mode: str
    combine: str | None
    work: str
    dtype: str
    """What `rounded` rounds to."""
    target: str
    """Its dtype, or else BITS."""
    lanes: int
    sizes: tuple[int, ...]
    """The bytes of an entry, for each form."""
    parameters: int
    instructions: tuple[Instruction, ...]
    value: int
    guard: int | None = None
    shift: int | None = None
    """The part of the target's offset that is not affine."""
    stop: int | None = None
    limit: int | None = None
    """What the terms of an exact sum must stay below."""

    @property
    def may_be_tight(self) -> bool:
        return self.mode in ("ASSIGN", "FOLD", "UPDATE") and self.stop is None and len(self.instructions) < 48

    def under(self, *roots: int | None) -> list[Instruction]:
        """Some instructions, with all that they need."""
        needed = set(roots)
        for which in reversed(range(len(self.instructions))):
            needed.update(self.instructions[which].operands if which in needed else ())
        return [each for which, each in enumerate(self.instructions) if which in needed]

    def forms_under(self, root: int) -> list[int]:
        """A state counts as the target, whose lanes differ as its own do."""
        leaves = [each for each in self.under(root) if each.name in ("counter", "load", "state")]
        return [each.detail[0] if each.name == "load" else each.detail or TARGET for each in leaves]

    def shifts(self) -> dict[int, int]:
        """For each form whose offset is not all affine, the instruction for the rest."""
        found = {
            each.detail[0]: each.operands[0] for each in self.instructions if each.name == "load" and each.operands
        }
        return found if self.shift is None else found | {TARGET: self.shift}


@dataclass(frozen=True)
class Access:
    """A form. Each coordinate is its affine part, and whether that is all of it."""

    source: Term | None
    coordinates: tuple[tuple[dict[Term, Term], bool], ...]
    is_moved: bool = False
    """Its entries are only moved, so they may be of any size."""


@dataclass(frozen=True)
class Parameter:
    """A static scalar in a dtype; the stride of a form's buffer along a dimension; or, with neither, a sum's limit."""

    term: Term | None = None
    dtype: DType | None = None
    is_compared: bool = False
    stride: tuple[int, int] | None = None
    toward: float | None = None
    """Where a compared number that its dtype lacks is rounded, so that each comparison comes out as with the number."""


def word_size(dtype: DType) -> int:
    return math.gcd(dtype.itemsize, 8)


def _split(term: Term) -> tuple[dict[Term, Term], Term]:
    """An integer's affine part, and the rest."""
    parts = [as_term({factors: n}) for factors, n in polynomial(term).items()]
    plain = [part for part in parts if static_steps(part)]
    return static_steps(add(*plain)) or {ONE: ZERO}, add(*[part for part in parts if part not in plain])


def constants_cast(term: Term) -> Term:
    """The host casts the constants of a choice."""
    if term.kind is Kind.CAST and (choice := term.args[0]).kind is Kind.WHERE and all(map(is_static, choice.args[1:])):
        return op(
            Kind.WHERE, choice.args[0], *[build(term.kind, term.sort, (a,), term.payload) for a in choice.args[1:]]
        )
    return term


class Description:
    """A loop as a body, with what the host must supply to run it."""

    def __init__(self, loop: Loop, lowered: Lowered) -> None:
        self.loop, self.lowered = loop, lowered
        self.accesses: list[Access] = [Access(None, ()), Access(None, ())]
        self.parameters: list[Parameter] = []
        self._instructions: dict[Instruction, int] = {}
        self._known: dict[tuple[Term, bool], int] = {}
        value, guard = constants_cast(loop.value), loop.guard
        self.dtype = lowered.dtypes[loop.target] if loop.target else np.dtype(bool)
        sources = moved_sources(value) if not loop.combine and value.sort is REAL else None
        is_moved = sources is not None and all(lowered.dtypes[source] == self.dtype for source in sources)
        if loop.mode is Mode.UPDATE and loop.combine is Kind.SUM and value.sort is REAL:
            # Adding 0 is quicker than leaving lanes out.
            tests = [part for part in conjuncts(guard) if part.args and part.args[0].sort is REAL]
            value = op(Kind.WHERE, op(Kind.AND, TRUE, *tests), value, const(0.0))
            guard = op(Kind.AND, TRUE, *[part for part in conjuncts(guard) if part not in tests])
        if loop.combine is Kind.PRODUCT and value.sort is INT:
            raise NotCompiled("a product of indices may not fit 64 bits")
        shift = self._access(loop.target, loop.index, is_moved, 0) if loop.target else None
        found = self._scalar(value, is_moved), None if guard is TRUE else self._scalar(guard), shift
        stop = self._scalar(loop.stop[1]) if loop.stop else None
        is_exact_sum = loop.combine is Kind.SUM and value.sort is INT
        limit = self._parameter(Parameter(), INDEX) if is_exact_sum else None
        sizes = tuple(word_size(lowered.dtypes[whole_of(each.source)]) if each.source else 8 for each in self.accesses)
        if len(sizes) > _MOST_FORMS:
            raise NotCompiled("one formula has hundreds of reads")
        sorts = {instruction.sort for instruction in self._instructions}
        work = lowered.work.name if NUMBER in sorts else ""
        widest = max(lowered.work.itemsize if work else 1, sizes[0] if loop.target and value.sort is REAL else 1)
        lanes = VECTOR_BYTES // widest if work or is_moved else 8 if loop.target else 16
        self.cost = cost(value) + cost(guard)
        self.body = Body(
            loop.mode.name,
            loop.combine.name if loop.combine else None,
            work,
            lowered.dtype.name if any(each.name == "rounded" for each in self._instructions) else "",
            BITS if is_moved else self.dtype.name,
            min(lanes, 16) if INDEX in sorts else lanes,
            sizes,
            len(self.parameters),
            tuple(self._instructions),
            *found,
            stop,
            limit,
        )
        self.steered = {form: self.body.forms_under(shift) for form, shift in self.body.shifts().items()}

    def _add(self, name: str, sort: str, *operands: int, detail: Any = None) -> int:
        return self._instructions.setdefault(Instruction(name, sort, operands, detail), len(self._instructions))

    def _parameter(self, parameter: Parameter, sort: str) -> int:
        self.parameters.append(parameter)
        return self._add("parameter", sort, detail=len(self.parameters) - 1)

    def _access(self, source: Term, index: tuple[Term, ...], is_moved: bool, form: int) -> int | None:
        """Fills in a form, and gives the rest of its offset. That may wrap, as an offset in bounds comes out right."""
        parts, shift = [_split(entry) for entry in index], None
        self.accesses[form] = Access(source, tuple((steps, rest is ZERO) for steps, rest in parts), is_moved)
        for dim, (_, rest) in enumerate(parts):
            if rest is not ZERO:
                stride = self._parameter(Parameter(stride=(form, dim)), INDEX)
                part = self._add("wrapping MUL", INDEX, self._wrapping(rest), stride)
                shift = part if shift is None else self._add("wrapping ADD", INDEX, shift, part)
        return shift

    def _wrapping(self, term: Term) -> int:
        if term.kind not in (Kind.ADD, Kind.MUL) or is_static(term):
            return self._scalar(term)
        return self._chained(f"wrapping {term.kind.name}", INDEX, [self._wrapping(arg) for arg in term.args])

    def _chained(self, name: str, sort: str, operands: list[int]) -> int:
        total = operands[0]
        for operand in operands[1:]:
            total = self._add(name, sort, total, operand)
        return total

    def _scalar(self, term: Term, is_moved: bool = False) -> int:
        if (term, is_moved) not in self._known:
            self._known[term, is_moved] = self._made(constants_cast(term), is_moved)
        return self._known[term, is_moved]

    def _made(self, term: Term, is_moved: bool) -> int:
        kind, work = term.kind, self.lowered.work
        sort = BITS if is_moved else {BOOL: TRUTH, INT: INDEX, REAL: NUMBER}[term.sort]
        if sort == NUMBER and work not in FLOATS and work not in INTEGERS:
            raise NotCompiled(f"values of {work} are compared")
        if is_static(term):
            dtype = {BITS: self.dtype, NUMBER: work, TRUTH: np.dtype(bool), INDEX: np.dtype("int64")}[sort]
            return self._parameter(Parameter(term, dtype), sort)
        if term is self.loop.state:
            return self._add("state", sort)
        if sort == INDEX and axes_in(term) and (steps := static_steps(term)):
            self.accesses.append(Access(None, ((steps, True),)))
            return self._add("counter", sort, detail=len(self.accesses) - 1)
        if kind is Kind.READ:
            form = len(self.accesses)
            self.accesses.append(self.accesses[1])
            shift = self._access(term.args[0], term.args[1].args, is_moved, form)
            name = BITS if is_moved else self.lowered.dtypes[whole_of(term.args[0])].name
            return self._add("load", sort, *([] if shift is None else [shift]), detail=(form, name))
        if kind is Kind.WHERE:
            return self._add(
                "WHERE", sort, self._scalar(term.args[0]), *[self._scalar(a, is_moved) for a in term.args[1:]]
            )
        if kind in (Kind.EQ, Kind.LT, Kind.LE) and term.args[0].sort is REAL and work in INTEGERS:
            return self._add(kind.name, sort, *map(self._compared, term.args))
        if kind in _TOWARD and term.args[0].sort is REAL and work == FLOAT32:
            sides = [
                self._parameter(Parameter(arg, work, True, toward=way), NUMBER) if is_static(arg) else self._scalar(arg)
                for arg, way in zip(term.args, _TOWARD[kind], strict=True)
            ]
            return self._add(kind.name, sort, *sides)
        operands = [self._scalar(arg) for arg in term.args]
        if kind in (Kind.ADD, Kind.MUL, Kind.AND, Kind.OR):
            return self._chained(kind.name, sort, operands)
        return self._add(term.payload if kind is Kind.MATH else kind.name, sort, *operands, detail=term.payload)

    def _compared(self, term: Term) -> int:
        """A number that is compared with integer values does not wrap to their dtype."""
        if is_static(term):
            return self._parameter(Parameter(term, self.lowered.work, is_compared=True), NUMBER)
        if term.kind is Kind.CAST:
            raise NotCompiled("integer values are compared with an index")
        return self._scalar(term)
