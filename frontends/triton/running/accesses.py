"""Loads, stores and atomics of one launch, each checked before it is made."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from opsem.frontends.triton.findings import Finding
from opsem.frontends.triton.flow import WRITES, Flow, mask_place
from opsem.frontends.triton.ir import Op
from opsem.frontends.triton.running import races
from opsem.frontends.triton.running.memory import Buffer, Memory, repeated
from opsem.frontends.triton.running.tiles import UNSIGNED, Array, Tile, dtype_of, select, spread, unsigned


def _as_unsigned(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda old, new: function(unsigned(old), unsigned(new)).view(old.dtype)


def _swapped(old: Array, expected: Array, new: Array) -> Array:
    return np.where(unsigned(old) == unsigned(expected), new, old)


_COMPARE_AND_SWAP, _EXCHANGE = 0, 10
_UPDATES: dict[int, Callable[..., Array]] = {
    _COMPARE_AND_SWAP: _swapped,
    1: np.bitwise_and,
    2: np.bitwise_or,
    3: np.bitwise_xor,
    4: np.add,
    5: np.add,
    6: np.maximum,
    7: np.minimum,
    8: _as_unsigned(np.maximum),
    9: _as_unsigned(np.minimum),
    _EXCHANGE: lambda old, new: new,
}
"""By Triton's number for each kind of atomic."""


class Launch:
    """The tensors and the grid of one launch, and what its programs have done so far."""

    def __init__(
        self,
        name: str,
        flow: Flow,
        arguments: Sequence[tuple[str, object]],
        grid: Sequence[int],
        memory: Memory,
        is_reversed: bool,
    ) -> None:
        self.name, self.flow, self.grid, self.memory = name, flow, grid, memory
        self.is_reversed = is_reversed
        """Whether the last program and the last lane go first."""
        self._given = {
            k: self._buffer(own, value) for k, (own, value) in enumerate(arguments) if isinstance(value, torch.Tensor)
        }
        for storage in {buffer.storage for buffer in self._given.values()}:
            storage.catch_up()
        self.targets = {op: self._buffers(places) for op, places in flow.accesses.items()}
        written = {buffer.storage for op, buffers in self.targets.items() if op.name in WRITES for buffer in buffers}
        self.contested = written if max(grid) > 1 else set()
        self.histories: dict[tuple[int, int], races.History] = {}
        self.is_synchronised = False
        """Whether the running programs have acted on a signal from others, which may order what they do next."""
        self.wrap: str | None = None
        """The first offset that has wrapped."""

    def _buffer(self, name: str, tensor: torch.Tensor) -> Buffer:
        return Buffer(name, tensor, self.memory.storage_of(tensor))

    def _buffers(self, places: list[int] | None) -> list[Buffer]:
        return self._all if places is None else [self._given[k] for k in places if k in self._given]

    @cached_property
    def _all(self) -> list[Buffer]:
        exposed = [self._buffer("a tensor whose address was taken", tensor) for tensor in self.memory.exposed]
        for buffer in exposed:
            buffer.storage.catch_up()
        return [*self._given.values(), *exposed]

    def program(self, number: int) -> str:
        """Programs count from 1, along the grid's first axis first."""
        place = np.unravel_index(number - 1, self.grid, order="F")
        return f"program {tuple(map(int, place))}"

    def lane(self, programs: Array, shape: Sequence[int], place: int) -> str:
        """`place` counts through the lanes of all of these programs."""
        which, *lane = map(int, np.unravel_index(place, (len(programs), *shape)))
        return self.program(programs[which]) + (f", lane {lane}" if lane else "")

    def require_defined(self, op: Op, programs: Array, what: str, marks: Array | None) -> None:
        if marks is not None and marks.any():
            place = int(np.argmax(marks != 0))
            where = self.lane(programs[: len(marks)], marks.shape[1:], place)
            reason = self.memory.reasons[marks.flat[place]]
            raise Finding(
                "undefined value", f"in {where} of {self.name}, {what} (at {op.location}) depends on {reason}"
            )


class _Access:
    """One operation in a batch of programs, on the lanes that its mask lets through."""

    def __init__(self, launch: Launch, programs: Array, op: Op, tiles: Sequence[Tile]) -> None:
        self.launch, self.op = launch, op
        pointer = tiles[0]
        mask = None if (place := mask_place(op)) is None else tiles[place]
        self.size = dtype_of(op.operands[0].type._replace(is_pointer=False)).itemsize
        self.buffers = launch.targets[op]
        if mask is not None:
            launch.require_defined(op, programs, "a mask", mask.undefined)
        self.mask = None if mask is None or mask.data.all() else mask.data
        if pointer.undefined is not None:
            marks = pointer.undefined if self.mask is None else pointer.undefined * self.mask
            launch.require_defined(op, programs, "an address", marks)
        is_alike = len(pointer.data) == 1 and (self.mask is None or len(self.mask) == 1)
        if is_alike and op.name == "tt.load" and not any(buffer.storage in launch.contested for buffer in self.buffers):
            programs = programs[:1]  # one reads for all
        self.programs, self.shape = programs, (len(programs), *op.operands[0].type.shape)
        if self.mask is not None:
            self.mask = np.ascontiguousarray(spread(self.mask, self.shape))
        self.addresses = self.active(pointer.data)

    def active(self, array: Array) -> Array:
        """The lanes that the mask lets through, in a row."""
        full = spread(array, self.shape)
        return full.reshape(-1) if self.mask is None else full[self.mask]

    def placed(self, active: Array, others: Array | int) -> Array:
        """The inverse of `active`."""
        if self.mask is None:
            return active.reshape(self.shape)
        full = np.empty(self.shape, active.dtype)
        full[...] = others
        full[self.mask] = active
        return full

    @cached_property
    def _actors(self) -> Array:
        return self.active(self.programs.reshape(-1, *[1] * (len(self.shape) - 1)))

    def lane(self, place: int) -> str:
        """`place` counts the active lanes."""
        place = place if self.mask is None else int(np.flatnonzero(self.mask)[place])
        return f"{self.launch.lane(self.programs, self.shape[1:], place)} of {self.launch.name}"

    def parts(self, verb: str) -> Iterator[tuple[Buffer, Array | slice, Array]]:
        """Each tensor that is pointed into, with the active lanes that do so, and their cells in its storage."""
        addresses, shift = self.addresses, self.size.bit_length() - 1
        if not addresses.size:
            return
        for buffer in self.buffers:
            if buffer.holds_all(addresses, self.size):
                yield buffer, slice(None), (addresses - buffer.storage.address) >> shift
                return
        is_left, found = np.ones(len(addresses), bool), []
        for buffer in self.buffers:
            lanes = np.flatnonzero(is_left & buffer.holds(addresses, self.size))
            is_left[lanes] = False
            found.append((buffer, lanes, (addresses[lanes] - buffer.storage.address) >> shift))
        if is_left.any():
            raise self._stray(verb, int(np.argmax(is_left)))
        yield from (part for part in found if len(part[1]))

    def _stray(self, verb: str, place: int) -> Finding:
        address, where = int(self.addresses[place]), "outside every tensor"
        if self.buffers:
            nearest = min(self.buffers, key=lambda buffer: max(buffer.start - address, address - buffer.end))
            offset = (address - nearest.start) / nearest.itemsize
            how = "outside" if address % self.size == 0 else f"not aligned to {self.size} bytes, in"
            where = f"at offset {offset:.15g}, {how} {nearest}"
        message = f"{self.lane(place)} {verb} {where} (at {self.op.location})"
        if self.launch.wrap:
            return Finding("overflow", f"{self.launch.wrap}; then {message}")
        return Finding("out of bounds", message)

    def _element(self, buffer: Buffer, cell: int) -> str:
        offset = (buffer.storage.address + int(cell) * self.size - buffer.start) // buffer.itemsize
        return f"offset {offset} of {buffer.name}"

    def watch(
        self, verb: str, buffer: Buffer, lanes: Array | slice, cells: Array, matters: Array | None = None
    ) -> None:
        """Look for a race with what other programs have done, and leave a trace for those to come."""
        launch, storage = self.launch, buffer.storage
        if storage not in launch.contested:
            return
        key, actors = (storage.address, self.size), self._actors[lanes]
        history = launch.histories.get(key) or launch.histories.setdefault(
            key, races.History(len(storage.bytes) // self.size)
        )
        if not launch.is_synchronised and (found := history.conflict(verb, cells, actors, matters)):
            lane = self.lane(np.arange(len(self.addresses))[lanes][found.place])
            other = launch.program(found.other) if found.other else "another program"
            raise Finding(
                "race",
                f"{lane} {verb} {self._element(buffer, cells[found.place])} (at {self.op.location}), "
                f"which {other} {found.verb} (at {' or '.join(map(str, found.locations))})",
            )
        history.note(verb, cells, actors, self.op.location)

    def require_one_value(self, buffer: Buffer, lanes: Array | slice, cells: Array, is_lost: Array) -> None:
        """Of a store in which some lanes' values are not what their cells now hold."""
        if is_lost.any():
            loser = int(np.argmax(is_lost))
            places = np.arange(len(self.addresses))[lanes]
            winner = places[np.flatnonzero(cells == cells[loser])[-1]]
            both = f"{self.lane(places[loser])} and {self.lane(winner)}"
            raise Finding(
                "race",
                f"{both} write different values to {self._element(buffer, cells[loser])} (at {self.op.location})",
            )

    def stored_marks(self, marks: Array | None) -> Array | None:
        """The reasons of the active lanes, each of which now also says where it was stored."""
        if marks is None or not (marks := self.active(marks)).any():
            return None
        memory, place = self.launch.memory, int(np.argmax(marks != 0))
        reason = memory.reasons[marks[place]].partition(", stored by ")[0]
        memory.last_stored_undefined = f"{reason}, stored by {self.lane(place)} (at {self.op.location})"
        return np.where(marks, np.uint8(memory.reason(memory.last_stored_undefined)), marks)


def _marks_at(buffer: Buffer, size: int, cells: Array) -> Array | None:
    if buffer.storage.undefined is None:
        return None
    marks = buffer.storage.marks(size).take(cells)
    if not marks.any():
        return None
    return np.asarray(marks.view(np.uint8).reshape(-1, size).max(1))


def _joined(length: int, known: Array | None, lanes: Array | slice, more: Array | None) -> Array | None:
    if more is not None:
        known = np.zeros(length, np.uint8) if known is None else known
        known[lanes] = more
    return known


def load(launch: Launch, programs: Array, op: Op, *tiles: Tile) -> Tile:
    access, dtype = _Access(launch, programs, op, tiles), dtype_of(op.type)
    bits, marks = np.empty(len(access.addresses), UNSIGNED[access.size]), None
    launch.is_synchronised |= op in launch.flow.signals
    for buffer, lanes, cells in access.parts(races.READS):
        access.watch(races.READS, buffer, lanes, cells)
        bits[lanes] = buffer.storage.cells(access.size).take(cells)
        marks = _joined(len(bits), marks, lanes, _marks_at(buffer, access.size, cells))
    loaded = Tile(access.placed(bits.view(dtype), 0), None if marks is None else access.placed(marks, 0))
    if access.mask is None:
        return loaded
    if len(tiles) > 2:
        return loaded if _is_zero(tiles[2]) else select(tiles[1], loaded, tiles[2])
    missing = ~tiles[1].data * np.uint8(launch.memory.reason(f"a masked load with no `other` (at {op.location})"))
    return Tile(loaded.data, missing if loaded.undefined is None else np.maximum(missing, loaded.undefined))


def _is_zero(other: Tile) -> bool:
    """In every bit, as `placed` has left the masked lanes."""
    return other.undefined is None and not unsigned(other.data).any()


def _write(buffer: Buffer, size: int, cells: Array, bits: Array, marks: Array | None) -> Array:
    """Returns what was written: poison for each lane that has no value."""
    storage = buffer.storage
    if marks is not None:
        bits = np.where(marks != 0, repeated(storage.poison, size), bits)
        storage.marks(size)[cells] = repeated(marks, size)
    elif storage.undefined is not None:
        storage.marks(size)[cells] = 0
    storage.cells(size)[cells] = bits
    return bits


def store(launch: Launch, programs: Array, op: Op, *tiles: Tile) -> Sequence[Tile]:
    access = _Access(launch, programs, op, tiles)
    bits, marks = access.active(unsigned(tiles[1].data)), access.stored_marks(tiles[1].undefined)
    for buffer, lanes, cells in access.parts(races.WRITES):
        memory = buffer.storage.cells(access.size)
        old = memory.take(cells) if buffer.storage in launch.contested else None
        new = _write(buffer, access.size, cells, bits[lanes], None if marks is None else marks[lanes])
        access.require_one_value(buffer, lanes, cells, memory.take(cells) != new)
        if old is not None:
            access.watch(races.WRITES, buffer, lanes, cells, old != new)
    return ()


def _turns(cells: Array) -> list[Array]:
    """The lanes in groups that share no cell, with those of each cell in their order."""
    order = np.argsort(cells, kind="stable")
    is_first = np.diff(cells[order], prepend=-1) != 0
    places = np.arange(len(cells))
    ranks = places - np.maximum.accumulate(places * is_first)
    return np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])


def atomic(launch: Launch, programs: Array, op: Op, *tiles: Tile) -> Tile:
    access, dtype = _Access(launch, programs, op, tiles), dtype_of(op.operands[1].type)
    kind = op.number("atomic_rmw_op") if op.name == "tt.atomic_rmw" else _COMPARE_AND_SWAP
    update, given = _UPDATES[kind], tiles[1:3] if kind == _COMPARE_AND_SWAP else tiles[1:2]
    operands = [access.active(tile.data) for tile in given]
    marks = access.stored_marks(given[-1].undefined)
    olds, old_marks = np.empty(len(access.addresses), dtype), None
    for buffer, lanes, cells in access.parts(races.UPDATES):
        access.watch(races.UPDATES, buffer, lanes, cells)
        places = np.arange(len(olds))[lanes]
        if launch.is_reversed:
            places, cells = places[::-1], cells[::-1]
        memory, before = buffer.storage.cells(access.size).view(dtype), _marks_at(buffer, access.size, cells)
        old_marks = _joined(len(olds), old_marks, places, before)
        if isinstance(update, np.ufunc) and launch.flow.used.isdisjoint(op.results):
            update.at(memory, cells, operands[0][places])
        else:
            for turn in _turns(cells):
                olds[places[turn]] = old = memory[cells[turn]]
                memory[cells[turn]] = update(old, *[operand[places[turn]] for operand in operands])
        after = np.zeros(len(cells), np.uint8) if marks is None else marks[places]
        if before is not None and kind == _EXCHANGE:
            buffer.storage.marks(access.size)[cells] = 0
        elif before is not None:
            after = np.maximum(after, before)
        if len(spoilt := np.flatnonzero(after)):
            _write(buffer, access.size, cells[spoilt], unsigned(memory[cells[spoilt]]), after[spoilt])
    launch.is_synchronised |= op in launch.flow.signals
    missing = 0 if access.mask is None else launch.memory.reason(f"a masked lane of an atomic (at {op.location})")
    old_marks = np.zeros(len(olds), np.uint8) if old_marks is None and missing else old_marks
    return Tile(access.placed(olds, 0), None if old_marks is None else access.placed(old_marks, missing))


RULES: dict[str, Callable[..., Tile | Sequence[Tile]]] = {
    "tt.load": load,
    "tt.store": store,
    "tt.atomic_rmw": atomic,
    "tt.atomic_cas": atomic,
}
"""From the launch, the programs of the batch, the operation and its operands."""
