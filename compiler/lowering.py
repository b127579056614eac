"""From a definition at fixed ranks and dtypes to steps. Every fold gets a buffer over the axes that it depends on."""

from collections.abc import Mapping
from functools import lru_cache, partial

import numpy as np

from opsem.compiler import folds, lists
from opsem.compiler.builder import Builder, Update, canonical, cost, has_state
from opsem.compiler.pieces import DIVISIONS, varying_parts
from opsem.compiler.shorthands import at_most, axes_of, axes_of_tensor, both, greatest, less, renamed, where
from opsem.compiler.steps import STATE, Axes, Loop, Mode, NotCompiled, Repeat, Result, Terms, is_static, reads_data
from opsem.reference import patterns
from opsem.reference.calls import Call
from opsem.reference.dtypes import FLOAT32, FLOAT64, FLOATS, VALUES, DType, follows_values
from opsem.reference.patterns import axes_in, ceiling, conjuncts, new_axis, read
from opsem.reference.quantifiers import hastened, miniscoped
from opsem.reference.ranges import Ranges
from opsem.spec.conditions import definedness
from opsem.spec.simplify import at, build, call, implies, length, minus, op, rewrite, sequence
from opsem.spec.sorts import INDEX, INT, REAL
from opsem.spec.terms import FALSE, FOLDS, ONE, TRUE, ZERO, Kind, Term, bind, const, subterms, variable

_MOST_INLINED = 32
"""A stored tensor whose elements cost no more than this, once its folds are stored, is computed where it is read."""
_HIGHEST_BIT = const(62)
_EXACT = Kind.READ, Kind.AT, Kind.WHERE, Kind.NEG, Kind.MAX


def lower(call: Call, dtypes: dict[Term, DType], update: Update) -> Builder:
    """The steps for every call with these ranks, and these dtypes of its tensor arguments.

    They check the requirements, and for an operator from outside the catalogue also that every read is in bounds.
    """
    plan = call.plan
    required = [part for _, term in plan.requirements for part in conjuncts(miniscoped(term))]
    if FALSE in required:
        raise NotCompiled("the ranks break a requirement")
    if any(dtype.hasobject or not dtype.itemsize for dtype in dtypes.values()):
        raise NotCompiled("the elements are Python objects")
    ranges, defined = Ranges(required), list[Term]()
    if not plan.is_proved:
        for part in conjuncts(miniscoped(plan.ranked.fix(definedness(plan.deciding)), frozenset(required))):
            # Few reads owe their safety to a test of the values, and those that do not are for the host to check.
            stronger = miniscoped(_whatever_the_values(part))
            defined += conjuncts(part if stronger is FALSE else stronger)
    claims = [*map(ranges.named, filter(reads_data, dict.fromkeys(required + defined)))]
    results = [*map(ranges.named, plan.ranked.results)]
    lowering = Lowering(call, dtypes, _work(call.dtype, dtypes, results, claims), ranges, update)
    lowering.assume(both(*filter(is_static, required)), "the sizes break a requirement")
    lowering.assume(hastened(both(*filter(is_static, defined))), "a read is only in bounds for some values")
    lowering.check(claims)
    for term, name in zip(results, plan.dtypes, strict=True):
        lowering.results.append(lowering.result(term, call.dtype if name == VALUES else np.dtype(name)))
    return lowering


@lru_cache(maxsize=1 << 12)
def _whatever_the_values(claim: Term, is_claimed: bool = True) -> Term:
    """A predicate with no test of a real or a mask that implies this one or, if it is not claimed, follows from it."""
    if not reads_data(claim):
        return claim
    if claim.kind in (Kind.AND, Kind.OR, Kind.NOT):
        return op(claim.kind, *[_whatever_the_values(a, is_claimed ^ (claim.kind is Kind.NOT)) for a in claim.args])
    if claim.kind is Kind.ALL:
        domain, function = claim.args
        return op(Kind.ALL, domain, bind(function.variables, _whatever_the_values(function.body, is_claimed), build))
    return const(not is_claimed) if claim.kind is Kind.READ or claim.args[0].sort is REAL else claim


def _work(dtype: DType, dtypes: Mapping[Term, DType], results: Terms, claims: Terms) -> DType:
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


class Lowering(Builder):
    def check(self, claims: Terms) -> None:
        """In order, with neighbours over the same axes in one pass."""
        axes: Axes = ()
        waiting = TRUE
        for claim in claims:
            nest = folds.opened(self, claim) if claim.kind is Kind.ALL else patterns.Nest(Kind.ALL, (), (), claim)
            if nest.axes != axes:
                self.loop(Loop(Mode.CHECK, axes, waiting))
                axes, waiting = nest.axes, TRUE
            waiting = both(waiting, self.value(implies(both(*nest.guards), nest.body)))
        self.loop(Loop(Mode.CHECK, axes, waiting))

    def result(self, tensor: Term, dtype: DType) -> Result:
        if tensor.sort.is_seq:
            return lists.result(self, tensor, dtype)
        axes = axes_of_tensor(tensor)
        body = read(tensor, axes) if tensor.kind is not Kind.TENSOR else call(tensor.args[1], *axes)
        return lists.joined(self, axes, body, dtype) or self.kept(axes, self.value(body), dtype)

    def value(self, term: Term) -> Term:
        return term if is_static(term) or not term.args else self.remembered(term, lambda: self._value(term))

    def _value(self, term: Term) -> Term:
        kind = term.kind
        if kind is Kind.PRODUCT and term.args[1].body is const(2):
            return self._power_of_two(greatest(self.value(term.args[0]), ZERO))
        if kind in FOLDS or kind is Kind.RECURSE:
            return self._stored_fold(term)
        if kind is Kind.READ:
            return self._read(term.args[0], term.args[1].args)
        if kind is Kind.AT:
            return self._at(term)
        if kind is Kind.LEN and term.args[0].kind is Kind.RECURSE:
            return self._vector_recursion(term.args[0]).length
        if not all(arg.sort.is_scalar for arg in term.args):
            raise NotCompiled(f"there is no rule for {term}")
        found = folds.marked(self, term) or self._added_in_place(term)
        return found or build(kind, term.sort, tuple(map(self.value, term.args)), term.payload)

    def _power_of_two(self, exponent: Term) -> Term:
        """A shift by a number of places that varies."""
        if has_state(exponent):
            raise NotCompiled("a shift inside a recursion reads its state")
        self.loop(Loop(Mode.CHECK, axes_of(exponent), at_most(exponent, _HIGHEST_BIT)))
        return read(self.powers(const(1 << _HIGHEST_BIT.payload)), [minus(_HIGHEST_BIT, exponent)])

    def _added_in_place(self, term: Term) -> Term | None:
        """x + a scatter is a scatter onto a copy of x."""
        if term.kind is not Kind.ADD or term.sort is not REAL or has_state(term):
            return None
        for start, fold in (term.args, term.args[::-1]):
            if fold.kind is Kind.SUM and axes_in(start) == axes_in(fold):
                nest = folds.opened(self, fold)
                if patterns.scatter(nest)[0] and nest.grid.difference(nest.axes) == axes_in(fold):
                    return folds.scattered(self, nest, self.value(start))
        return None

    def _stored_fold(self, term: Term) -> Term:
        """Folds that differ only in the names of their axes share a buffer."""
        if has_state(term):
            raise NotCompiled("a fold inside a recursion reads its state")
        axes = axes_of(term)
        own = canonical(axes)
        if own != axes:
            return renamed(self.value(renamed(term, axes, own)), own, axes)
        return self._recursion(term) if term.kind is Kind.RECURSE else folds.folded(self, folds.opened(self, term))

    def _read(self, source: Term, index: Terms) -> Term:
        if source.kind is Kind.TENSOR and (axes_in(source) or has_state(source)):
            return self.value(call(source.args[1], *index))
        index = [*map(self.value, index)]
        if source.kind is Kind.AT:
            return lists.element(self, source, index)
        if source.kind is not Kind.TENSOR:
            return read(source, index)
        axes = axes_of_tensor(source)
        element = self.unflattened(self.ranges.pruned(self.value(call(source.args[1], *axes))))
        divides = any(part.kind in DIVISIONS for part in varying_parts(element))
        if is_gathered := any(map(reads_data, index)):
            element = rewrite(element, self.invariants([element], axes))
        if divides or cost(element) > (_MOST_INLINED // 2 if is_gathered else _MOST_INLINED):
            element = self.stored(element)
        return renamed(element, axes, index)

    def _at(self, term: Term) -> Term:
        seq, position = term.args
        if seq.kind is Kind.SHAPE and seq.args[0].kind is Kind.AT:
            return lists.size(self, seq.args[0].args[0], seq.args[0].args[1], position)
        if seq.kind is Kind.RECURSE:
            seq = self._vector_recursion(seq).state
        elif seq.kind is not Kind.VAR:
            raise NotCompiled(f"there is no rule for {term}")
        elif seq.sort is INDEX:
            seq = self.constant(length(seq), partial(at, seq))
        return read(seq, [self.value(position)])

    def _recursion(self, term: Term) -> Term:
        count, start, step = term.args
        kept = axes_of(term)
        turn, state = new_axis(ceiling(count), kept), variable(STATE, start.sort)
        following = self.value(call(step, turn, state))
        if axes_in(count) - axes_in(start, step):  # one run passes through every state that is wanted
            axes, steps = (*axes_of(start, step), turn), self.value(count)
            target = self.filled(axes, first := self.value(start))
            self.loop(Loop(Mode.SCAN, axes, following, target, axes, Kind.RECURSE, (turn,), TRUE, state, True))
            later = read(target, [*axes[:-1], minus(steps, ONE)])
            return self.ranges.pruned(where(less(ZERO, steps), later, first))
        guard = self.value(less(turn, count)) if axes_in(count) else TRUE
        target = self.filled(kept, self.value(start))
        self.loop(Loop(Mode.FOLD, (*kept, turn), following, target, kept, Kind.RECURSE, (turn,), guard, state, True))
        return read(target, kept)

    def _vector_recursion(self, term: Term) -> Repeat:
        if axes_in(term) or has_state(term):
            raise NotCompiled("a recursion on a sequence stands under a binder")
        return self.remembered(("vector", term), lambda: self._repeated(*term.args))

    def _repeated(self, count: Term, start: Term, step: Term) -> Repeat:
        sort, number, size = start.sort.element, self.symbol("turn"), self.symbol("length")
        axis = new_axis(length(start), ())
        first = self.table([axis], self.value(at(start, axis)), self.dtype_for(sort))
        state = self.buffer([size], sort)
        following = call(step, number, sequence(size, lambda k: read(state, [k])))
        with self.each(number, count) as turns:
            axis = new_axis(length(following), ())
            after = self.filled((axis,), self.value(at(following, axis)))
        self.foreign.add(state)
        self.steps[-1] = repeat = Repeat(turns, state, size, first, after, number not in following.free)
        return repeat
