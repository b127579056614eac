"""The lines that read a tensor, a sequence or a list of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opsem.reference.codegen import recursion
from opsem.reference.codegen.source import listed
from opsem.reference.patterns import affine, axes_in, flat_position
from opsem.spec.simplify import at, call, length
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind, Term

if TYPE_CHECKING:
    from opsem.reference.codegen.planner import Planner


def _entries(planner: Planner, term: Term, tensor: str, index: Sequence[Term]) -> str:
    if axes_in(*index):
        return f"read({tensor}, {listed(map(planner.coordinate, index))}, N)"
    return f"entry_at({tensor}, {listed(planner.values(index))})" + ("" if term.sort is REAL else ".item()")


def entry(planner: Planner, term: Term) -> str:
    tensor, index = term.args[0], term.args[1].args
    if tensor.kind is Kind.TENSOR and axes_in(tensor):
        return planner.value(call(tensor.args[1], *index))
    if tensor.kind is Kind.AT:
        parts, which = planner.values(tensor.args)
        if axes_in(tensor):
            return f"read_parts({parts}, {which}, {listed(map(planner.coordinate, index))}, D, N)"
        return _entries(planner, term, f"part_at({parts}, {which}, {len(index)}, D)", index)
    if (flat := flat_position(tensor, index)) and flat.args and affine(flat.args[0]):
        return _entries(planner, term, f"{planner.value(tensor)}.reshape(-1)", [flat])
    return _entries(planner, term, planner.value(tensor), index)


def item(planner: Planner, term: Term) -> str:
    seq, position = term.args
    if seq.kind is Kind.RECURSE:
        return planner.value(at(planner.spelt_out(seq), position))
    if seq.kind is Kind.SHAPE and seq.args[0].kind is Kind.AT:
        (parts, which), dim = seq.args[0].args, planner.value(position)
        if axes_in(which):
            return _entries(planner, term, f"part_sizes({planner.value(parts)}, {dim})", [which])
        return f"part_at({planner.value(parts)}, {planner.value(which)}, {dim} + 1, D).shape[{dim}]"
    name = planner.value(seq)
    if term.sort is not INT or axes_in(position):
        return _entries(planner, term, f"integers({name})" if term.sort is INT else name, [position])
    k = planner.value(position)
    if seq.kind is Kind.SHAPE and position.kind is Kind.CONST:
        return f"{name}[{k}]"
    return f"{name}[{k}] if 0 <= {k} < len({name}) else 0"


def length_of(planner: Planner, term: Term) -> str:
    (seq,) = term.args
    if seq.kind is Kind.RECURSE:
        return planner.value(recursion.lengths(seq) or length(planner.spelt_out(seq)))
    return f"len({planner.value(seq)})"
