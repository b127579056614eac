"""Reading a tensor, a sequence or a list of tensors. An element keeps the dtype in which it is stored."""

from collections.abc import Sequence
from typing import Any

from opsem.reference.axes import Axis, affine, axes_in, flat_position
from opsem.reference.dtypes import Array
from opsem.reference.interpreter import recursions
from opsem.reference.interpreter.scope import Scope, dim, planned
from opsem.reference.runtime.numbers import integers
from opsem.reference.runtime.tensors import Along, Parts, gather, read_apart
from opsem.spec.simplify import call
from opsem.spec.sorts import INT
from opsem.spec.terms import Kind, Term


def element(scope: Scope, term: Term) -> Any:
    tensor, index = term.args[0], term.args[1].args
    if tensor.kind is Kind.TENSOR and axes_in(tensor):
        return scope[call(tensor.args[1], *index)]
    if tensor.kind is Kind.AT:
        parts, which = scope.shared(Parts, tensor.args[:1], dtype=scope.dtype), scope[tensor.args[1]]
        if type(which) is int and 0 <= which < len(parts.parts):
            return _indexed(scope, parts.parts[which], index)
        return parts.read(which, scope.each(index))
    if position := _row_major(term):
        return gather(scope[tensor].reshape(-1), [scope[position]])
    return _indexed(scope, scope[tensor], index)


@planned
def _row_major(term: Term) -> Term | None:
    """The position that a reshape reads, which need not be taken apart into coordinates."""
    position = flat_position(term.args[0], term.args[1].args)
    return position if position and position.args and affine(position.args[0]) else None


def _indexed(scope: Scope, x: Array, index: Sequence[Term]) -> Array:
    coordinates: list[Any] = []
    for coordinate in index:
        while coordinate.kind is Kind.WHERE and type(holds := scope[coordinate.args[0]]) is bool:
            coordinate = coordinate.args[1] if holds else coordinate.args[2]
        is_axis = type(coordinate.payload) is Axis
        coordinates.append(Along(dim(coordinate), scope[coordinate.payload.extent]) if is_axis else scope[coordinate])
    found = read_apart(x, coordinates)
    return gather(x, scope.each(index)) if found is None else found


def item(scope: Scope, term: Term) -> Any:
    seq, position = term.args[0], scope[term.args[1]]
    if seq.kind is Kind.RECURSE:
        return recursions.item(scope, seq, position)
    if seq.kind is Kind.SHAPE and seq.args[0].kind is Kind.AT:
        parts, which = seq.args[0].args
        return scope.shared(Parts, [parts], dtype=scope.dtype).size(scope[which], position)
    items = scope[seq]
    if term.sort is not INT:
        return gather(items, [position])
    if type(position) is int:
        return items[position] if 0 <= position < len(items) else 0
    return gather(integers(items), [position])


def length(scope: Scope, term: Term) -> Any:
    (seq,) = term.args
    return recursions.final_length(scope, seq) if seq.kind is Kind.RECURSE else len(scope[seq])
