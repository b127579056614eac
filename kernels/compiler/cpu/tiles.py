"""The kernel of a matrix product, which keeps a tile of the result in registers.

The target and the right factor are contiguous along the columns. The left one may have any strides.
"""

from __future__ import annotations

from itertools import product

from opsem.kernels.compiler.bodies import DEPTH, TARGET, VECTOR_BYTES
from opsem.kernels.compiler.cpu.arithmetic import fused
from opsem.kernels.compiler.cpu.ir import F32, F64, I1, PTR, Code, Value
from opsem.kernels.compiler.cpu.memory import first_lanes, masked_load, masked_store
from opsem.kernels.compiler.cpu.records import COLUMNS, LEFT, RIGHT, ROWS, TERMS, Form, Launch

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
        levels = Launch.WORDS + 4 * Form.WORDS
        self.steps = [[launch.word(levels + 5 * level + 1 + form) for form in range(4)] for level in range(3)]
        self.height, self.widest = (8, 3) if code.has("avx512f") else (6, 1)

    def write(self) -> None:
        code = self.code
        with code.count(0, self.rows, _BLOCK_ROWS) as top, code.count(0, self.terms, _BLOCK_TERMS) as term:
            bottom, column = code.function("smin", top + _BLOCK_ROWS, self.rows), code.variable(0)
            with code.forever() as leave_if, code.cases() as end:
                leave_if((vectors := (self.columns - column.get() + self.lanes - 1) / self.lanes) <= 0)
                wanted = code.select(vectors.equals(4), 2, vectors)  # two pairs are quicker than three and one
                for width in range(self.widest, 0, -1):
                    with code.when(wanted >= width, end):
                        with code.count(top, bottom, self.height) as row:
                            self._tile(row, column.get(), term, width)
                        column.set(column.get() + width * self.lanes)

    def _tile(self, row: Value, column: Value, term: Value, width: int) -> None:
        """Rows past the end repeat the last one, and the last vector of each is masked."""
        code, steps, cells = self.code, self.steps, list(product(range(self.height), range(width)))
        last = first_lanes(
            code.function("smin", self.columns - column - (width - 1) * self.lanes, self.lanes), self.lanes
        )
        rows = [code.function("smin", row + k, self.rows - 1) for k in range(self.height)]
        targets = [self.target.at(each * steps[ROWS][TARGET] + column * self.size) for each in rows]
        lefts = [self.left.at(each * steps[ROWS][LEFT]) for each in rows]

        def loaded(first: Value, k: int) -> Value:
            place = first.at(k * VECTOR_BYTES)
            return masked_load(place, last, self.kind) if k == width - 1 else place.load(self.kind, self.lanes)

        for r, k in cells:
            code.prefetch(targets[r].at(k * VECTOR_BYTES))
        sums = {cell: code.variable(code.number(0, self.kind, self.lanes)) for cell in cells}
        with code.when(self.resumes | term.differs(0)):
            for r, k in cells:
                sums[r, k].set(loaded(targets[r], k))
        with code.count(term, code.function("smin", term + _BLOCK_TERMS, self.terms)) as t:
            line = self.right.at(t * steps[TERMS][RIGHT] + column * self.size)
            vectors, offset = [loaded(line, k) for k in range(width)], t * steps[TERMS][LEFT]
            for r, left in enumerate(lefts):
                entry = left.at(offset).load(self.kind).spread(self.lanes)
                for k, vector in enumerate(vectors):
                    sums[r, k].set(fused(entry, vector, sums[r, k].get()))
        for r, k in cells:
            if k == width - 1:
                masked_store(targets[r].at(k * VECTOR_BYTES), sums[r, k].get(), last)
            else:
                targets[r].at(k * VECTOR_BYTES).store(sums[r, k].get())
