"""A kernel's IR made ready to run: a step for each operation, and the launch that takes its programs through them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from opsem.differential.dtypes import limits
from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.flow import ATOMICS, IGNORED, Flow
from opsem.frontends.triton.ir import Block, Op, Value
from opsem.frontends.triton.running import accesses, arithmetic, programs, shaping
from opsem.frontends.triton.running.accesses import Launch
from opsem.frontends.triton.running.memory import Memory
from opsem.frontends.triton.running.programs import Batch, Plan, Step
from opsem.frontends.triton.running.tiles import Array, Tile, dtype_of, select, undefined_in

_LANES = 1 << 16
"""A batch has as many programs as keep its largest tile this small, and so in the processor's cache."""
_REVERSED_BATCHES = 4
_DIVISIONS = frozenset({"arith.divsi", "arith.divui", "arith.remsi", "arith.remui"})
_MAY_WRAP = frozenset({"arith.addi", "arith.subi", "arith.muli", "arith.shli", "arith.trunci"})
_ABSORBING = {"arith.andi": 0, "arith.muli": 0, "arith.ori": -1}
"""With this for one operand, the other need not have a value."""
_SPELLINGS = {"tt.elementwise_inline_asm": "inline assembly"}


class Kernel:
    def __init__(self, function: Op, access_rules: Mapping[str, Step] = accesses.RULES) -> None:
        self._access_rules = access_rules
        self.name, self._entry, self.flow = function.text("sym_name"), function.body(), Flow(function)
        blocks = [block for op in [function, *self.flow.ops] for region in op.regions for block in region]
        self._plan: Plan = {block: self._steps(block) for block in blocks}
        widest = max([math.prod(value.type.shape) for op in self.flow.ops for value in op.results], default=1)
        # Programs in step with each other would all wait for the one that holds a lock, and it for them.
        self._batch = 1 if self.flow.polls else max(1, _LANES // widest)
        self.has_atomics = any(op.name in ATOMICS for op in self.flow.ops)

    def launch(
        self, arguments: Sequence[tuple[str, Any]], grid: Sequence[int], memory: Memory, is_reversed: bool
    ) -> Launch:
        launch = Launch(self.name, self.flow, arguments, grid, memory, is_reversed)
        ranges = self._batches(math.prod(grid), is_reversed)
        self.run(launch, arguments, (np.arange(start + 1, end + 1, dtype=np.int32) for start, end in ranges))
        return launch

    def run(self, launch: Launch, arguments: Sequence[tuple[str, Any]], batches: Iterable[Array]) -> None:
        tiles = [_passed(value, own) for (_, value), own in zip(arguments, self._entry.arguments, strict=True)]
        with np.errstate(all="ignore"):
            for numbers in batches:
                launch.is_synchronised = False
                Batch(self._plan, launch, numbers, {}).run(self._entry, tiles)

    @cached_property
    def unit(self) -> float:
        """Of rounding, in the coarsest float format that it uses."""
        dtypes = {dtype_of(value.type) for op in self.flow.ops for value in op.results if value.type.is_float}
        is_tf32 = any(op.name == "tt.dot" and op.properties.get("inputPrecision") in ("0", "3") for op in self.flow.ops)
        return max([float(limits(dtype).eps) / 2 for dtype in dtypes] + [2.0**-10 * is_tf32])

    def _batches(self, count: int, is_reversed: bool) -> list[tuple[int, int]]:
        if not is_reversed:
            return [*pairwise([*range(0, count, self._batch), count])]
        # In step, one line's atomics all come before the next line's. So the first program here starts when all the
        # others have ended, as it may on a GPU.
        size = min(self._batch, math.ceil(count / _REVERSED_BATCHES))
        return [*pairwise([0, *range(1, count, size), count])][::-1]

    def _steps(self, block: Block) -> list[tuple[Op, Step, list[Value]]]:
        """A value is dropped after its last use, unless a block that this one branches to may need it."""
        last = {value: op for op in block.ops for value in op.results}
        for op in block.ops:
            last |= {value: op for user in [op, *op.walk()] for value in user.operands if value in last}
        dead: dict[Op, list[Value]] = {op: [] for op in block.ops}
        for value, op in last.items() if not block.ops[-1].successors else ():
            dead[op].append(value)
        return [(op, self._step_or_refusal(op), dead[op]) for op in block.ops]

    def _step_or_refusal(self, op: Op) -> Step:
        """What is not modelled matters only if it is reached."""
        try:
            return self._step(op)
        except Unsupported as error:
            return partial(_refuse, f"{error} (at {op.location})")

    def _step(self, op: Op) -> Step:
        name = op.name
        for value in op.results:
            dtype_of(value.type)
        if name in ("arith.constant", "tt.make_range", "ub.poison"):
            tile = _fixed(op)
            return lambda _: tile
        if function := arithmetic.function_of(op):
            return self._elementwise(op, function)
        if name == "tt.reduce" and (combine := _simple_combiner(op)):
            return partial(_reduce_at_once, op, combine)
        if name in programs.RULES:
            return partial(programs.RULES[name], op)
        if name in shaping.RULES:
            return lambda _, *tiles: shaping.RULES[name](op, *tiles)
        if name in self._access_rules:
            return lambda batch, *tiles: self._access_rules[name](batch.launch, batch.programs, op, *tiles)
        if name in IGNORED:
            return lambda *_: ()
        if name in _OTHERS:
            return partial(_OTHERS[name], op)
        raise Unsupported(_SPELLINGS.get(name, f"the operation {name}"))

    def _elementwise(self, op: Op, function: arithmetic.Function) -> Step:
        def plain(_: Batch, *tiles: Tile) -> Tile:
            data = function(*[tile.data for tile in tiles])
            for tile in tiles:
                if tile.undefined is not None:
                    return Tile(data, _undefined_after(op, tiles))
            return Tile(data)

        if op.name in _DIVISIONS:
            return partial(_divide, op, plain)
        if op.name in _MAY_WRAP and op.type.element == "i32" and op.results[0] in self.flow.offsets:
            return partial(_watch_for_a_wrap, op, plain, np.asarray if op.name == "arith.trunci" else function)
        return plain


def _passed(value: Any, parameter: Value) -> Tile:
    number = value.data_ptr() if isinstance(value, torch.Tensor) else value
    return Tile(np.array([number]).astype(dtype_of(parameter.type)))


def _refuse(what: str, *_: Any) -> None:
    raise Unsupported(what)


def _fixed(op: Op) -> Tile:
    if op.name == "arith.constant":
        return Tile(arithmetic.constant(op))
    if op.name == "tt.make_range":
        return Tile(np.arange(op.number("start"), op.number("end"), dtype=np.int32)[None])
    return Tile(np.zeros((1,) * (1 + len(op.type.shape)), dtype_of(op.type)))  # the compiler's own, and never read


def _undefined_after(op: Op, tiles: Sequence[Tile]) -> Array | None:
    marks = undefined_in(tiles)
    if marks is None or op.name not in _ABSORBING:
        return marks
    for tile in tiles:
        decides = tile.data == np.array(_ABSORBING[op.name]).astype(tile.data.dtype)
        marks = marks * ~(decides if tile.undefined is None else decides & (tile.undefined == 0))
    return marks if marks.any() else None


def _divide(op: Op, plain: Step, batch: Batch, dividend: Tile, divisor: Tile) -> Tile:
    result: Tile = plain(batch, dividend, divisor)
    if divisor.data.all():
        return result
    reason = batch.launch.memory.reason(f"an integer division by zero (at {op.location})")
    return Tile(result.data, undefined_in([Tile(result.data, (divisor.data == 0) * np.uint8(reason)), result]))


def _watch_for_a_wrap(op: Op, plain: Step, function: arithmetic.Function, batch: Batch, a: Tile, *b: Tile) -> Tile:
    """It may be in a lane that is masked, so it is only told if something goes wrong."""
    result: Tile = plain(batch, a, *b)
    launch = batch.launch
    true = function(a.data.astype(np.int64), *[tile.data for tile in b])
    wraps = true != result.data
    if launch.wrap is None and wraps.any():
        place = int(np.argmax(wraps))
        where = launch.lane(batch.programs[: len(wraps)], wraps.shape[1:], place)
        change = f"from {true.flat[place]} to {result.data.flat[place]}"
        launch.wrap = f"in {where} of {launch.name}, an int32 offset wraps {change} (at {op.location})"
    return result


def _simple_combiner(op: Op) -> np.ufunc | None:
    """Of a reduction that NumPy can do in one call."""
    *inner, end = op.body().ops
    if len(inner) != 1 or end.operands != inner[0].results or set(inner[0].operands) != set(op.body().arguments):
        return None
    function = arithmetic.function_of(inner[0])
    return function if isinstance(function, np.ufunc) and function is not np.subtract else None


def _reduce_at_once(op: Op, combine: np.ufunc, _: Batch, tile: Tile) -> Tile:
    axis, data = op.number("axis") + 1, shaping.whole(op, [tile])[0].data
    return Tile(combine.reduce(data, axis, data.dtype), None if tile.undefined is None else tile.undefined.max(axis))


def _program_id(op: Op, batch: Batch) -> Tile:
    grid, axis = batch.launch.grid, op.number("axis")
    ids = ((batch.programs - 1) // math.prod(grid[:axis]) % grid[axis]).astype(np.int32, copy=False)
    return Tile(ids if ids.min() < ids.max() else ids[:1])


def _assert(op: Op, batch: Batch, test: Tile) -> Sequence[Tile]:
    if not test.data.all():
        raise AssertionError(f"{op.text('message')} (tl.device_assert at {op.location})")
    return ()


_OTHERS: dict[str, Step] = {
    "tt.get_program_id": _program_id,
    "tt.get_num_programs": lambda op, batch: Tile(np.array([batch.launch.grid[op.number("axis")]], np.int32)),
    "tt.assert": _assert,
    "arith.select": lambda op, batch, *tiles: select(*tiles),
}
