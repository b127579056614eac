"""The kernel of a matrix product, which keeps a tile of the result in registers.

The target and the right factor are contiguous along the columns. The left one may have any strides.
"""

from __future__ import annotations

from itertools import product

from opsem.compiler.bodies import DEPTH, TARGET, VECTOR_BYTES
from opsem.compiler.cpu.arithmetic import fused
from opsem.compiler.cpu.ir import F32, F64, I1, PTR, Code, Value
from opsem.compiler.cpu.memory import first_lanes, masked_load, masked_store
from opsem.compiler.cpu.records import COLUMNS, LEFT, RIGHT, ROWS, TERMS, step_word

_BLOCK_ROWS, _BLOCK_TERMS = 192, 256
"""So much of the left factor stays in the second level of cache while the columns go by."""


def source(name: str, size: int, features: str) -> str:
    code = Code(features)
    with code.define(name, I1, PTR, PTR, PTR, PTR) as arguments:
        _Product(code, size, *arguments).write()
        code.give(code.number(0, I1))
    return str(code)


class _Product:
    def __init__(self, code: Code, size: int, launch: Value, extents: Value, bases: Value, starts: Value) -> None:
        self.code, self.size, self.kind, self.lanes = code, size, F32 if size == 4 else F64, VECTOR_BYTES // size
        self.columns, self.rows, self.terms = (extents.word(level) for level in (COLUMNS, ROWS, TERMS))
        self.target, self.left, self.right = (bases.word(k, PTR).at(starts.word(k)) for k in (TARGET, LEFT, RIGHT))
        self.resumes = starts.word(DEPTH).differs(0)
        self.steps = [[launch.word(step_word(0, 4, level, form)) for form in range(4)] for level in range(3)]
        self.height, self.widest = (8, 3) if code.has("avx512f") else (6, 1)

    def write(self) -> None:
        code = self.code
        with code.count(0, self.rows, _BLOCK_ROWS) as top, code.count(0, self.terms, _BLOCK_TERMS) as term:
            column = code.variable(0)
            with code.forever() as leave_if, code.cases() as end:
                leave_if((vectors := (self.columns - column.get() + self.lanes - 1) / self.lanes) <= 0)
                wanted = code.select(vectors.equals(4), 2, vectors)  # two pairs are quicker than three and one
                for width in range(self.widest, 0, -1):
                    with code.when(wanted >= width, end):
                        self._block(top, column.get(), term, width)
                        column.set(column.get() + width * self.lanes)

    def _block(self, top: Value, column: Value, term: Value, width: int) -> None:
        """Tiles of so many vectors, of which the last is masked. Rows past the end repeat the last one."""
        code, steps, cells = self.code, self.steps, list(product(range(self.height), range(width)))
        bottom = code.function("smin", top + _BLOCK_ROWS, self.rows)
        terms = code.function("smin", self.terms - term, _BLOCK_TERMS)
        in_last = code.function("smin", self.columns - column - (width - 1) * self.lanes, self.lanes)
        masks = [*[code.number(1, I1, self.lanes)] * (width - 1), first_lanes(in_last, self.lanes)]

        def loaded(first: Value, k: int) -> Value:
            return masked_load(first.at(k * VECTOR_BYTES), masks[k], self.kind)

        right = self.right.at(term * steps[TERMS][RIGHT] + column * self.size)
        with code.count(top, bottom, self.height) as row:
            rows = [code.function("smin", row + k, self.rows - 1) for k in range(self.height)]
            targets = [self.target.at(each * steps[ROWS][TARGET] + column * self.size) for each in rows]
            lefts = [self.left.at(each * steps[ROWS][LEFT] + term * steps[TERMS][LEFT]) for each in rows]
            sums = {cell: code.variable(code.number(0, self.kind, self.lanes)) for cell in cells}
            for r, k in cells:
                code.prefetch(targets[r].at(k * VECTOR_BYTES))
            with code.when(self.resumes | term.differs(0)):
                for r, k in cells:
                    sums[r, k].set(loaded(targets[r], k))
            with code.count(0, terms) as t:
                line = right.at(t * steps[TERMS][RIGHT])
                vectors = [loaded(line, k) for k in range(width)]
                for k in range(width, 2 * width):  # the next columns, which no prefetcher would guess
                    code.prefetch(line.at(k * VECTOR_BYTES))
                for r, left in enumerate(lefts):
                    entry = left.at(t * steps[TERMS][LEFT]).load(self.kind).spread(self.lanes)
                    for k, vector in enumerate(vectors):
                        sums[r, k].set(fused(entry, vector, sums[r, k].get()))
            for r, k in cells:
                masked_store(targets[r].at(k * VECTOR_BYTES), sums[r, k].get(), masks[k])
