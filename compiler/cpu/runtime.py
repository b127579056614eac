"""The functions that walk over records and call their kernels, and the counting sort. Numba compiles each at first use.

A *program* is the records of some nests. Apart from it come their number and their kernels' addresses. A *table*
has three words for each array: its lowest address, the bytes from there to its first element, and the bytes in all.
After a record's levels come its *cuts*, each of which gives a task one chunk of a level: the level, the chunk, the
divisor and the modulus that get the chunk's number from the task's, and each operand's step from one chunk to the next.
"""

import inspect
import struct
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba import prange, types
from numpy import float64, int64, uint64

from opsem.compiler.cpu import jit
from opsem.compiler.cpu.intrinsics import (
    OBJECT,
    address_of,
    call,
    keep_small,
    moved,
    pointer,
    release_gil,
    restore_gil,
    stack,
    unboxed,
    write,
)
from opsem.compiler.nests import HEADER

BY_WORKER = 0
"""As a cut's divisor: it is the worker's number that moves the operands, and no level is cut."""
STRAYS = 2
"""Nothing was run, since an operand's offset would leave its array."""
_FRAME_WORDS = 1024
"""Room for the offsets of the most operands, twice, and for the extents of any nest."""


def counted(words: list[int]) -> bytes:
    return struct.pack(f"{len(words) + 1}q", len(words), *words)


def _locate(arrays: Any, ranks_at: Any, table_at: Any) -> Any:
    """`ranks` has the number of arrays, and the rank of each."""
    keep_small()
    ranks, table = pointer(ranks_at, int64), pointer(table_at, int64)
    for k in range(ranks[0]):
        length, address, sides_at = unboxed(arrays, k)
        sides, rank, first, is_empty = pointer(sides_at, int64), ranks[k + 1], 0, False
        for axis in range(rank):
            reach = (sides[axis] - 1) * sides[rank + axis]
            first, length, is_empty = first - min(reach, 0), length + abs(reach), is_empty or sides[axis] == 0
        table[3 * k], table[3 * k + 1], table[3 * k + 2] = address - first, first, 0 if is_empty else length


def _run_task(program: Any, kernels: Any, table: Any, task: Any, worker: Any) -> Any:
    """Whether a nest failed. A kernel's frame has its operands' offsets, and then the extents."""
    keep_small()
    address, place = stack(_FRAME_WORDS), program
    frame = pointer(address, int64)
    for nest in range(pointer(kernels, int64)[0]):
        record = pointer(place, int64)
        operands, levels, own = record[0], record[2], record[3]
        first, corner = HEADER + 2 * operands + record[1], operands + levels
        for k in range(operands):
            frame[corner + k] = record[HEADER + operands + k]
        for level in range(levels):
            frame[operands + level] = record[first + level * (operands + 1)]
        cut = first + levels * (operands + 1)
        for _ in range(record[4]):
            number = worker
            if record[cut + 2] != BY_WORKER:
                number = int64(uint64(task) // uint64(record[cut + 2]) % uint64(record[cut + 3]))
                extent = operands + record[cut]
                frame[extent] = min(record[cut + 1], frame[extent] - number * record[cut + 1])
            for k in range(operands):
                frame[corner + k] = moved(frame[corner + k], number, record[cut + 4 + k])
            cut += 4 + operands
        blocks = 1
        for level in range(levels):
            blocks *= 0 if frame[operands + level] <= 0 else 1 if level < own else frame[operands + level]
        target = pointer(table, int64)[3 * max(record[HEADER], 0)]
        for block in range(blocks):
            for k in range(operands):
                frame[k] = frame[corner + k]
            rest = uint64(block)
            for level in range(own, levels):
                rest, digit = divmod(rest, uint64(frame[operands + level]))
                for k in range(operands):
                    frame[k] = moved(frame[k], digit, record[first + level * (operands + 1) + 1 + k])
            if call(pointer(kernels, int64)[nest + 1], (target, place, table, address)):
                return True
        place += 8 * cut
    return False


def _run_small(runner: Any, kernels: Any, ranks: Any, units: Any, program: Any, arrays: Any) -> Any:
    """Whether a nest failed, or STRAYS. `units` has the bytes in an element of each operand that must stay inside."""
    keep_small()
    table_at, place, unit_at = stack(3 * pointer(address_of(ranks), int64)[0]), address_of(program), address_of(units)
    _locate(arrays, address_of(ranks), table_at)
    table = pointer(table_at, int64)
    for _ in range(pointer(address_of(kernels), int64)[0]):
        record = pointer(place, int64)
        operands = record[0]
        first = HEADER + 2 * operands + record[1]
        end = first + record[2] * (operands + 1)
        for k in range(operands):
            unit_at += 8
            low = high = float64(record[HEADER + operands + k])  # which cannot wrap
            unit = pointer(unit_at, int64)[0]
            for level in range(first, end, operands + 1):
                reach = float64(record[level] - 1) * record[level + 1 + k]
                low, high, unit = low + min(reach, 0.0), high + max(reach, 0.0), unit * (record[level] > 0)
            slot = 3 * record[HEADER + k]
            if unit and (table[slot + 1] + low * unit < 0 or table[slot + 1] + (high + 1) * unit > table[slot + 2]):
                return STRAYS
        place += 8 * end
    return call(runner, (address_of(program), address_of(kernels), table_at, 0, 0))


def _run_tasks(runner: Any, program: Any, kernels: Any, tasks: Any, workers: Any, ranks: Any, arrays: Any) -> Any:
    """Whether a nest failed. Other threads may run Python meanwhile."""
    table, failed = stack(3 * pointer(address_of(ranks), int64)[0]), stack(1)
    _locate(arrays, address_of(ranks), table)
    write(failed, 0)
    state = release_gil()
    for each in prange(workers):
        worker = int64(each)
        for task in range(tasks * worker // workers, tasks * (worker + 1) // workers):
            if call(runner, (program, kernels, table, task, worker)):
                write(failed, 1)
    restore_gil(state)
    return pointer(failed, int64)[0]


def _sort(keys: Any, buckets: Any, starts: Any, order: Any, places: Any) -> Any:
    """As `steps.Sort` says. An `order` or `places` that is not wanted is empty."""
    starts[:] = 0
    for k in range(len(keys)):
        counter = min(uint64(keys[k]), uint64(buckets)) + uint64(1)
        if len(places):
            places[k] = starts[counter]
        starts[counter] += 1
    # To fill the order, each start waits one cell ahead, and runs on to become the next start.
    total = 0
    for k in range(1, len(starts)):
        total, before = total + starts[k], total
        starts[k] = before if len(order) else total
    for k in range(len(order)):
        counter = min(uint64(keys[k]), uint64(buckets)) + uint64(1)
        order[min(uint64(starts[counter]), uint64(len(order) - 1))] = k
        starts[counter] += 1


_WORD, _VECTOR = types.int64, types.int64[::1]
_SIGNATURES = {
    "locate": (OBJECT, _WORD, _WORD),
    "run_small": (_WORD, *[OBJECT] * 5),
    "run_tasks": (*[_WORD] * 5, OBJECT, OBJECT),
    "sort": (types.Array(_WORD, 1, "A", readonly=True), _WORD, _VECTOR, _VECTOR, _VECTOR),
}


@cache
def _compiled(name: str, **options: bool) -> Any:
    python = globals()[f"_{name}"]
    used = {each: globals()[each] for each in python.__code__.co_names if each in globals()}
    if "_locate" in used:
        used["_locate"] = _compiled("locate", no_cpython_wrapper=True)
    compiler = partial(numba.cfunc, _WORD(*[_WORD] * 5))
    if name in _SIGNATURES:
        compiler = partial(numba.njit, [_SIGNATURES[name]], no_cfunc_wrapper=True, **options)
    # The cache must tell when anything that it uses has changed.
    setting = options, HEADER, sha256(Path(__file__).read_bytes()).hexdigest()
    return jit.compiled(f"{inspect.getsource(python)}# {setting}\n", compiler, **used)


@cache
def entry(name: str, **options: bool) -> Any:
    """One of the functions above, without the dispatch on its arguments' types."""
    return _compiled(name, **options).get_overload(_SIGNATURES[name])


def runner() -> int:
    """The address of `_run_task`. Numba would optimise it anew in each function that called it by name."""
    return int(_compiled("run_task").address)
