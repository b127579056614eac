"""Guesses at which integer tensors describe sequences that are packed end to end, mostly from the example alone."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opsem.differential.dtypes import Array
from opsem.differential.probing.probes import RAGGED, Structure, is_integers, lengths_in

DIFFERENCES = "_diff"
"""It ends the name of steps that stand for offsets or ids."""
_NAMES_OFFSETS = re.compile(r"cu_|cum|offs|ptr|start|loc|end|bound")
_NAMES_COUNTS = re.compile(r"size|count|split|per_|len")
_NAMES_INDICES = re.compile(r"index|indices|idx|(^|_)ids?$|pos|table|slot|map")

type IsIdle = Callable[[str, Any], bool]
"""Whether another value of an argument is refused or has no effect."""


def _guesses(name: str, x: Array, others: Sequence[Array], is_idle: IsIdle) -> Iterator[tuple[str, int]]:
    """What a vector may hold, and the total length, the likeliest first."""

    def is_full() -> bool:
        return not _NAMES_INDICES.search(name) and is_idle(name, np.append(x[:-1], x[-1] + 1))

    def can_trade() -> bool:
        """Whether the last may grow at another's cost. An index at the end of its table may not."""
        moved = np.append(x[:-1], x[-1] + 1)
        moved[x[:-1].argmax()] -= 1
        return bool(moved.min() < 0) or not is_idle(name, moved)

    shapes, last, total = [other.shape for other in others], int(x[-1]), int(x.sum())
    # After an axis with an element for each sequence, they are padded and not packed.
    padded = {size for shape in shapes for k, size in enumerate(shape) if len(x) in shape[:k]}
    packed = {size for shape in shapes for k, size in enumerate(shape) if len(x) not in shape[:k]}
    is_named = bool(_NAMES_OFFSETS.search(name)) and not name.endswith(DIFFERENCES)
    # Sorted ids also rise from 0, but as offsets they would leave most sequences empty.
    is_likely = is_named or (2 * last >= len(x) and bool((x != np.arange(len(x))).any()))
    is_sorted = is_likely and bool((np.diff(x) >= 0).all())
    if is_sorted and x[0] == 0 and any(last in shape for shape in shapes):
        yield "offsets", last
    if len(x) == 1:  # one number equals some size too easily, and any axis of 1 may count it
        is_rows = any(other.shape[:1] == (last,) and not is_integers(other) for other in others)
        if is_rows and (is_named or (_NAMES_COUNTS.search(name) and is_idle(name, x - 1))):
            yield "ends" if is_named else "counts", last
        return
    if is_sorted and last in packed and (is_named or is_full()):
        yield "ends", last
    if total in packed:
        is_counted = bool(_NAMES_COUNTS.search(name))
        if (is_counted and total not in padded) or ((is_counted or (total != len(x) and can_trade())) and is_full()):
            yield "counts", total
    if is_sorted and x[0] == 0 and is_named:
        firsts = [shape[0] for shape in shapes if shape and shape[0] > last]
        integral = [len(other) for other in others if is_integers(other) and other.ndim == 1 and len(other) in firsts]
        if firsts:
            yield "starts", min(integral or firsts)
    if any(shape[-1:] == (2 * total,) for shape in shapes) and is_full():
        yield "counts", total  # the sections of a width that is made of pairs


def ragged(
    example: Mapping[str, Any], numbers: Sequence[str], is_idle: IsIdle, unfit: Collection[tuple[str, str]]
) -> tuple[dict[str, Structure], dict[str, int]]:
    """The tensors that describe packed sequences, with their totals, and the Python integers that give the longest.

    `unfit` has the names and kinds of guesses that have turned out wrong.
    """
    tensors = {name: x for name, x in example.items() if type(x) is np.ndarray}
    vectors = {name: x.astype(np.int64) for name, x in tensors.items() if is_integers(x) and x.ndim == 1}
    found, totals = {}, {}
    for name, x in vectors.items():
        others = [other for key, other in tensors.items() if key != name]
        for kind, total in _guesses(name, x, others, is_idle) if x.min() >= 0 and x.any() else ():
            if (name, kind) not in unfit:
                found[name], totals[name] = Structure(kind), total
                break
    lengths = {name: lengths_in(vectors[name], found[name].kind, totals[name]) for name in found}
    for first, name in itertools.combinations(sorted(found, key=lambda name: RAGGED.index(found[name].kind)), 2):
        a, b = lengths[first], lengths[name]
        may_be_longer = found[first].kind == found[name].kind == "offsets"
        if len(a) == len(b) and not found[name].follows and (b >= a if may_be_longer else b == a).all():
            found[name].follows, found[name].is_longer = first, bool((b > a).any())
    longest = {name: int(lengths.get(name, x).max()) for name, x in vectors.items()}
    sizes = {size for x in tensors.values() for size in x.shape}
    for name in [name for name in numbers if "max" in name and (totals or example[name] not in sizes)]:
        is_possible = "pos" not in name and (name, "longest") not in unfit
        if fitting := [key for key in longest if longest[key] <= example[name] and is_possible]:
            closest = max(fitting, key=lambda key: (longest[key], key.rpartition("_")[2] in name.split("_")))
            is_exact = example[name] == longest[closest] and "len" in name
            if is_exact or is_idle(name, longest[closest] - 1):  # otherwise it cuts the sequences short
                found[name] = Structure("longest", follows=closest)
    return found, totals
