"""The loops round a body, as Python source. Each statement stands in the outermost loop that can hold it.

A back end's kernel defines what these lines use: for each operand `array3`, its `length3` and the first offset `at3`;
for each loop `extent0` and `step0_3`, unless they are known; and each `word0`. The lines set `failed`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from opsem.compiler.bodies import STATE, TARGET, Body
from opsem.compiler.scalars import combined, narrowed, neutral, widened
from opsem.compiler.steps import Mode


class For(NamedTuple):
    """One loop. Where a number is None, the kernel is told it when it runs."""

    steps: tuple[int | None, ...]
    is_over: bool = False
    extent: int | None = None
    stops: bool = False
    """Whether it ends at the body's `stop`."""
    hints: str = "unroll.disable"
    """For LLVM's vectoriser."""
    block: int = 0
    """If it is not 0, the loop goes so many points at a time, and its last block steps back to fit."""


class Variant(NamedTuple):
    """All that the code of a kernel depends on."""

    body: Body
    loops: tuple[For, ...]
    """From the innermost outwards."""
    checked: frozenset[int]
    """The operands whose offset may leave their array. A read there gives 0, and a write is dropped."""
    resumes: bool
    """Whether a total starts from what the target holds."""


def under(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header}:", *[f"    {line}" for line in lines]]


def written(variant: Variant) -> list[str]:
    return ["failed = False", *_Loops(variant).inside(len(variant.loops))]


class _Loops:
    """Depth k is the inside of loop k, and so depth 0 is the innermost."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.body, self.loops = variant, variant.body, variant.loops
        kept = [depth for depth, loop in enumerate(self.loops) if not loop.is_over]
        self.total_depth = min(kept, default=len(self.loops))
        """The loops further in add to a total in a register."""

    def _depth(self, operands: Iterable[int], least: int = 0) -> int:
        """Of the innermost loop that moves any of them."""
        for depth, loop in enumerate(self.loops[least:], least):
            if any(operand == STATE or loop.steps[operand] != 0 for operand in operands):
                return depth
        return len(self.loops)

    def _at(self, operand: int, depth: int) -> str:
        depth = self._depth([operand], depth)
        return f"at{operand}" if depth == len(self.loops) else f"at{depth}_{operand}"

    def _step(self, depth: int, operand: int) -> str:
        step = self.loops[depth].steps[operand]
        return f"step{depth}_{operand}" if step is None else str(step)

    def _place(self, operand: int, depth: int) -> str:
        shift = self.body.operands[operand].shift
        return f"moved({self._at(operand, depth)}, {shift}, 1)" if shift else self._at(operand, depth)

    def _load(self, operand: int, place: str) -> str:
        if operand not in self.variant.checked:
            return f"array{operand}[{place}]"
        return f"(array{operand}[{place}] if U({place}) < length{operand} else {self.body.operands[operand].type}(0))"

    def _held(self, place: str) -> str:
        return widened(self._load(TARGET, place), self.body.dtype, self.body.kind)

    def _store(self, value: str, depth: int) -> str:
        place = self._place(TARGET, depth)
        line = f"array{TARGET}[{place}] = {narrowed(value, self.body.kind, self.body.dtype)}"
        return f"if U({place}) < length{TARGET}: {line}" if TARGET in self.variant.checked else line

    def inside(self, depth: int) -> list[str]:
        body = self.body
        lines = []
        for name, expression, operands, operand in body.statements:
            if self._depth(operands) == depth:
                load = self._load(operand, self._place(operand, depth))
                lines.append(f"{name} = {expression.format(at=self._at(operand, depth), load=load)}")
        inner = self._loop(depth - 1) if depth else self._action()
        if body.mode is Mode.UPDATE and body.guard and self._depth(body.depends_on(body.guard)) == depth:
            inner = under(f"if {body.guard}", inner)
        if body.mode not in (Mode.FOLD, Mode.SCAN) or depth != self.total_depth:
            return lines + inner
        last = [self._store("total", depth)] if body.mode is Mode.FOLD else []
        return [f"total = {self._first_total(depth)}", *lines, *inner, *last]

    def _first_total(self, depth: int) -> str:
        body, place = self.body, self._place(TARGET, depth)
        first = self._held(place) if self.variant.resumes else neutral(body.combine, body.kind)
        outer = [k for k, loop in enumerate(self.loops) if loop.is_over and k >= depth]
        if body.mode is Mode.SCAN and outer:  # it goes on from the row before
            return f"{self._held(f'moved({place}, -1, {self._step(outer[0], TARGET)})')} if i{outer[0]} else {first}"
        return first

    def _loop(self, depth: int) -> list[str]:
        loop = self.loops[depth]
        extent = f"extent{depth}" if loop.extent is None else loop.extent
        moves = [
            f"at{depth}_{operand} = moved({self._at(operand, depth + 1)}, i{depth}, {self._step(depth, operand)})"
            for operand, step in enumerate(loop.steps)
            if step != 0
        ]
        hints = [f"hint({loop.hints!r})"] if loop.hints else []
        end = f"min({extent}, {self.body.stop})" if loop.stops else extent
        lines = [*moves, *self.inside(depth), *hints]
        if not loop.block:
            return under(f"for i{depth} in range({end})", lines)
        lanes = under(f"for lane in range({loop.block})", [f"i{depth} = first + lane", *lines])
        lines = [f"first = min(block, {end} - {loop.block})", *lanes, "hint('unroll.disable')"]
        return under(f"for block in range(0, {end}, {loop.block})", lines)

    def _action(self) -> list[str]:
        body, value = self.body, self.body.value
        if body.mode is Mode.CHECK:
            return [f"failed = failed | (not {value})"]
        if not body.combine:
            return [self._store(value, 0)]
        if body.mode is Mode.UPDATE:
            return [self._store(combined(body.combine, body.kind, self._held(self._place(TARGET, 0)), value), 0)]
        if body.combine == "RECURSE":
            lines = [f"total = select({body.guard or True}, {value}, total)"]
        else:
            term = f"select({body.guard}, {value}, {neutral(body.combine, body.kind)})" if body.guard else value
            lines = [f"term = {term}", f"total = {combined(body.combine, body.kind, 'total', 'term')}"]
        return [*lines, self._store("total", 0)] if body.mode is Mode.SCAN else lines
