"""Which kernel runs a nest, and in which order its levels come.

LLVM vectorises one loop. It is best along memory, and long. So short levels that lie further in are unrolled inside it,
with their extents and steps written into the kernel, and LLVM then loads whole vectors and shuffles them apart.
"""

from typing import NamedTuple

import numpy as np

from opsem.compiler.bodies import TARGET, reading
from opsem.compiler.cpu import kernels
from opsem.compiler.loops import For, Variant
from opsem.compiler.nests import Level, Levels, SizedNest, matrices, points, share
from opsem.compiler.steps import Mode

SHORT = 16
"""An extent or a step up to this is written into the kernel."""
MOST_UNROLLED = 8
"""LLVM shuffles no more neighbours apart."""
LEAST_SQUARE = 4
"""The side of the smallest square that is worth transposing in registers."""
_TILE_ROWS = 8
"""Each takes one of the general registers for its address."""
_COSTLY = 12
"""A body of this cost is worth masks, where a cheaper one ends its row with single elements."""
_LEAST_LANES = 4
_MEDIUM = 128
"""In a longer row, the end matters less than keeping several vectors in flight."""
_MASKED = "vectorize.predicate.enable=1 interleave.count=1 unroll.disable"


class Arrangement(NamedTuple):
    kernel: int
    levels: Levels
    own: int
    """How many of them the kernel runs itself."""
    resumes: bool


def _least_share(level: Level) -> int:
    return level.extent % share(level) or share(level)


def _rest(levels: Levels, *taken: Level) -> list[Level]:
    return sorted([level for level in levels if level not in taken], key=lambda level: share(level) == 1)


def arranged(nest: SizedNest, checked: frozenset[int]) -> Arrangement:
    levels = _rest(nest.merged())
    return (not checked and (_product(nest, levels) or _transposition(nest, levels))) or _loops(nest, levels, checked)


def _product(nest: SizedNest, levels: Levels) -> Arrangement | None:
    sides = matrices(nest, levels)
    if not sides or (sides.columns.steps[TARGET], sides.columns.steps[sides.right]) != (1, 1):
        return None
    rest = _rest(sides.rest)
    resumes = nest.resumes or any(level.role.is_over for level in rest)
    tile = _tile(sides.columns, sides.rows, nest.body.operands[TARGET].size)
    kernel = kernels.product(nest.body, sides.left, sides.right, tile, resumes)
    return Arrangement(kernel, [sides.columns, sides.rows, sides.terms, *rest], 3, resumes)


def _tile(columns: Level, rows: Level, size: int) -> kernels.Tile:
    """The widest that wastes the fewest vectors. Its totals leave a quarter of the registers to the factors."""
    lanes = (kernels.VECTOR_BYTES if share(columns) * size >= kernels.VECTOR_BYTES else 32) // size
    needed, is_masked = -(-share(columns) // lanes), _least_share(columns) < lanes
    widths = (4, 3, 2) if kernels.HAS_MASKS else (2,) if is_masked else (3, 2)  # a mask takes a register there
    vectors = 1 if needed == 1 else min(widths, key=lambda width: -needed % width)
    most = min(kernels.REGISTERS * 3 // 4 // vectors, _TILE_ROWS)
    height = min((most, most - 2, 2), key=lambda height: -(-share(rows) // height) * (height + 2))
    return kernels.Tile(lanes, vectors, height, is_masked)


def is_copy(nest: SizedNest) -> bool:
    kind = nest.body.kind
    return len(nest.body.statements) == 1 and nest.body.operands == reading(Mode.ASSIGN, "", kind).operands


def _transposition(nest: SizedNest, levels: Levels) -> Arrangement | None:
    if nest.body.mode is not Mode.ASSIGN or not is_copy(nest):
        return None
    sides = [next((level for level in levels if level.steps[operand] == 1), None) for operand in (TARGET, 1)]
    if not (sides[0] and sides[1]) or sides[0].steps[1] in (0, 1) or sides[0].extent <= MOST_UNROLLED:
        return None
    shortest = min(
        _least_share(sides[0]), _least_share(sides[1]), kernels.VECTOR_BYTES // nest.body.operands[TARGET].size, 16
    )
    if shortest < LEAST_SQUARE:
        return None
    kernel = kernels.transposition(nest.body, 1 << shortest.bit_length() - 1)
    return Arrangement(kernel, [sides[0], sides[1], *_rest(levels, sides[0], sides[1])], 2, False)


def _short(levels: Levels, most: int) -> list[Level]:
    """The first of the levels, up to so many points in all."""
    found: list[Level] = []
    for level in levels:
        if level.chunk or level.extent * points(found) > most:
            break
        found.append(level)
    return found


def _inner(nest: SizedNest, levels: Levels) -> tuple[list[Level], list[Level]]:
    """The levels that are unrolled, and the others from the vectorised one outwards."""
    body = nest.body
    if ragged := [level for level in levels if level.role.stops]:
        moves_stop = any(levels[0].steps[operand] for operand in body.depends_on(body.stop))
        first = ragged if moves_stop or levels[0] in ragged or share(levels[0]) < SHORT else [levels[0], *ragged]
        return [], [*first, *_rest(levels, *first)]
    if body.mode is Mode.SCAN:  # the kernel itself must run the level that is scanned
        over = [level for level in levels[1:] if level.role.is_over]
        return [], [*levels[:1], *over, *_rest(levels[1:], *over)]
    if body.combine == "RECURSE":  # each turn waits for the one before, so several recursions take theirs together
        inner = sorted(levels, key=lambda level: (level.role.is_over, -share(level)))[:1]
        return [], [*inner, *sorted(_rest(levels, *inner), key=lambda level: not level.role.is_over)]
    for level in levels[1:]:  # an array that lies across the others may have short rows
        if level.extent <= MOST_UNROLLED and (1, level.extent) in zip(level.steps, levels[0].steps, strict=True):
            levels = [level, *_rest(levels, level)]
            break
    is_indirect = any(operand.shift for operand in body.operands)
    unrolled = [] if is_indirect and levels and levels[0].extent > 2 else _short(levels, MOST_UNROLLED)
    rest = _rest(levels, *unrolled)
    if not rest or share(rest[0]) <= SHORT:
        longest = max(rest, key=share, default=None)
        if not (unrolled and longest and share(longest) > SHORT):
            return [], [*levels]
        rest = [longest, *_rest(rest, longest)]
    if not rest[0].role.is_over and all(level.role.is_over for level in unrolled):  # the totals stay in registers
        unrolled += _short([level for level in rest if level.role.is_over], SHORT // points(unrolled))
    return unrolled, _rest(rest, *unrolled)


def _loops(nest: SizedNest, levels: Levels, checked: frozenset[int]) -> Arrangement:
    unrolled, rest = _inner(nest, levels)
    is_short = bool(rest) and not rest[0].chunk and rest[0].extent <= SHORT
    loops = [For(_steps(level, SHORT), level.role.is_over, level.extent, hints="unroll.full") for level in unrolled]
    for depth, level in enumerate(rest[: 3 if is_short else 2]):
        loop = For(_steps(level, 0), level.role.is_over, stops=level.role.stops)
        if depth == 0:
            loop = loop._replace(steps=_steps(level, SHORT), extent=level.extent if is_short else None)
            loop = _vectorised(loop, nest, level, bool(unrolled))
        loops.append(loop)
    levels = unrolled + rest
    overs = [level.role.is_over for level in levels]
    is_in_registers = not any(overs[len(loops) :]) and overs == sorted(overs, reverse=True)
    resumes = nest.resumes or (nest.body.mode is Mode.FOLD and not is_in_registers)
    return Arrangement(kernels.loops(Variant(nest.body, tuple(loops), checked, resumes)), levels, len(loops), resumes)


def _vectorised(loop: For, nest: SizedNest, level: Level, has_unrolled: bool) -> For:
    """A short row does not end with single elements, if it can help it: its last vector is masked, or steps back."""
    operands = zip(nest.body.operands, level.steps, strict=True)
    is_dense = all(abs(step) <= 1 or not operand.type for operand, step in operands) and not has_unrolled
    moving = {k for k, step in enumerate(level.steps) if step}
    is_dense &= all(moving.isdisjoint(nest.body.depends_on(each.shift)) for each in nest.body.operands)
    body, is_costly = nest.body, nest.body.cost >= _COSTLY
    if abs(level.steps[TARGET]) > 1 and not (has_unrolled or is_costly):  # a scatter is slower than single stores
        return loop._replace(hints="vectorize.width=1 interleave.count=1 unroll.count=4")
    # Totals that are stored under a mask stay in memory, where each turn waits for the last one's.
    has_totals = body.mode is Mode.FOLD and not level.role.is_over and level.extent < SHORT and not is_costly
    if is_dense and kernels.HAS_MASKS and not has_totals and share(level) <= (2 * SHORT if is_costly else SHORT):
        return loop._replace(hints=_MASKED)
    lanes = min(kernels.VECTOR_BYTES // np.dtype(body.kind).itemsize, 1 << _least_share(level).bit_length() - 1)
    if is_dense and body.mode is Mode.ASSIGN and share(level) <= _MEDIUM and lanes >= _LEAST_LANES:
        return loop._replace(block=lanes, hints=f"vectorize.width={lanes} interleave.count=1 unroll.disable")
    if is_dense and loop.extent and not is_costly:  # LLVM would mask a loop that it knows to be so short
        if not level.role.is_over:
            return loop._replace(hints="unroll.full")
        loop = loop._replace(extent=None)
    count = 1 if has_unrolled or share(level) < 128 else 2 if share(level) < 512 else 4
    return loop._replace(hints=f"interleave.count={count} unroll.disable")


def _steps(level: Level, most: int) -> tuple[int | None, ...]:
    return tuple([step if abs(step) <= most else None for step in level.steps])
