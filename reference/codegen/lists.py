"""The lines for a list of tensors. What its parts share is computed once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from opsem.reference.patterns import axes_in, in_order, new_axis, read, tabulated
from opsem.spec.simplify import at, call, length, replace, rewrite
from opsem.spec.sorts import INT, REAL, tensor_of
from opsem.spec.terms import FOLDS, Kind, Term, subterms, variable

if TYPE_CHECKING:
    from opsem.reference.codegen.planner import Planner

Result = Callable[[Term], str]
Deferred = Callable[[Sequence[Term], Term], str]
"""Gives the call of a program of its own, with more variables, which is planned only if it runs."""


def parts(planner: Planner, term: Term, dtype: str, result: Result, deferred: Deferred) -> str:
    count, position = planner.value(length(term)), planner.symbol(planner.name(), INT)
    planner.write(f"room_for_parts({count})")
    results = planner.variable("[]")
    with planner.block(f"if {count} > 0", length(term)):
        part, done = at(term, position), "False"
        if part.kind is Kind.TENSOR and part.args[0].kind is Kind.LIST:
            done = _together(planner, term, dtype, deferred, results)
        with planner.block(f"if not {done}", object()):
            part = _with_tables(planner, part, position, length(term))
            planner.hoist([part], [position])
            with planner.block(f"for {position.payload} in range({count})", object()), planner.turning(position):
                planner.write(f"{results}.append({result(part)})")
    return results


def _together(planner: Planner, term: Term, dtype: str, deferred: Deferred, results: str) -> str:
    """Many small parts that differ along one axis at most are computed as one tensor, and then cut."""
    which = new_axis(length(term), ())
    sizes = at(term, which).args[0].args
    tables = [planner.value(tabulated([which], size) if axes_in(size) else size) for size in sizes]
    is_many = planner.variable(f"are_many({planner.extent(which)}, [{', '.join(tables)}], {dtype})")
    varying = [dim for dim, size in enumerate(sizes) if axes_in(size)]
    if len(varying) > 1:
        return "False"
    total, owners, places = variable("total", INT), variable("owners", tensor_of(INT)), variable("at", tensor_of(INT))
    axes = [] if varying else [which]
    for size in sizes:
        axes.append(new_axis(total if axes_in(size) else size, axes))
    with planner.block(f"if {is_many}", object()):
        if varying:
            (dim,) = varying
            index = [read(places, [axis]) if axis is axes[dim] else axis for axis in axes]
            whole = tabulated(axes, read(at(term, read(owners, [axes[dim]])), index))
            joined = f"{deferred([total, owners, places], whole)}(*laid_out({tables[dim]}))"
            planner.write(f"{results} = cut({joined}, {tables[dim]}, {dim})")
        else:
            whole = tabulated(axes, read(at(term, which), axes[1:]))
            planner.write(f"{results} = unstacked({deferred([], whole)}())")
    return is_many


def _with_tables(planner: Planner, part: Term, position: Term, count: Term) -> Term:
    """The counts and offsets of a part, as entries of tables that are made for all parts at once."""

    symbol = cache(planner.symbol)

    def tabled(term: Term) -> Term:
        def is_entry(fold: Term) -> bool:
            if fold.kind not in FOLDS or fold.sort is REAL or fold.level or position not in fold.free:
                return False
            return all(position not in axis.payload.extent.free for axis in axes_in(fold))

        changes = {}
        for fold in filter(is_entry, subterms([term], lambda each: not is_entry(each))):
            axes = in_order(axes_in(fold))
            which = new_axis(count, axes)
            table = tabulated([which, *axes], replace(fold, {position: which}))
            changes[fold] = read(symbol(planner.value(table), table.sort), [position, *axes])
        return rewrite(term, changes)

    if part.kind is not Kind.TENSOR or part.args[0].kind is not Kind.LIST:
        return tabled(part)
    axes: list[Term] = []
    for size in part.args[0].args:
        axes.append(new_axis(tabled(size), axes))
    return tabulated(axes, tabled(call(part.args[1], *axes)))
