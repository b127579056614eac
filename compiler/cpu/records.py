"""The words that the host writes and machine code reads. Each is 64 bits.

A *form* is an affine function of a nest's axes: a byte offset into a buffer, or a plain integer. A *launch* is one
nest at known sizes: a header, its kernel's parameters, its forms, and then for each level of the nest its extent and
each form's step. A *group* is launches that run together, one task at a time. A *record* is a run of groups.
"""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache

import numpy as np

from opsem.compiler.bodies import VECTOR_BYTES
from opsem.reference.dtypes import Array

Record = IntEnum("Record", "SLOTS SCRATCH GIVES RESULTS THEN BRANCHES FETCHES IS_LONG ARRAYS GROUPS WORDS", start=0)
"""Then a `Fetched` for each of FETCHES, a `Made` and its shape for each of ARRAYS, and the groups.

Slots are the arrays that are passed, and then those that are made. The first RESULTS of those are given back. Or else
all go to the record that BRANCHES has for the fetched bytes, or failing that to the function THEN.
"""
Gives = IntEnum("Gives", "FURTHER ONE TUPLE LIST", start=0)
Fetched = IntEnum("Fetched", "SLOT OFFSET SIZE WORDS", start=0)
Made = IntEnum("Made", "ALLOCATOR DTYPE RANK WORDS", start=0)
Group = IntEnum("Group", "SIZE TASKS TASKS_OF_SLICE LAUNCHES WORDS", start=0)
Launch = IntEnum(
    "Launch",
    "SIZE KERNEL FORMS FORMS_AT LEVELS CUT CHUNK SHIFT STEP RECIPROCAL PACKED MOST_COLUMNS "
    "IS_ALONG IS_TIGHT IS_WINDOWED ALIGNS PREFETCHES STREAMS STOPS WORDS",
    start=0,
)
"""A task takes CHUNK of level CUT, which begins at SHIFT. A vector takes STEP columns, and PACKED lanes for each.

A fold IS_ALONG if its columns are terms. A launch IS_TIGHT if its rows are short, and each form is in bounds and
either plain or the same all along a row. An update IS_WINDOWED if its target is in bounds, and a vector of it lies in
a few windows. It STREAMS if its stores go round the cache.
"""
Form = IntEnum("Form", "SLOT BASE SPAN START TASK_STEP SLICE_STEP THREAD_STEP AHEAD PATTERN WORDS", start=0)
"""Tasks are counted TASKS_OF_SLICE to a slice. A form starts further on by a step for each task and each slice."""
Pattern = IntEnum("Pattern", "ACCESS WINDOWS LOW IS_APART WORDS", start=0)
"""Then each lane's offset; its place among the windows; and for each place in each window, its lane."""
Access = IntEnum("Access", "PLAIN SAME WINDOWS SCATTERED", start=0)
Pool = IntEnum("Pool", "WANTED BUSY JOB EPOCH INSIDE WORDS", start=0)
Sorting = IntEnum("Sorting", "COUNT STRIDE BUCKETS HAS_ORDER HAS_PLACES", start=0)

NULL_SLOT, SCRATCH_SLOT, FIRST_SLOT = range(3)
COLUMNS, ROWS, TERMS = range(3)
"""The levels that a kernel runs itself. The driver runs the rest."""
LEFT, RIGHT = 2, 3
"""The forms of a product's factors."""

BLOCK = 256
"""The most vectors that a kernel takes at a time."""
MOST_WINDOWS = 8
MOST_THREADS = 64
FAR_BYTES = 1 << 22
"""A buffer this large is taken to be outside the nearer caches."""


class Text(bytes):
    """A record, with the objects whose addresses it holds."""

    kept: list[object]


def step_word(parameters: int, forms: int, level: int, form: int) -> int:
    """Where in a launch a form's step along a level is."""
    return Launch.WORDS + parameters + forms * Form.WORDS + level * (forms + 1) + 1 + form


def merger_lanes(size: int) -> int:
    return min(16, 64 // size)


def is_apart(step: int, packed: int, inner_step: int) -> bool:
    """Whether no two lanes of a row can have one place."""
    return step != 0 if packed == 1 else 0 < packed * abs(inner_step) <= abs(step)


def window_width(lanes: int, size: int) -> int:
    return min(lanes, VECTOR_BYTES // size)


@lru_cache(maxsize=1 << 12)
def access(lanes: int, size: int, step: int, packed: int, inner_step: int) -> tuple[Access, int]:
    """How the lanes of a vector lie in memory, and in how many windows of neighbouring entries."""
    rows = lanes // packed
    if not (step or inner_step):
        return Access.SAME, 1
    if (step == packed * size or (rows == 1 and step >= 0)) and (inner_step == size or packed == 1):
        return Access.PLAIN, 1
    places = (abs(step) * (rows - 1) + abs(inner_step) * (packed - 1)) // size + 1
    windows = -(-places // window_width(lanes, size))
    if step % size or inner_step % size or windows > MOST_WINDOWS or places >= 1 << 8 * size:
        return Access.SCATTERED, 0
    return Access.WINDOWS, windows


@lru_cache(maxsize=1 << 12)
def pattern(lanes: int, size: int, step: int, packed: int, inner_step: int) -> tuple[Array, int]:
    """The table for a form's lanes, and its address."""
    how, windows = access(lanes, size, step, packed, inner_step)
    used = [row * step + k * inner_step for row in range(lanes // packed) for k in range(packed)]
    offsets, low = used + used[:1] * (lanes - len(used)), min(used)
    parts = [np.array([how, windows, low, is_apart(step, packed, inner_step), *offsets], np.int64)]
    if how is Access.WINDOWS:
        places = [(offset - low) // size for offset in offsets]
        owners = [lanes] * (windows * window_width(lanes, size))
        for lane in reversed(range(len(used))):  # lanes past the last column may fall on the same place
            owners[places[lane]] = lane
        parts.append(np.array(places + owners, f"u{size}"))
    table = np.frombuffer(b"".join(part.tobytes() for part in parts), np.uint8)
    return table, table.__array_interface__["data"][0]
