"""What each storage of a launcher holds, from one event to the next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from opsem.frontends.torch.rules import applied_rule, rule_for, values
from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.proving.cells import located
from opsem.frontends.triton.proving.events import Operation, View, views_in
from opsem.frontends.triton.proving.proving import Prover
from opsem.frontends.triton.proving.symbols import offset_of, symbol, total
from opsem.proofs.core.facts import conjunction
from opsem.spec import Expr, Operator
from opsem.spec.expr import lift
from opsem.spec.simplify import inside, minus, simplify
from opsem.spec.simplify import replace as substituted
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Term
from opsem.spec.traces import Recorder, Trace, recording

type Index = Sequence[Term]

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_FILLS = {"zero": 0, "zeros": 0, "ones": 1}
_OVERWRITES = ("zero_", "fill_", "copy_")


def _always(_: Index) -> Term:
    return TRUE


def unknown(what: str, _: Index) -> Term:
    raise Unsupported(what)


@dataclass(frozen=True)
class Contents:
    owner: View
    """The tensor that it was made as."""
    element: Callable[[Index], Term]
    """Raises Unsupported if that is not known."""
    is_written: Callable[[Index], Term] = _always
    """A condition under which the element has been."""

    @property
    def is_whole(self) -> bool:
        return self.is_written is _always


def any_index(view: View) -> tuple[list[Term], list[Term]]:
    """Variables for an index, and the facts that it is one of the view's."""
    index = [ZERO if size is ONE else symbol(f"i{axis}") for axis, size in enumerate(view.sizes)]
    return index, [*map(inside, index, view.sizes, strict=True)]


def at_index(term: Term, generic: Index, index: Index) -> Term:
    """`generic` is what `any_index` gave."""
    return substituted(term, {own: value for own, value in zip(generic, index, strict=True) if own is not ZERO})


def owners_index(view: View, owner: View, prover: Prover) -> Callable[[Index], Index]:
    """From an index of the view to that of the same element in the storage's owner."""
    if view == owner:
        return lambda index: index
    generic, facts = any_index(view)
    offset = total([minus(view.offset, owner.offset), offset_of(generic, view.strides)])
    place = located(offset, owner, facts, prover) if view.dtype is owner.dtype else None
    if place is None:
        raise Unsupported("a view whose elements could not be matched with its tensor's")
    found = place.element
    return lambda index: [at_index(own, generic, index) for own in found]


def element_of(view: View, storages: Mapping[int, Contents], prover: Prover) -> Callable[[Index], Term]:
    contents = storages[view.storage]
    return lambda index: contents.element(owners_index(view, contents.owner, prover)(index))


def reads_of(operation: Operation, storages: Mapping[int, Contents]) -> list[View]:
    """The views whose elements it needs, and not only their shapes."""
    name, given = operation.name, views_in((operation.args, operation.options))
    is_view = views_in(operation.result) and all(view.storage in storages for view in views_in(operation.result))
    if (is_view and not operation.written()) or name.endswith("_like") or name.startswith(("new_", "sym_", "is_")):
        return []
    overwritten = given[:1] if name in _OVERWRITES else views_in(operation.options.get("out"))
    return [view for view in given if not any(view is other for other in overwritten)]


def changes_of(operation: Operation, storages: Mapping[int, Contents], prover: Prover) -> dict[int, Contents]:
    """The storages that it makes or writes to."""
    name, changes = operation.name, {}
    computed = partial(_computed, operation, dict(storages), prover)
    for view in operation.written():
        old = storages[view.storage]
        if view == old.owner and torch.Tag.inplace_view not in operation.function.tags:
            changes[view.storage] = Contents(view, computed)
        elif torch.Tag.inplace_view not in operation.function.tags:
            changes[view.storage] = replace(old, element=partial(unknown, f"PyTorch's {name} on a part of a tensor"))
    for view in views_in(operation.result):
        if view.storage not in storages and name in _ALLOCATIONS:
            changes[view.storage] = Contents(
                view, partial(unknown, "an element that is never written"), lambda _: FALSE
            )
        elif view.storage not in storages:
            changes.setdefault(view.storage, Contents(view, computed))
    return changes


def _computed(operation: Operation, storages: Mapping[int, Contents], prover: Prover, index: Index) -> Term:
    """By the rules with which a reference is imported."""
    results, plain = views_in(operation.result), operation.name.rstrip("_").removeprefix("new_").removesuffix("_like")
    refusal = Unsupported(f"PyTorch's {operation.name} in a launcher")
    if len(results) != 1:
        raise refusal
    sort = values.sort_of(results[0].dtype)
    if plain in _FILLS:
        return simplify(values.converted(_FILLS[plain], sort).term)

    def given(value: Any) -> Any:
        if not isinstance(value, View):
            return Expr(value) if isinstance(value, Term) else value
        element = element_of(value, storages, prover)
        return values.Value(_numbers(value.sizes), lambda point: Expr(element([simplify(lift(k)) for k in point])))

    shape, trace = _numbers(results[0].sizes), Trace(Operator(_computed), {}, ())
    out = values.Result(shape, results[0].dtype, [shape], frozenset(), {})
    rule = rule_for(f"aten.{operation.name.rstrip('_')}.{operation.function._overloadname}")
    if rule is None:
        raise refusal
    try:
        with recording(Recorder(trace, trace.requirements)):
            value = applied_rule(rule, operation.function, out, *tree_map(given, (operation.args, operation.options)))
            term = simplify(value.to(sort)[[*map(Expr, index)]].term)
    except values.Unsupported, KeyError:
        raise refusal from None
    is_exact = results[0].dtype.itemsize >= (2 if results[0].dtype.is_floating_point else 4) or plain == "clone"
    if not is_exact or not prover.shows((), conjunction(simplify(r.condition) for r in trace.requirements)):
        raise refusal
    return term


def _numbers(sizes: Sequence[Term]) -> list[Any]:
    return [values.tidy(Expr(size)) for size in sizes]
