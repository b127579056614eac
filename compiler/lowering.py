"""From a definition at fixed ranks and dtypes to steps. Every fold gets a buffer over the axes that it depends on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from opsem.compiler import folds, lists
from opsem.compiler.builder import Builder, canonical, cost, has_state
from opsem.compiler.pieces import varying_parts
from opsem.compiler.steps import (
    STATE,
    Each,
    Loop,
    Lowered,
    Mode,
    NotCompiled,
    Repeat,
    Result,
    is_static,
    reads_data,
)
from opsem.reference import patterns
from opsem.reference.calls import Call
from opsem.reference.dtypes import FLOAT32, FLOAT64, FLOATS, VALUES, DType, dtype_name, follows_values
from opsem.reference.patterns import axes_in, ceiling, conjuncts, in_order, new_axis, read
from opsem.reference.quantifiers import hastened
from opsem.reference.quantifiers import miniscoped as split
from opsem.reference.ranges import Ranges
from opsem.spec.conditions import definedness
from opsem.spec.simplify import at, build, call, implies, length, minus, op, replace, rewrite, sequence, simplify
from opsem.spec.sorts import INDEX, INT, REAL
from opsem.spec.terms import FALSE, FOLDS, ONE, TRUE, ZERO, Kind, Term, bind, const, substitute, subterms, variable

_MOST_INLINED = 32
"""A stored tensor whose entries cost no more than this, once its folds are stored, is computed where it is read."""
_EXACT = Kind.READ, Kind.AT, Kind.WHERE, Kind.NEG, Kind.MAX


def lower(call: Call, dtypes: Mapping[Term, DType], is_proved: Callable[[], bool]) -> Lowered:
    """The steps for every call with these ranks, and these dtypes of its tensor arguments.

    They check each condition that depends on data. The rest is for the host, which checks the sizes.
    `is_proved` says whether the reads are in bounds for all valid arguments, and is only asked if data could decide.
    """
    functions = {given: f for given, f in zip(call.trace.variables, call.layout, strict=True) if isinstance(f, Term)}
    ranked = call.plan.ranked
    required = [part for _, term in call.plan.requirements for part in conjuncts(split(term))]
    ranges = Ranges(required)
    claims = [part for part in required if reads_data(part)]
    assumed = TRUE
    if _is_steered([*map(ranked.fix, call.plan.deciding)]):
        defined = conjuncts(split(ranked.fix(definedness(call.plan.deciding)), frozenset(required)))
        # Few reads owe their safety to a test of the values, and those that do not are for the host to check.
        stronger = {part: split(_whatever_the_values(part)) for part in defined if reads_data(part)}
        parts = dict.fromkeys(each for old, new in stronger.items() for each in conjuncts(old if new is FALSE else new))
        doubts = [*filter(reads_data, parts)]
        # A proof is over the reals, where nothing is NaN, rounds or wraps. `evaluate` only trusts the catalogue's.
        has_reals = not call.plan.is_proved and any(part.sort is REAL for part in subterms([*stronger, *claims]))
        if not doubts or functions or has_reals or not is_proved():
            claims, assumed = claims + doubts, hastened(op(Kind.AND, TRUE, *filter(is_static, parts)))
    results, claims = ([*map(ranges.named, each)] for each in (ranked.results, claims))
    work = _work(call.dtype, dtypes, results, claims)
    lowering = Lowering(ranges, dtypes, call.dtype, work)
    lowering.ranks = dict(zip(call.trace.variables, call.layout, strict=True))
    lowering.assume(assumed, "a read is only in bounds for some values")
    lowering.check(claims)
    for term, whole in zip(results, call.trace.results, strict=True):
        dtype = call.dtype if (name := dtype_name(simplify(substitute(whole, functions)))) == VALUES else np.dtype(name)
        is_list = term.sort.is_seq
        lowering.results.append(lists.result(lowering, term, dtype) if is_list else lowering.result(term, dtype))
    return Lowered(lowering.dtypes, lowering.buffers, call.dtype, work, lowering.steps, lowering.results)


def _is_steered(terms: Sequence[Term]) -> bool:
    """Whether data can reach an index, a size or a guard."""
    return any(part.sort is not REAL and part.sort.is_scalar and reads_data(part) for part in subterms(terms))


@lru_cache(maxsize=1 << 12)
def _whatever_the_values(truth: Term, is_claimed: bool = True) -> Term:
    """A truth that implies this one, and has no test of a real or a mask. If it is not claimed, one that it implies."""
    if not reads_data(truth):
        return truth
    if truth.kind in (Kind.AND, Kind.OR, Kind.NOT):
        return op(truth.kind, *[_whatever_the_values(a, is_claimed ^ (truth.kind is Kind.NOT)) for a in truth.args])
    if truth.kind is Kind.ALL:
        domain, function = truth.args
        return op(Kind.ALL, domain, bind(function.variables, _whatever_the_values(function.body, is_claimed), build))
    return const(not is_claimed) if truth.kind is Kind.READ or truth.args[0].sort is REAL else truth


def _work(dtype: DType, dtypes: Mapping[Term, DType], results: Sequence[Term], claims: Sequence[Term]) -> DType:
    parts = list(subterms([*results, *claims]))
    if dtype not in FLOATS:
        if any(part.sort is REAL and follows_values(part) is False for part in parts):
            raise NotCompiled("floats are computed beside values that are not floats")
        return dtype
    casts = [part for part in parts if part.kind is Kind.CAST]
    # A whole number is cut from a real that is as precise as the reference's.
    is_wide = any(part.payload == "float64" or (part.sort is INT and part.args[0].sort is REAL) for part in casts)
    # So is what a check compares, or it would pass data that the reference refuses.
    is_wide |= any(part.sort is REAL and part.kind not in _EXACT and reads_data(part) for part in subterms(claims))
    # And so is a comparison with an index, which float32 cannot hold from 2²⁴ on.
    sides = [side for part in parts if part.kind in (Kind.EQ, Kind.LT, Kind.LE) for side in part.args]
    is_wide |= any(side.kind is Kind.CAST and side.sort is REAL and side.args[0].sort is INT for side in sides)
    return FLOAT64 if is_wide or FLOAT64 in (dtype, *dtypes.values()) else FLOAT32


def axes_of(tensor: Term, beside: Sequence[Term] = ()) -> list[Term]:
    shape, axes = op(Kind.SHAPE, tensor), list(beside)
    if shape.kind is not Kind.LIST:
        raise NotCompiled("a rank is above 64 or depends on data")
    for size in shape.args:
        axes.append(new_axis(ceiling(size), axes))
    return axes[len(beside) :]


class Lowering(Builder):
    def __init__(self, ranges: Ranges, dtypes: Mapping[Term, DType], dtype: DType, work: DType) -> None:
        super().__init__(ranges, dtypes, dtype, work)
        self.ranks: Mapping[Term, int] = {}

    def shape_of(self, buffer: Term) -> tuple[Term, ...]:
        if buffer in self.buffers:
            return super().shape_of(buffer)
        if buffer.sort.is_seq:
            return (length(buffer),)
        return tuple(self.ranges.named(at(op(Kind.SHAPE, buffer), const(k))) for k in range(self.ranks[buffer]))

    def check(self, claims: Sequence[Term]) -> None:
        """In order, with neighbours over the same axes in one pass."""
        axes: tuple[Term, ...] = ()
        waiting = TRUE
        for claim in claims:
            nest = folds.opened(self, claim) if claim.kind is Kind.ALL else patterns.Nest(Kind.ALL, (), (), claim)
            if nest.axes != axes:
                self.loop(Loop(Mode.CHECK, axes, waiting))
                axes, waiting = nest.axes, TRUE
            waiting = op(Kind.AND, waiting, self.value(implies(op(Kind.AND, TRUE, *nest.guards), nest.body)))
        self.loop(Loop(Mode.CHECK, axes, waiting))

    def result(self, tensor: Term, dtype: DType) -> Result:
        axes = axes_of(tensor)
        body = read(tensor, axes) if tensor.kind is not Kind.TENSOR else call(tensor.args[1], *axes)
        return lists.joined(self, axes, body, dtype) or self.kept(axes, self.value(body), dtype)

    def value(self, term: Term) -> Term:
        return term if is_static(term) or not term.args else self.remembered(term, lambda: self._value(term))

    def _value(self, term: Term) -> Term:
        kind = term.kind
        if kind in FOLDS or kind is Kind.RECURSE:
            return self._stored_fold(term)
        if kind is Kind.READ:
            return self._read(term.args[0], term.args[1].args)
        if kind is Kind.AT:
            return self._at(term)
        if kind is Kind.LEN and term.args[0].kind is Kind.RECURSE:
            return self._vector_recursion(term.args[0])[1]
        if not all(arg.sort.is_scalar for arg in term.args):
            raise NotCompiled(f"there is no rule for {term}")
        if kind is Kind.ADD and term.sort is REAL and (found := self._added_in_place(term)):
            return found
        return build(kind, term.sort, tuple(map(self.value, term.args)), term.payload)

    def _added_in_place(self, term: Term) -> Term | None:
        """x + a scatter is a scatter onto a copy of x."""
        for start, fold in (term.args, term.args[::-1]):
            if fold.kind is Kind.SUM and axes_in(start) == axes_in(fold) and not has_state(term):
                nest = folds.opened(self, fold)
                if patterns.scatter(nest)[0] and nest.grid.difference(nest.axes) == axes_in(fold):
                    return folds.scattered(self, nest, self.value(start))
        return None

    def _stored_fold(self, term: Term) -> Term:
        """Folds that differ only in the names of their axes share a buffer."""
        if has_state(term):
            raise NotCompiled("a fold inside a recursion reads its state")
        axes = in_order(axes_in(term))
        own = canonical(axes)
        if own != axes:
            there, back = (dict(zip(a, b, strict=True)) for a, b in ((axes, own), (own, axes)))
            return replace(self.value(replace(term, there)), back)
        return self._recursion(term) if term.kind is Kind.RECURSE else folds.folded(self, folds.opened(self, term))

    def _read(self, source: Term, index: Sequence[Term]) -> Term:
        if source.kind is Kind.TENSOR and (axes_in(source) or has_state(source)):
            return self.value(call(source.args[1], *index))
        index = [self.value(entry) for entry in index]
        if source.kind is Kind.AT:
            return lists.entry(self, source, index)
        if source.kind is not Kind.TENSOR:
            return read(source, index)
        axes = axes_of(source)
        entry = self.unflattened(self.ranges.pruned(self.value(call(source.args[1], *axes))))
        divides = any(part.kind in (Kind.FLOORDIV, Kind.MOD) for part in varying_parts(entry))
        if is_gathered := any(map(reads_data, index)):
            entry = rewrite(entry, self.invariants([entry], axes))
        if divides or cost(entry) > (_MOST_INLINED // 2 if is_gathered else _MOST_INLINED):
            entry = self.stored(entry)
        return replace(entry, dict(zip(axes, index, strict=True)))

    def _at(self, term: Term) -> Term:
        seq, position = term.args
        if seq.kind is Kind.RECURSE:
            return read(self._vector_recursion(seq)[0], [self.value(position)])
        if seq.kind is Kind.SHAPE and seq.args[0].kind is Kind.AT:
            return lists.size(self, seq.args[0].args[0], seq.args[0].args[1], position)
        if seq.kind is not Kind.VAR:
            raise NotCompiled(f"there is no rule for {term}")
        if seq.sort is INDEX:
            return read(self.constant(length(seq), lambda k: at(seq, k)), [self.value(position)])
        return read(seq, [self.value(position)])

    def _recursion(self, term: Term) -> Term:
        count, start, step = term.args
        kept = tuple(in_order(axes_in(term)))
        turn, state = new_axis(ceiling(count), kept), variable(STATE, start.sort)
        following = self.value(call(step, turn, state))
        if axes_in(count) - axes_in(start, step):  # one run passes through every state that is wanted
            axes, steps = (*in_order(axes_in(start, step)), turn), self.value(count)
            target = self.filled(axes, first := self.value(start))
            self.loop(Loop(Mode.SCAN, axes, following, target, axes, Kind.RECURSE, (turn,), TRUE, state, True))
            later = read(target, [*axes[:-1], minus(steps, ONE)])
            return self.ranges.pruned(op(Kind.WHERE, op(Kind.LT, ZERO, steps), later, first))
        guard = self.value(op(Kind.LT, turn, count)) if axes_in(count) else TRUE
        target = self.filled(kept, self.value(start))
        self.loop(Loop(Mode.FOLD, (*kept, turn), following, target, kept, Kind.RECURSE, (turn,), guard, state, True))
        return read(target, kept)

    def _vector_recursion(self, term: Term) -> tuple[Term, Term]:
        """The last state, and its length."""
        if axes_in(term) or has_state(term):
            raise NotCompiled("a recursion on a sequence stands under a binder")
        return self.remembered(("vector", term), lambda: self._repeated(*term.args))

    def _repeated(self, count: Term, start: Term, step: Term) -> tuple[Term, Term]:
        sort, number, size = start.sort.element, self.symbol("turn", INT), self.symbol("length", INT)
        axis = new_axis(length(start), ())
        first = self.table([axis], self.value(at(start, axis)), self.dtype_for(sort))
        count, state = self.size(count), self.buffer([size], sort)
        following = call(step, number, sequence(size, lambda k: read(state, [k])))
        with self.scope() as (steps, own):
            axis = new_axis(length(following), ())
            after = self.filled([axis], self.value(at(following, axis)))
        self.steps.append(
            Repeat(Each(number, count, steps, own), state, size, first, after, number not in following.free)
        )
        self.foreign.add(state)
        return state, size
