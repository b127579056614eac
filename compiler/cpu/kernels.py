"""The source of a kernel, which runs the inner levels of one record. runtime.py says what its arguments are."""

import re
from collections.abc import Iterable
from functools import cache, partial
from typing import NamedTuple

import numba
from llvmlite import binding
from numba import types

from opsem.compiler.bodies import TARGET, Body
from opsem.compiler.cpu import jit
from opsem.compiler.cpu.intrinsics import WORDS
from opsem.compiler.loops import Variant, under, written
from opsem.compiler.nests import HEADER

HAS_MASKS = bool(binding.get_host_cpu_features().get("avx512f"))
"""Whether a masked vector is as quick as a whole one. Under AVX2 it takes several times as long."""
VECTOR_BYTES, REGISTERS = (64, 32) if HAS_MASKS else (32, 16)

_LOADED: list[object] = []
"""Machine code lives as long as its object does."""


def _address(body: Body, loops: int, lines: Iterable[str]) -> int:
    """Of the kernel with these lines, before which it defines the names that they use."""
    count, names = len(body.operands), {}
    first = HEADER + 2 * count + body.words
    for k, operand in enumerate(body.operands):
        names[f"at{k}"] = f"frame[{k}]"
        if operand.type:
            slot, shift = f"3 * record[{HEADER + k}]", operand.size.bit_length() - 1
            names[f"at{k}"] = f"moved(frame[{k}], table[{slot} + 1] >> {shift}, 1)"
            names[f"array{k}"] = "target" if k == TARGET else f"pointer(table[{slot}], {operand.type})"
            names[f"length{k}"] = f"U(table[{slot} + 2] >> {shift})"
    names |= {f"word{k}": f"record[{HEADER + 2 * count + k}]" for k in range(body.words)}
    for loop in range(loops):
        names[f"extent{loop}"] = f"frame[{count + loop}]"
        names |= {f"step{loop}_{k}": f"record[{first + loop * (count + 1) + 1 + k}]" for k in range(count)}
    lines = [*lines, "finish()", "return failed"]
    used = set(re.findall(r"\w+", "\n".join(lines)))
    lines = [*[f"{name} = {value}" for name, value in names.items() if name in used], *lines]
    target = body.operands[TARGET].type or "int64"
    return _compiled("\n".join([*under("def kernel(target, record, table, frame)", lines), f"# {target}\n"]), target)


@cache
def _compiled(source: str, target: str) -> int:
    signature = types.int64(types.CPointer(getattr(types, target)), WORDS, WORDS, WORDS)
    _LOADED.append(kernel := jit.compiled(source, partial(numba.cfunc, signature)))
    return int(kernel.address)


@cache
def loops(variant: Variant) -> int:
    return _address(variant.body, len(variant.loops), written(variant))


@cache
def transposition(body: Body, side: int) -> int:
    """For a copy whose target is contiguous along level 0, and its source along level 1.

    At an edge a square steps back, and copies some elements twice. So both extents must be at least its side.
    """
    target, source = "array0, at0 + row * step1_0 + column, step1_0", "array1, at1 + column * step0_1 + row, step0_1"
    square = f"transpose({side}, {target}, {source})"
    rows = under(f"for i in range(0, extent1, {side})", [f"row = min(i, extent1 - {side})", square])
    columns = under(f"for j in range(0, extent0, {side})", [f"column = min(j, extent0 - {side})", *rows])
    return _address(body, 2, ["failed = False", *columns])


class Tile(NamedTuple):
    """The totals of a product that stay in registers."""

    lanes: int
    vectors: int
    """In each row. There must be two or more, unless one holds all the columns."""
    rows: int
    is_masked: bool
    """Whether there may be fewer columns than lanes."""


@cache
def product(body: Body, left: int, right: int, tile: Tile, resumes: bool) -> int:
    """For levels that are the columns, rows and terms. The target and the right factor are contiguous along the first.

    At an edge a row or a vector steps back, and so some totals are computed twice. Both are then in the same tile.
    """
    lanes, rows, lines = tile.lanes, range(tile.rows), []
    which = f"columns, min(extent0, {lanes})" if tile.is_masked else f"columns, {lanes}"
    for k in rows:
        lines += [
            f"row{k} = min(i + {k}, extent1 - 1)",
            f"to{k}, from{k} = at0 + row{k} * step1_0, at{left} + row{k} * step1_{left}",
            f"totals{k} = registers({lanes}, array0, columns)",
        ]
        if resumes:
            lines.append(f"add_scaled({lanes}, totals{k}, {body.kind}(1), array0, to{k}, {which})")
    factors = f"array{left}[from{{}} + k * step2_{left}], array{right}, at{right} + k * step2_{right}"
    terms = [f"add_scaled({lanes}, totals{k}, {factors.format(k)}, {which})" for k in rows]
    lines += under("for k in range(extent2)", [*terms, "hint('unroll.disable')"])
    lines += [f"store_vectors({lanes}, totals{k}, array0, to{k}, {which})" for k in rows]
    columns = "".join(f"max(min(j + {k * lanes}, extent0 - {lanes}), 0), " for k in range(tile.vectors))
    panel = [f"columns = {columns}", *under(f"for i in range(0, extent1, {tile.rows})", lines)]
    panels = under(f"for j in range(extent0 % -{lanes}, extent0, {lanes * tile.vectors})", panel)
    return _address(body, 3, ["failed = False", *panels])
