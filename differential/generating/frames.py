"""Valid arguments, built from an operator's requirements: first the ranks and axes, then the sizes, then elements.

A slot is a variable of the operator's trace: an argument, or an item of one that is a list.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from random import Random
from typing import Any

import numpy as np

from opsem.differential.dtypes import Array, DType, Shape, converted, is_float
from opsem.differential.generating.costs import Cost
from opsem.differential.generating.domain import Variant, unnarrowed
from opsem.differential.generating.elements import Evaluate, evaluator
from opsem.differential.generating.fills import FILLS, MASKED_START, Blank, filled
from opsem.differential.generating.rules import Rules
from opsem.differential.generating.solver import Solver, Values, formula, leaves
from opsem.differential.operators import cotangent_names, parameter_name, probed_of
from opsem.spec.ranked import Layout, picks_axes, ranked
from opsem.spec.simplify import MOST_AXES, at, length, op, replace, rewrite, simplify
from opsem.spec.sorts import BOOL, INDEX, INT, REAL
from opsem.spec.terms import FALSE, Kind, Term, conjuncts, const, make, subterms
from opsem.spec.traces import Trace

_REALS = (1e-5, 1e-5, 1e-6, 1e-3, 0.1, 0.3, 0.5, 1.0, 2.0, 7.5, -1.5, 0.0)
_MOVED_REALS = (0.0, -0.0, 1.0, 2.5, -3.0, 7.0, 0.1)
_WHOLE = (0, 1, 3, 7)


@dataclass(frozen=True)
class Recipe:
    """How the tensors of a case are filled."""

    dtype: DType
    fill: str
    seed: int
    lead: int = 0
    """Which value tensor the fill is about."""
    style: str = "uniform"
    index_dtype: DType = np.dtype("int64")  # noqa: RUF009
    repeats: bool = False
    """Whether each tensor is constant along some axis, so that it can be a view with stride 0."""
    turn: int = 0

    @property
    def is_ordinary(self) -> bool:
        is_random = self.fill in FILLS and FILLS[self.fill].is_ordinary and is_float(self.dtype)
        return is_random and not self.repeats and self.style != "equal"


def _extent(slot: Term) -> Term:
    return length(op(Kind.SHAPE, slot) if slot.sort.is_tensor else slot)


def is_axis(dim: Term) -> bool:
    """Whether a size is that of a tensor's axis, and not a count among the arguments."""
    return next(iter(dim.free)).sort.is_tensor


def _within(constraints: Sequence[Term], unknowns: Sequence[Term]) -> list[Term]:
    return [constraint for constraint in constraints if leaves(constraint).issubset(unknowns)]


class Ranks:
    """The ranks, lengths and axes that a trace's requirements allow."""

    def __init__(self, trace: Trace) -> None:
        # Once a list is spelt out, a position in it looks like an axis. The operator's own trace tells them apart.
        self.trace, self.picks = trace, picks_axes(trace)
        if not {*trace.variables} <= {*(whole := unnarrowed(trace)).variables}:
            self.picks &= picks_axes(whole)
        names = cotangent_names(trace.definition)
        self.cotangents = frozenset(slot for slot in trace.variables if parameter_name(slot) in names)
        """A gradient's `dy`, whose shape follows from the other arguments."""
        self.slots = sorted(trace.variables, key=lambda slot: slot in self.cotangents)
        self.extents = {slot: _extent(slot) for slot in self.slots if slot.sort.parts}
        self.axes = [slot for slot in self.slots if slot in self.picks and slot.sort is INT]
        self.constraints = conjuncts(*[simplify(needed.condition) for needed in trace.requirements])
        late = [self.extents[slot] for slot in self.slots if slot in self.cotangents]
        unknowns = [*[extent for extent in self.extents.values() if extent not in late], *self.axes, *late]
        self.solver = Solver(_within(self.constraints, unknowns), unknowns)
        self._lists: dict[tuple[Any, ...], Solver] = {}

    def drawn(self, rank: int, turn: int, random: Random, ahead: int = 0) -> Layout | None:
        """With the ranks at `rank`, or some of them below it. As `turn` counts up, each axis comes round."""
        is_even = turn % 3 == 0
        preferences = {extent: rank if is_even else random.randint(0, rank) for extent in self.extents.values()}
        own = [self.solver.leader[extent] for slot, extent in self.extents.items() if slot not in self.cotangents]
        preferences |= dict.fromkeys(own and [random.choice(own)], rank)
        preferences |= {axis: random.randint(-rank, max(rank - 1, 0)) for axis in self.axes}
        if self.axes and rank:
            preferences[self.axes[0]] = [k for axis in range(rank) for k in (-1 - axis, axis)][
                (turn + ahead) % (2 * rank)
            ]
        found = self.solver.solve(preferences, random)
        if found is None or any(found[k] > MOST_AXES for slot, k in self.extents.items() if slot.sort.is_tensor):
            return None
        fixes = {slot: found[extent] for slot, extent in self.extents.items()} | {a: found[a] for a in self.axes}
        lists = {slot: _entries(slot, fixes[slot]) for slot in self.slots if slot in self.picks and slot.sort is INDEX}
        if lists:
            solver = self._solver_for(fixes, lists)
            orders = [zip(own, random.sample(range(len(own)), len(own)), strict=True) for own in lists.values()]
            if (found := solver.solve({entry: k for order in orders for entry, k in order}, random)) is None:
                return None
            fixes |= {slot: tuple(found[entry] for entry in own) for slot, own in lists.items()}
        return tuple(fixes.get(slot) for slot in self.trace.variables)

    def _solver_for(self, fixes: Mapping[Term, Any], lists: Mapping[Term, list[Term]]) -> Solver:
        key = tuple(None if slot in lists else fixes.get(slot) for slot in self.trace.variables)
        lengths = (*key, *map(len, lists.values()))
        if lengths not in self._lists:
            values = {**ranked(self.trace, key).values}
            values |= {slot: make(Kind.LIST, INDEX, tuple(own)) for slot, own in lists.items()}
            unknowns = [entry for own in lists.values() for entry in own]
            constraints = conjuncts(*[replace(constraint, values) for constraint in self.constraints])
            self._lists[lengths] = Solver(_within(constraints, unknowns), unknowns)
        return self._lists[lengths]

    def top(self, layout: Layout) -> int:
        """The highest rank among the operator's own arguments."""
        fixes = dict(zip(self.trace.variables, layout, strict=True))
        own = [fixes[slot] for slot in self.extents if slot not in self.cotangents]
        return max([fix if isinstance(fix, int) else len(fix) for fix in own], default=0)


ranks_of = lru_cache(maxsize=1 << 10)(Ranks)


def _entries(seq: Term, count: int) -> list[Term]:
    return [at(seq, const(k)) for k in range(count)]


class Frame:
    """A variant with its ranks and axes fixed. What is left to choose are the sizes and the elements."""

    def __init__(self, variant: Variant, layout: Layout) -> None:
        trace = variant.trace
        ranks = ranks_of(trace)
        self.variant, self.layout, self.rank = variant, layout, ranks.top(layout)
        self.ranked, self.cotangents = ranked(trace, layout), ranks.cotangents
        fixes = dict(zip(trace.variables, layout, strict=True))
        self.fixed = {slot: fix for slot, fix in fixes.items() if slot in ranks.picks}
        self.sizes: dict[Term, list[Term]] = {
            slot: _entries(op(Kind.SHAPE, slot) if slot.sort.is_tensor else slot, fixes[slot])
            for slot in ranks.slots
            if slot.sort.parts and slot not in self.fixed
        }
        self.tensors = [slot for slot in self.sizes if slot.sort.is_tensor]
        self.values = [slot for slot in self.tensors if slot.sort.element is REAL]
        self.scalars = [slot for slot in ranks.slots if slot.sort.is_scalar and slot not in self.fixed]
        unknowns = [
            unknown for slot in ranks.slots if slot not in self.fixed for unknown in self.sizes.get(slot, [slot])
        ]
        constraints = conjuncts(*[term for _, term in self.ranked.requirements])
        plain = _within(constraints, unknowns)
        # A count that is known lets a ∀ over it be written out.
        sides = [pair for c in plain if c.kind is Kind.EQ for pair in (c.args, c.args[::-1])]
        known = {size: value for size, value in sides if size.kind is not value.kind is Kind.CONST}
        constraints = conjuncts(*[c if c in plain or not known else rewrite(c, known) for c in constraints])
        plain = _within(constraints, unknowns)
        self.rules = Rules([c for c in constraints if c not in plain], self.tensors, unknowns)
        self.solver = Solver([*plain, *conjuncts(*self.rules.implied)], unknowns)
        self.is_possible = FALSE not in constraints
        settled = {*self.rules.derived, *[self.solver.leader.get(size) for size in known]}
        self.dims = [
            unknown
            for unknown in self.solver.unknowns
            if unknown.sort is INT and unknown not in settled and unknown.free.isdisjoint(self.cotangents)
        ]
        """The sizes and counts that can be chosen."""

    @cached_property
    def cost(self) -> Callable[[Values], float]:
        limits = [(tensor, limit) for tensor in self.tensors for limit in self.rules.of[tensor].limits]
        ceilings = [(tensor, limit.value) for tensor, limit in limits if not limit.is_lower and limit.value.sort is INT]
        shapes = [self.sizes[tensor] for tensor in self.tensors]
        own = Cost(shapes, [*self.ranked.results, *self.rules.constraints], ceilings)
        probed = probed_of(self.variant.trace.definition)
        if probed is None:
            return own

        def cost(sizes: Values) -> float:
            shapes = {slot.payload: self.shape(slot, sizes) for slot in self.tensors}
            return max(own(sizes), probed.cost(shapes | {slot.payload: sizes[slot] for slot in self.scalars}))

        return cost

    @cached_property
    def least_cost(self) -> float:
        """Infinite if no sizes meet the requirements."""
        ones = dict.fromkeys(self.solver.unknowns, 1)
        sizes = self.solver.solve(ones, Random(0)) if self.is_possible else None
        return math.inf if sizes is None else self.cost(sizes)

    @cached_property
    def _sizing(self) -> frozenset[Term]:
        """The tensors whose elements add up to a size, and so have to be small."""
        binders = (Kind.TENSOR, Kind.SEQ, Kind.SUM, Kind.MAX, Kind.PRODUCT, Kind.RECURSE)
        extents = [term.args[0] for term in subterms(self.ranked.results) if term.kind in binders]
        reached = subterms(
            [*extents, *self.rules.derived.values()], lambda t: t.sort is not BOOL and t.kind != Kind.MOD
        )
        return frozenset(term.args[0] for term in reached if term.kind is Kind.READ)

    @cached_property
    def summed(self) -> frozenset[Term]:
        """The sizes that some sum of reals runs over."""
        sums = [term for term in subterms(self.ranked.results) if term.kind is Kind.SUM and term.sort is REAL]
        parts = subterms([term.args[0] for term in sums])
        return frozenset(self.solver.leader[part] for part in parts if part in self.solver.leader)

    def preferences(self, random: Random, dtype: DType, moves: bool, sizes: Sequence[int]) -> Values:
        reals: Sequence[Any] = _WHOLE if not is_float(dtype) else _MOVED_REALS if moves else _REALS
        pools = {INT: sizes, BOOL: (False, True), REAL: reals[:2] if dtype.kind == "b" else reals}
        preferences = {unknown: random.choice(pools[unknown.sort]) for unknown in self.solver.unknowns}
        for unknown in self.dims:
            # An offset or a count is often 0, and an integer that is not a size may be negative.
            if not is_axis(unknown) and random.random() < 0.2:
                preferences[unknown] = random.choice((0, 0, -1, -3) if unknown.kind is Kind.VAR else (0, 1))
        return preferences

    def gives_nothing(self, sizes: Values) -> bool:
        """Whether the first result is sure to be empty."""
        result = self.ranked.results[0]
        own = result.args[0].args if result.kind is Kind.TENSOR else ()
        return any(leaves(size) <= sizes.keys() and formula(size)(sizes) == 0 for size in own)

    @property
    def gives_one_number(self) -> bool:
        result = self.ranked.results[0]
        return result.kind is Kind.TENSOR and not result.args[0].args

    def shape(self, slot: Term, sizes: Values) -> Shape:
        return tuple([sizes[size] for size in self.sizes[slot]])

    def dtype(self, slot: Term, recipe: Recipe) -> DType:
        usual = {INT: recipe.index_dtype, BOOL: np.dtype(bool), REAL: recipe.dtype}[slot.sort.element]
        return self.variant.convention.dtypes.get(parameter_name(slot), usual)

    def drawn(self, sizes: Values, recipe: Recipe) -> Values:
        """A value for each variable."""
        rng = np.random.Generator(np.random.SFC64(recipe.seed))
        lead = self.values[recipe.lead % len(self.values)] if self.values else None
        shared = recipe.fill == "vast" or FILLS[recipe.fill].reaches_dy or FILLS[recipe.fill].kinds == "fi"
        leads = [lead]
        if lead and recipe.fill in FILLS and FILLS[recipe.fill].is_shared:
            leads += [slot for slot in self.values if self.shape(slot, sizes) == self.shape(lead, sizes)]

        def entries_for(slot: Term, shape: Shape, evaluate: Evaluate) -> Array:
            rule, dtype = self.rules.of[slot], self.dtype(slot, recipe)
            if slot.sort.element is INT:
                array = rule.drawn(shape, dtype, evaluate, rng, recipe.style, slot not in self._sizing)
            elif slot.sort.element is BOOL and recipe.fill == MASKED_START:
                array = filled(MASKED_START, Blank(rng, shape, dtype, 0, recipe.turn), True)
            elif slot.sort.element is BOOL:
                array = np.asarray(rng.random(shape) < (rng.integers(2) if recipe.style == "equal" else 0.5))
            else:
                takes_part = (
                    shared or slot not in self.cotangents or (slot is lead and not FILLS[recipe.fill].is_finite)
                )
                fill = recipe.fill if takes_part else "normal"
                # A kernel may convert a wider tensor to the dtype of the rest, so it keeps to their range.
                is_wider = dtype.itemsize > recipe.dtype.itemsize and is_float(dtype) and is_float(recipe.dtype)
                blank = Blank(rng, shape, recipe.dtype if is_wider else dtype, self.values.index(slot), recipe.turn)
                array = filled(fill, blank, slot in leads, dtype)
            if recipe.repeats and array.size > 1 and not rule.totals and rule.axis is None:
                axis = rng.choice([k for k, size in enumerate(shape) if size > 1])
                array = np.broadcast_to(array.take([0], axis), shape).copy()
            return array if slot.sort.element is INT else rule.fitted(array, evaluate, rng)

        return self._built(sizes, recipe, entries_for)

    def resized(self, sizes: Values, recipe: Recipe, old: Values, share: float = 0) -> Values:
        """The same, with as much of the old tensors as fits. `share` of what does not is cut from the front."""
        rng = np.random.default_rng(recipe.seed)

        def entries_for(slot: Term, shape: Shape, evaluate: Evaluate) -> Array:
            array = old.get(slot, np.ones((), self.dtype(slot, recipe)))
            if array.ndim != len(shape):
                array = np.resize(array, shape)
            elif array.size and array.shape != shape:
                places = [
                    np.arange(new) + int((was - new) * share) for was, new in zip(array.shape, shape, strict=True)
                ]
                array = array[np.ix_(*[k % was for k, was in zip(places, array.shape, strict=True)])]
            return self.rules.of[slot].fitted(
                array if array.shape == shape else np.ones(shape, array.dtype), evaluate, rng
            )

        return self._built(sizes, recipe, entries_for)

    def _built(self, sizes: Values, recipe: Recipe, entries_for: Callable[..., Array]) -> Values:
        values = {**self.fixed, **{slot: sizes[slot] for slot in self.scalars}}
        values |= {slot: self.shape(slot, sizes) for slot in self.sizes}
        if self.rules.constraints:
            for slot in self.tensors:
                values[slot] = np.broadcast_to(np.zeros((), self.dtype(slot, recipe)), values[slot])
        evaluate = evaluator(self.variant.trace.variables, sizes, values, recipe.dtype)
        waiting = {slot for size in self._derived for slot in size.free}
        for slot in self.rules.order:
            if slot not in waiting:
                given = self.variant.given.get(slot)
                if given is None:
                    given = entries_for(slot, self.shape(slot, sizes), evaluate)
                elif slot.sort.element is REAL:
                    given = converted(given, self.dtype(slot, recipe))
                values[slot] = given
        if waiting:
            found = {self.solver.leader[size]: evaluate(term) for size, term in self.rules.derived.items()}
            sizes = {size: found.get(lead, sizes[size]) for size, lead in self.solver.leader.items()}
            for slot in self.variant.trace.variables:
                if slot in waiting and slot.sort.is_tensor:
                    values[slot] = entries_for(slot, tuple(max(0, size) for size in self.shape(slot, sizes)), evaluate)
                elif slot in waiting:
                    values[slot] = self.shape(slot, sizes) if slot.sort.parts else sizes[slot]
        return values

    @cached_property
    def _derived(self) -> list[Term]:
        leads = {self.solver.leader[size] for size in self.rules.derived}
        return [size for size, lead in self.solver.leader.items() if lead in leads]

    def mended(self, values: Values, sizes: Values, recipe: Recipe) -> Values | None:
        """The values if they meet the requirements on elements, and otherwise the solver's if it finds any."""
        if not self.rules.constraints or self._holds(values, recipe):
            return values
        solved = self.rules.solved(values, sizes, Random(recipe.seed))
        if solved is None:
            return None
        values = self.resized(sizes, recipe, values | solved) if self.rules.derived else values | solved
        return values if self._holds(values, recipe) else None

    def _holds(self, values: Values, recipe: Recipe) -> bool:
        return bool(evaluator(self.variant.trace.variables, {}, values, recipe.dtype)(self._required))

    @cached_property
    def _required(self) -> Term:
        return op(Kind.AND, *self.rules.constraints, *(self.solver.constraints if self.rules.derived else ()))
