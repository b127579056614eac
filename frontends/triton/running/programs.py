"""Programs run in batches, in step with each other. Where they part ways, the batch is split and joined again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opsem.frontends.triton.findings import Finding, Unsupported
from opsem.frontends.triton.ir import Block, Op, Value
from opsem.frontends.triton.running.accesses import Launch
from opsem.frontends.triton.running.shaping import whole
from opsem.frontends.triton.running.tiles import Array, Tile, jointly, unsigned

type Step = Callable[..., Any]
"""From a batch and the operands, to a tile for the one result or a sequence of them."""
type Plan = dict[Block, list[tuple[Op, Step, list[Value]]]]
"""Each operation of each block, with its step and the values that nothing needs after it."""

_MOST_POLLS = 200
"""A loop that has waited this often with nothing changing waits for a program that has not started."""


class Batch:
    def __init__(self, plan: Plan, launch: Launch, programs: Array, values: dict[Value, Tile]) -> None:
        self.plan, self.launch, self.programs, self.values = plan, launch, programs, values

    def run(self, block: Block, arguments: Sequence[Tile]) -> Sequence[Tile]:
        """Returns what the block's last operation hands on."""
        values, results = self.values, ()
        values.update(zip(block.arguments, arguments, strict=True))
        for op, step, dead in self.plan[block]:
            results = step(self, *[values[operand] for operand in op.operands])
            if type(results) is Tile:
                values[op.results[0]] = results
            else:
                values.update(zip(op.results, results, strict=False))
            for value in dead:
                del values[value]
        return results

    def part(self, programs: Array, needed: Sequence[Value] | None = None) -> Batch:
        values = {value: self.values[value].of(programs) for value in (self.values if needed is None else needed)}
        return Batch(self.plan, self.launch, self.programs[programs], values)

    def decides(self, op: Op, test: Tile) -> Array:
        self.launch.require_defined(op, self.programs, "a branch or a loop's end", test.undefined)
        return test.data


def _joined(parts: Sequence[tuple[Array, Sequence[Tile]]]) -> list[Tile]:
    """Each part has the places of its programs in the batch, and their results."""
    places = [own for own, _ in parts]
    order = np.argsort(np.concatenate(places))

    def join(*arrays: Array) -> Array:
        lanes = np.broadcast_shapes(*[array.shape[1:] for array in arrays])
        whole = [np.broadcast_to(array, (len(own), *lanes)) for own, array in zip(places, arrays, strict=True)]
        return np.concatenate(whole)[order]

    return [jointly(join, tiles) for tiles in zip(*[tiles for _, tiles in parts], strict=True)]


def _either(batch: Batch, test: Array, ways: Sequence[tuple[Block | None, Sequence[Tile]]]) -> Sequence[Tile]:
    """The first way where the test holds, and the second elsewhere. Each is a block, and its arguments."""
    if test.all() or not test.any():
        block, arguments = ways[0] if test[0] else ways[1]
        return batch.run(block, arguments) if block else ()
    parts = []
    for (block, arguments), places in zip(ways, (np.flatnonzero(test), np.flatnonzero(~test)), strict=True):
        parts.append((places, batch.part(places).run(block, [tile.of(places) for tile in arguments]) if block else ()))
    return _joined(parts)


def _if(op: Op, batch: Batch, test: Tile) -> Sequence[Tile]:
    return _either(batch, batch.decides(op, test), [(region[0] if region else None, ()) for region in op.regions])


def _branch(op: Op, batch: Batch, *tiles: Tile) -> Sequence[Tile]:
    """What follows is run to the function's end: Triton makes no loops of branches."""
    if len(op.successors) == 1:
        return batch.run(op.successors[0], tiles)
    passed = [[batch.values[value] for value in values] for values in op.passed_to_successors()]
    return _either(batch, batch.decides(op, tiles[0]), [*zip(op.successors, passed, strict=True)])


def _repeat(op: Op, batch: Batch, carried: Sequence[Tile], test: Step, body: Step) -> Sequence[Tile]:
    """`test` gives whether to go on, and then what `body` is given, or else what the loop ends with."""
    places = np.arange(len(batch.programs))
    finished: list[tuple[Array, Sequence[Tile]]] = []
    while True:
        verdict, *carried = test(batch, carried)
        goes_on = batch.decides(op, verdict)
        if not goes_on.all():
            if not goes_on.any():
                return _joined([*finished, (places, carried)]) if finished else carried
            finished.append((places[~goes_on], [tile.of(~goes_on) for tile in carried]))
            batch, places, carried = batch.part(goes_on), places[goes_on], [tile.of(goes_on) for tile in carried]
        carried = body(batch, carried)


def _for(op: Op, batch: Batch, *tiles: Tile) -> Sequence[Tile]:
    for tile in tiles[:3]:
        batch.decides(op, tile)
    read = unsigned if "unsignedCmp" in op.properties else np.asarray
    if ((tiles[2].data <= 0) & (tiles[0].data < tiles[1].data)).any():
        raise Finding(
            "endless loop", f"a loop of {batch.launch.name} has a step that is not positive (at {op.location})"
        )

    def test(_: Batch, state: Sequence[Tile]) -> Sequence[Tile]:
        return Tile(read(state[0].data) < read(state[1].data)), *state

    def body(batch: Batch, state: Sequence[Tile]) -> Sequence[Tile]:
        counter, stop, step, *carried = state
        return Tile(counter.data + step.data), stop, step, *batch.run(op.body(), [counter, *carried])

    return _repeat(op, batch, tiles, test, body)[3:]


def _while(op: Op, batch: Batch, *tiles: Tile) -> Sequence[Tile]:
    is_polling, idle = not batch.launch.flow.polls.isdisjoint(op.walk()), 0

    def body(batch: Batch, state: Sequence[Tile]) -> Sequence[Tile]:
        nonlocal idle, tiles
        last, tiles = tiles, tuple(batch.run(op.body(1), state))
        if is_polling:
            idle = idle + 1 if all(np.array_equal(a.data, b.data) for a, b in zip(last, tiles, strict=True)) else 0
            if idle > _MOST_POLLS:
                raise Unsupported(f"a wait for a program that has not run yet (at {op.location})")
        return tiles

    return _repeat(op, batch, tiles, lambda batch, state: batch.run(op.body(0), state), body)


def _lane_by_lane(op: Op, batch: Batch, tiles: Sequence[Tile]) -> list[Tile]:
    """A region of scalars on tiles of one shape: each lane is run as if it were a program."""
    shape = tiles[0].data.shape
    inner = [*op.walk()]
    outer = [value for each in inner for value in each.operands if value in batch.values]
    if any(len(batch.values[value].data) > 1 for value in outer):
        shape = (len(batch.programs), *shape[1:])
    lanes = batch.part(np.repeat(np.arange(shape[0]), math.prod(shape[1:])), outer)
    results = lanes.run(op.body(), [tile.spread(shape).map(np.ravel) for tile in tiles])
    return [tile.spread((math.prod(shape),)).map(lambda array: array.reshape(shape)) for tile in results]


def _lanes(tiles: Sequence[Tile], chosen: slice) -> list[Tile]:
    return [tile.map(lambda array: array[..., chosen]) for tile in tiles]


def _with_axis_last(op: Op, tiles: Sequence[Tile]) -> list[Tile]:
    return [tile.map(lambda array: np.moveaxis(array, op.number("axis") + 1, -1)) for tile in whole(op, tiles)]


def _reduce(op: Op, batch: Batch, *tiles: Tile) -> Sequence[Tile]:
    """As a tree of neighbours. An axis always has a power of two of lanes."""
    parts = _with_axis_last(op, tiles)
    while parts[0].data.shape[-1] > 1:
        parts = _lane_by_lane(op, batch, _lanes(parts, np.s_[::2]) + _lanes(parts, np.s_[1::2]))
    return [tile.map(lambda array: array[..., 0]) for tile in parts]


def _scan(op: Op, batch: Batch, *tiles: Tile) -> Sequence[Tile]:
    """Each round combines a lane with the one that is twice as far before it as in the last."""
    direction = np.s_[::-1] if op.properties["reverse"] == "true" else np.s_[:]
    parts, distance = _lanes(_with_axis_last(op, tiles), direction), 1
    while distance < parts[0].data.shape[-1]:
        tails = _lane_by_lane(op, batch, _lanes(parts, np.s_[:-distance]) + _lanes(parts, np.s_[distance:]))
        heads = [tile.spread((*tails[0].data.shape[:-1], distance)) for tile in _lanes(parts, np.s_[:distance])]
        parts = [jointly(lambda *both: np.concatenate(both, -1), pair) for pair in zip(heads, tails, strict=True)]
        distance *= 2
    return [tile.map(lambda array: np.moveaxis(array, -1, op.number("axis") + 1)) for tile in _lanes(parts, direction)]


def _map(op: Op, batch: Batch, *tiles: Tile) -> Sequence[Tile]:
    if op.number("pack") != 1:
        raise Unsupported(f"tl.map_elementwise on several lanes at once (at {op.location})")
    return _lane_by_lane(op, batch, whole(op, tiles))


def _hand_on(op: Op, batch: Batch, *tiles: Tile) -> Sequence[Tile]:
    return tiles


_ENDS = ("scf.yield", "scf.condition", "tt.return", "tt.reduce.return", "tt.scan.return", "tt.map_elementwise.return")
RULES: dict[str, Callable[..., Sequence[Tile]]] = {
    "scf.if": _if,
    "scf.for": _for,
    "scf.while": _while,
    "cf.br": _branch,
    "cf.cond_br": _branch,
    "tt.call": lambda op, batch, *tiles: batch.run(op.body(), tiles),
    "tt.reduce": _reduce,
    "tt.scan": _scan,
    "tt.map_elementwise": _map,
    **dict.fromkeys(_ENDS, _hand_on),
}
"""From the operation, a batch and the operands."""
