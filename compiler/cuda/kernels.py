"""The source of a kernel. It knows no size or layout, which are among its arguments.

A nest's levels are of three kinds: its *rows*, one *inner* level, and for a fold the *turns*, which are its other
levels of terms. A block has some rows, and for each of them some threads, its *lanes*. They go along the inner level
one *tile* at a time, in which each lane has a few points. The grid's x counts the rows. Its y deals out the tiles, to
so many *chunks*, and its z the turns, to so many *shares*.

A kernel runs one or more nests over the same rows, as *stages* with a barrier between them. Nothing is atomic.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler.bodies import BITS, TARGET, Body
from opsem.compiler.cuda import jit
from opsem.compiler.cuda.lanes import lane_functions
from opsem.compiler.cuda.scalars import Scalars, combined, defined, fails_if, narrowed, neutral, stored_as, widened

Lines = list[str]

_POSITION = {
    "x": "U(cuda.threadIdx.x)",
    "y": "U(cuda.threadIdx.y)",
    "width": "U(cuda.blockDim.x)",
    "height": "U(cuda.blockDim.y)",
    "own": "y * width + x",
    "lane": "x if lanes_first else y",
    "lanes": "width if lanes_first else height",
    "pitch": "U(1) if lanes_first else width",
    "row": "U(cuda.blockIdx.x) * height + y if lanes_first else U(cuda.blockIdx.x) * width + x",
    "chunk": "U(cuda.blockIdx.y)",
    "chunks": "U(cuda.gridDim.y)",
    "share": "U(cuda.blockIdx.z)",
    "shares": "U(cuda.gridDim.z)",
}
_GIVEN = "rows, own, lane, lanes, pitch, row, chunk, chunks, share, shares"
"""What every stage is told."""
_ALONE = Lock()
"""The simulator gives two threads an array each if they ask for their shared one at the same moment."""


class Stage(NamedTuple):
    """All that the code for one nest depends on."""

    body: Body
    row_levels: int
    turn_levels: int
    steady: frozenset[int] = frozenset()
    """The forms that are the same all along a row, and are loaded once."""
    is_huge: bool = False
    """Whether an array has 2³² entries. Offsets in 64 bits take three times as many instructions."""

    @property
    def points(self) -> int:
        """Of one lane in a tile. It starts all their loads before it waits for one, or memory would stand idle."""
        return 1 if self.body.combine == "RECURSE" else 4


def reciprocal(divisor: int) -> tuple[int, int]:
    """A multiplier and a shift: for each n below 2⁶³, n // divisor is the upper word of 2n · multiplier, shifted."""
    shift = (divisor - 1).bit_length()
    return -(-(1 << 63 + shift) // divisor), shift


def _under(header: str, *lines: str | Iterable[str]) -> Lines:
    return [f"{header}:", *[f"    {line}" for part in lines for line in ([part] if isinstance(part, str) else part)]]


@cache
def kernel(stages: tuple[Stage, ...]) -> jit.Kernel:
    """Its parameters are `rows`, `lanes_first`, and those of each stage with the stage's number after an underscore."""
    types, lines = {"rows": "uint64", "lanes_first": "uint64"}, [f"{name} = {at}" for name, at in _POSITION.items()]
    for k, stage in enumerate(stages):
        own = {f"{name}_{k}": kind for name, kind in _function(stage)[1].items()}
        types |= own
        shared = f"shared{k} = cuda.shared.array({jit.THREADS}, {_Writer(stage).total})"
        lines += ["cuda.syncthreads()"] if k else []
        lines += [
            f"with alone: {shared}" if jit.IS_SIMULATED else shared,
            f"stage{k}({_GIVEN}, shared{k}, {', '.join(own)})",
        ]
    functions = {f"stage{k}": _function(stage)[0] for k, stage in enumerate(stages)}
    python = defined("kernel", "\n".join(_under(f"def kernel({', '.join(types)})", lines)), alone=_ALONE, **functions)
    return jit.Kernel(python, types, repr(stages))


@cache
def _function(stage: Stage) -> tuple[Any, dict[str, str]]:
    """The code of a stage, and the types of its own parameters."""
    writer, combine = _Writer(stage), stage.body.combine
    lines = writer.lines()
    types = {name: writer.type_of(name) for name in re.findall(r"\$(\w+)", "\n".join(lines))}
    source = "\n".join(_under(f"def stage({_GIVEN}, shared, {', '.join(types)})", lines)).replace("$", "")
    together = lane_functions(combine, writer.kind) if combine and combine != "RECURSE" else {}
    offset = np.uint64 if stage.is_huge else jit.LIBRARY["lower_half"]
    return jit.function(defined("stage", source, Offset=offset, **together)), types


class _Writer:
    """The offset of form k is `origin{k}` at the start of a row, `base{k}` at that of a turn, and then `at{k}`."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.body, self.scalars = stage, stage.body, Scalars(stage.body)
        self.kind = self.scalars.kind(self.body.value)
        self.total = stored_as(self.kind)
        self.dtype = self.kind if self.body.target == BITS else self.body.target
        instructions = list(enumerate(self.body.instructions))
        self.loads = [which for which, each in instructions if each.name == "load"]
        steady = [which for which in self.loads if self.scalars.loaded(which)[0] in stage.steady]
        self.steady = {which: f"steady{which}" for which in steady if not self.body.instructions[which].operands}
        self.arrays = {TARGET: self.dtype, **dict(map(self.scalars.loaded, self.loads))}
        self.forms = [*self.arrays, *[each.detail for _, each in instructions if each.name == "counter"]]

    def type_of(self, name: str) -> str:
        arrays = {f"array{form}": stored_as(dtype) for form, dtype in self.arrays.items()}
        arrays |= {"parts": self.total, "failed": "int64"}
        return f"{arrays[name]}*" if name in arrays else "uint64"

    def lines(self) -> Lines:
        lines = self._located("origin", "row", "row", self.stage.row_levels, "$start")
        lines += ["end = $extent if row < rows else U(0)", f"tile = lanes * U({self.stage.points})"]
        lines += [f"at{form} = origin{form}" for form in self.forms]
        lines += [line for load, variable in self.steady.items() for line in self.scalars.fetch(load, variable)]
        if self.body.combine is None:
            return lines + self._map()
        return lines + (self._scan() if self.body.mode == "SCAN" and self.body.combine != "RECURSE" else self._fold())

    def _located(self, offset: str, number: str, name: str, count: int, start: str) -> Lines:
        """The offsets at a point of some levels. Those that a nest lacks come last, and each costs only a test."""
        lines = [f"rest = {number}", *[f"{offset}{form} = {start}{form}" for form in self.forms]]
        for k in range(count):
            level = f"${name}{k}"
            above = f"U(upper_product(rest + rest, {level}multiplier)) >> {level}shift" if k + 1 < count else "U(0)"
            digit = f"rest - above * {level}extent" if k + 1 < count else "rest"
            moves = [f"{offset}{form} += digit * {level}step{form}" for form in self.forms]
            lines += _under("if rest != U(0)", f"above = {above}", f"digit = {digit}", moves, "rest = above")
        return lines

    def _points(self, base: str, gap: str, *lines: str | Iterable[str]) -> Lines:
        """For this lane's points in a tile, from `first` on."""
        places = [f"at{form} = {base}{form} + (first + U(j) * {gap}) * $step{form}" for form in self.forms]
        return _under(f"for j in range({self.stage.points})", _under(f"if first + U(j) * {gap} < end", places, *lines))

    def _tile(self, base: str, gap: str, action: Lines) -> Lines:
        """The loads of all points, and then for each point its value and what is done with it."""
        scalars, wanted = self.scalars, (self.body.value, self.body.guard, self.body.limit)
        loads = [
            which for which in scalars.needed(wanted, self.loads) if which in self.loads and which not in self.steady
        ]
        fetched = self.steady | {load: f"entries{load}[j]" for load in loads}
        shifts = [shift for load in loads for shift in self.body.instructions[load].operands]
        room = [
            f"entries{load} = cuda.local.array({self.stage.points}, {stored_as(scalars.loaded(load)[1])})"
            for load in loads
        ]
        fetches = [line for load in loads for line in scalars.fetch(load, fetched[load])]
        fetching = self._points(base, gap, scalars.lines(shifts, self.steady), fetches) if loads else []
        return [*room, *fetching, *self._points(base, gap, scalars.lines(wanted, fetched), action)]

    def _tiles(self, *lines: str | Iterable[str]) -> Lines:
        return ["first = chunk * tile + lane", *_under("while first < end", *lines, "first += chunks * tile")]

    def _store(self, place: str, value: str) -> str:
        entry, value = f"$array{TARGET}[Offset({place})]", narrowed(value, self.kind, self.dtype)
        return f"if Offset({place}) < Offset($length{TARGET}): {entry} = {value}"

    def _map(self) -> Lines:
        value = f"value{self.body.value}"
        action = fails_if(f"not {value}") if self.body.mode == "CHECK" else self._store(f"at{TARGET}", value)
        return self._tiles(self._tile("origin", "lanes", [action]))

    def _combined(self, a: str, b: str) -> str:
        return combined(str(self.body.combine), self.kind, a, b)

    def _taken(self) -> Lines:
        """Takes one term into the total."""
        body, value = self.body, f"value{self.body.value}"
        lines = [] if body.limit is None else [fails_if(f"not -value{body.limit} < {value} < value{body.limit}")]
        term = f"{self.total}({value})"
        lines.append(f"total = {term if body.combine == 'RECURSE' else self._combined('total', term)}")
        return lines if body.guard is None else _under(f"if value{body.guard}", lines)

    def _resumed(self, name: str, is_first: str) -> Lines:
        """A total starts from the neutral element, or from what the target holds."""
        held = widened(f"$array{TARGET}[origin{TARGET}]", self.dtype, self.kind)
        resumes = f"$resumes and {is_first} and row < rows and origin{TARGET} < $length{TARGET}"
        return [
            f"{name} = {neutral(str(self.body.combine), self.kind)}",
            f"if {resumes}: {name} = {self.total}({held})",
        ]

    def _fold(self) -> Lines:
        """With several blocks for each row, their totals go to the table `parts`. A recursion has one lane."""
        body, lines = self.body, self._resumed("total", "lane == U(0)")
        if body.stop is not None:
            stop = f"end = min(end, U(max(value{body.stop}, int64(0))))"
            lines += _under("if $stops and row < rows", self.scalars.lines([body.stop], {}), stop)
        action = self._taken() + ([self._store(f"at{TARGET}", "total")] if body.mode == "SCAN" else [])
        turn = self._located("base", "turn", "turn", self.stage.turn_levels, "origin")
        turns = _under("while turn < $turns", turn, self._tile("base", "lanes", action), "turn += shares")
        lines += self._tiles("turn = share", turns)
        if body.combine != "RECURSE":
            lines.append("total = total_of_lanes(total, shared, own, pitch, lane, lanes)")
        if body.mode == "FOLD":
            part = "if chunks * shares > U(1): $parts[(share * chunks + chunk) * rows + row] = total"
            lines += _under("if lane == U(0) and row < rows", part, "el" + self._store(f"origin{TARGET}", "total"))
        return lines

    def _scan(self) -> Lines:
        """A chunk is a `span` of consecutive points. Unless it `stores`, it only leaves its total in `parts`."""
        start = neutral(str(self.body.combine), self.kind)
        lines = self._resumed("carry", "chunk == U(0)")
        lines.append("if $stores and chunk > U(0) and row < rows: carry = $parts[(chunk - U(1)) * rows + row]")
        lines += [f"totals = cuda.local.array({self.stage.points}, {self.total})", "corner = chunk * $span"]
        stores = self._points("origin", "U(1)", self._store(f"at{TARGET}", self._combined("before", "totals[j]")))
        lines += _under(
            "while corner < min($extent, (chunk + U(1)) * $span)",
            f"first, total = corner + lane * U({self.stage.points}), {start}",
            self._tile("origin", "U(1)", [*self._taken(), "totals[j] = total"]),
            "scan_lanes(total, shared, own, pitch, lane, lanes)",
            f"before = {self._combined('carry', 'shared[own - pitch]')} if lane > U(0) else carry",
            f"carry = {self._combined('carry', 'shared[own + (lanes - U(1) - lane) * pitch]')}",
            _under("if $stores", stores),
            "corner += tile",
        )
        return [*lines, "if not $stores and lane == U(0) and row < rows: $parts[chunk * rows + row] = carry"]
