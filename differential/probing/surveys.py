"""All that probing finds out about a reference: its domain, the shapes of its results, and what a case costs."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from opsem.differential.dtypes import Array, is_float, is_half, peak
from opsem.differential.errors import UsageError
from opsem.differential.probing.axes import NAMES_A_SIZE, Axes
from opsem.differential.probing.description import Description
from opsem.differential.probing.integers import Meaning
from opsem.differential.probing.probes import RAGGED, SMALL, Axis, Formula, Point, Prober, Run, Structure, is_integers
from opsem.differential.probing.recurrences import stable_ranges, time_axes
from opsem.differential.probing.relations import Relations
from opsem.differential.probing.sequences import ragged
from opsem.differential.probing.switches import is_flag, tuning_values
from opsem.reference.bounds.units import unit_roundoff
from opsem.spec import Expr, minimum

STEPS = "steps"
"""Among a run's work, what its operations cost apart from their elements."""
_BATCHES = {2: (2, 3), 3: (2, 3, 2), 0: ()}
"""The shapes that are tried in place of a batch."""
_RANGES = ((0.0, None), (0.0, 1.0))
"""Those that a reference may insist on, as for a probability."""
_LARGE_INTEGERS = (2**24 + 1, 2**31 + 1, 2**53 + 1)
"""Past what float32, int32 and float64 hold."""
_MOST_FIELDS = 8
"""As the corners of a box, or queries, keys and values."""
_WELL_PAST = 4096
"""An integer that is this much greater shows whether the work depends on it."""

type Refusal = Callable[[Mapping[str, Any]], str | None]


class Subject(Protocol):
    """A reference, with NumPy's arrays for its tensors."""

    changed: Sequence[str]

    def attempt(self, arguments: Mapping[str, Any], *, is_lazy: bool = False) -> Run: ...

    def settle(self, arguments: Mapping[str, Any]) -> None:
        """Find out what it writes to. Raises UsageError if it fails on these arguments, or is random."""

    def is_polynomial(self, run: Run) -> bool: ...


class Survey:
    """`integers` names the Python ones that may vary, and `stated` the tensors that the user has seen to.

    Unless it `widens`, the ranks stay, and so do axes of 1. Unless it `empties`, few axes get the size 0.
    """

    def __init__(
        self,
        subject: Subject,
        example: Mapping[str, Any],
        integers: Sequence[str],
        widens: bool,
        empties: bool,
        stated: Collection[str],
        refusal: Refusal | None = None,
    ) -> None:
        self.subject, self.widens = subject, widens
        self.axes = axes = _axes(partial(_prober, subject, example, integers, refusal), widens)
        self.prober = prober = axes.prober
        self._free_longer_sequences()
        self.sorted = self._searched()
        unknown = [name for name in self._find_structures() if name not in stated]
        ignored = [axis for axis in axes.classes if axes.ignored.issuperset(axes.members(axis))]
        if prober.structures:  # they change the arguments at each point
            prober.forget()
        self._limit_lengths()
        self.usual = prober.run(prober.base)
        if self.usual.is_refused:  # the check goes on in the reference's own domain
            raise UsageError(f"the kernel refuses values like the example's: {self.usual.error}")
        # The sections of a width each have a meaning of their own, as time, height and width do.
        sections = [axes.leader[Axis(name, 0)] for name, each in prober.structures.items() if each.total]
        self.relations = relations = Relations(axes, self._known(), axes.classes if unknown else ignored + sections)
        for axis in relations.free:
            if relations.least[axis] and self._may_be_empty(axis, empties) and relations.takes(axis, 0):
                relations.least[axis] = 0
        for axis in [axis for axis in ignored if axes.members(axis) == [axis] and axis.name in integers]:
            relations.offer(axis, tuning_values(axis.name, prober.given[axis]))
        self._keep_fields()
        empty = prober.accepted(prober.arguments(prober.base, has_empty=True)) if prober.structures else self.usual
        self.description = Description(
            ranks={name: x.ndim for name, x in prober.tensors.items()},
            example=prober.given,
            leader=axes.leader,
            least=relations.least,
            most=relations.most,
            relations=[*relations.claims, *axes.claims],
            structures={} if unknown else prober.structures,
            has_empty=bool(empty) and (self.usual.has_nan or not empty.has_nan),
            broadcasts={} if unknown else axes.broadcasts,
            ranges={**self._ranges(), **(stable_ranges(prober, relations.longer.values()) if widens else {})},
            ascending=self.sorted,
            kept=[name for name, x in prober.tensors.items() if unknown and is_integers(x)],
        )
        if widens:
            self._find_ranks()

    def _free_longer_sequences(self) -> None:
        """Keys may outnumber their queries only by chance. A causal mask needs it, or it leaves a row of NaN."""
        prober, usual = self.prober, self.prober.run(self.prober.base)
        for name, structure in prober.structures.items():
            if structure.kind == "offsets" and structure.is_longer and (shorter := structure.follows):
                total = dict.fromkeys(self.axes.members(Axis(shorter)), 2 * prober.base[Axis(name)])
                run = prober.run(prober.base | total) if Axis(name) not in total else Run()
                if run and (usual.has_nan or not run.has_nan):
                    structure.follows, structure.is_longer = None, False

    def _keep_fields(self) -> None:
        """A short axis whose entries are each taken by number, as in `kv[:, 0]` and `kv[:, 1]`, has no use for more."""
        relations, structures = self.relations, self.prober.structures.values()
        formulas = [*relations.claims, *[end for each in structures for end in (each.most, each.least) if end]]
        related = {self.axes.leader[axis] for formula in formulas for axis in formula.axes}
        for axis in self.axes.spare.intersection(relations.free) - related:
            if axis.position is None or not relations.least[axis] == self.prober.given[axis] <= _MOST_FIELDS:
                continue
            # A first or last axis of 1 may be that of a table, of which small sizes only reach one row.
            if relations.least[axis] > 1 or 0 < axis.position < self.prober.tensors[axis.name].ndim - 1:
                relations.most[axis] = relations.least[axis]

    def _searched(self) -> list[str]:
        searches = any("searchsorted" in name or "bucketize" in name for name in self.prober.run(self.prober.base).work)
        vectors = {name: x for name, x in self.prober.tensors.items() if x.ndim == 1 and is_float(x.dtype)}
        return [name for name, x in vectors.items() if searches and len(x) > 2 and (x[:-1] <= x[1:]).all()]

    def _find_structures(self) -> list[str]:
        """Gives the tensors whose meaning was not found."""
        prober, known, found = self.prober, self.prober.structures, {}
        names = [name for name, x in prober.tensors.items() if is_integers(x)]
        # Lengths that equal those of the packed sequences may do so by chance.
        names = [name for name in names if name not in known or (known[name].kind == "counts" and known[name].follows)]
        meanings = {name: Meaning(self.axes, name) for name in names}
        for name, meaning in meanings.items():
            bound = meaning.exact_bound()
            if bound and not any(Axis(name) in self.axes.members(axis) for axis in bound.axes):
                found[name] = meaning.bounded(bound, self.subject.changed, self.widens)
        tables = {name: structure for name, structure in found.items() if structure.kind == "indices"}
        unknown = []
        for name, meaning in meanings.items():
            if name in found or name in known:
                continue
            is_ignored = Axis(name, 0) in self.axes.ignored
            bound = meaning.likely_bound(tables) if meaning.example.ndim == 1 and not is_ignored else None
            structure = meaning.bounded(bound, (), self.widens) if bound else meaning.plain()
            if structure and not is_ignored:
                found[name] = structure
            else:
                unknown.append(name)
        before = dict(known)
        known |= found
        if found and not prober.changed(prober.base, {}):  # each was found with the others' own values
            prober.structures = before
            return [*found, *unknown]
        for name, structure in found.items():
            self.axes.tie([Axis(name, 0), Axis(structure.follows, 0)] if structure.follows else [])
        return unknown

    def _limit_lengths(self) -> None:
        """Probes fill all the room that there is, which a kernel may refuse."""
        prober = self.prober
        if not prober.run(prober.base).is_refused:
            return
        lengths = {name: each for name, each in prober.structures.items() if each.kind == "lengths"}
        known = {name: prober.values[name] for name in lengths}

        def is_refused(name: str, length: int) -> bool:
            changes = known | {name: np.full(known[name].shape, length)}
            return prober.refusal(prober.arguments(prober.base, changes)) is not None

        for name, structure in lengths.items():
            if structure.most:
                longer = range(int(known[name].max()) + 1, structure.most.at(prober.base) + 1)
                taken = bisect.bisect(longer, False, key=partial(is_refused, name))
                if taken < len(longer):
                    structure.most = _capped(structure.most, longer[taken] - 1)
        prober.forget()

    def _known(self) -> list[Formula]:
        """What the sizes need for the structures to exist."""
        found = [*self.axes.claims]
        for name, structure in self.prober.structures.items():
            most, of = structure.most, structure.follows
            if structure.kind == "lengths" and most and structure.least:
                low = Formula(lambda total, n: (total + n - 1) // n, (Axis(of), Axis(of, 0))) if of else structure.least
                found.append(_at_most(low, most))
            elif structure.kind == "offsets" and of and structure.is_longer:
                found.append(Formula(lambda a, b: a <= b, (Axis(of), Axis(name))))
        return [claim for claim in found if claim.axes and claim.at(self.prober.base)]

    def _may_be_empty(self, axis: Axis, empties: bool) -> bool:
        """A batch can be empty, and a sum have no terms. What else a reference makes of nothing is an accident."""
        structures, members = self.prober.structures, self.axes.members(axis)
        if any(
            each.position == 0 and each.name in structures and structures[each.name].kind in RAGGED for each in members
        ):
            return False
        is_batch = axis == next(iter(self.prober.base)) and axis not in self.axes.mixing
        is_sum = axis in self.axes.mixing and not structures and self.subject.is_polynomial(self.usual)
        if axis.position is None or not (empties or is_batch or is_sum):
            return False
        none, one = (self.relations.solved(axis, size) for size in (0, self.relations.least[axis]))
        return none is not None and one is not None and self._is_empty_as_expected(none, one, is_sum)

    def _is_empty_as_expected(self, none: Point, one: Point, is_sum: bool) -> bool:
        """An axis of 0 shortens only the results that follow it, and no terms add up to as much as zeros do."""
        prober = self.prober
        empty, short = prober.run(none), prober.run(one)
        emptied = [name for name in prober.tensors if 0 in prober.shape(name, none)]
        if is_sum and one != prober.base and short.shapes == self.usual.shapes:
            return empty.is_like(prober.changed(one, {name: 0 * prober.arguments(one)[name] for name in emptied}))
        sizes = zip(*[itertools.chain(*run.shapes) for run in (empty, short, self.usual)], strict=False)
        return one == prober.base or all(at_none == at_one or at_one != usual for at_none, at_one, usual in sizes)

    @cached_property
    def _wild(self) -> dict[str, Array]:
        """Floats of either sign, and past 1."""
        rng, floats = np.random.default_rng(0), {k: x for k, x in self.prober.values.items() if is_float(x.dtype)}
        return {name: np.asarray(3 * rng.standard_normal(x.shape)) for name, x in floats.items()}

    @cached_property
    def _wild_run(self) -> Run:
        return self.prober.changed(self.prober.base, self._wild)

    def _ranges(self) -> dict[str, tuple[float, float | None]]:
        prober, wild = self.prober, self._wild
        found: dict[str, tuple[float, float | None]] = {}
        for name, x in wild.items() if not self._wild_run else ():
            tries = [x, *[x.clip(*ends) for ends in _RANGES]]
            first = next((k for k, each in enumerate(tries) if prober.changed(prober.base, {name: each})), 0)
            found |= {name: _RANGES[first - 1]} if first else {}
        return found

    @cached_property
    def time_axes(self) -> dict[str, int]:
        longer, usual = self.relations.longer.items(), self.usual.work[STEPS]
        loops = [axis for axis, point in longer if self.prober.run(point).work[STEPS] > usual]
        return time_axes(self.prober, map(self.axes.members, loops))

    @cached_property
    def has_infinite_steps(self) -> bool:
        """Whether the example has them, as a gate that resets the state does."""
        return any(np.isinf(self.prober.tensors[name].flat[:SMALL]).any() for name in self.time_axes)

    @property
    def scans_matrices(self) -> bool:
        """Whether it has sums in a loop over time, which a scan by chunks turns into products of matrices."""
        return bool(self.time_axes) and any(kind.startswith(("sum ", "terms of ")) for kind in self.usual.work)

    def _find_ranks(self) -> None:
        """Other axes may stand for the first, if the results are then the same numbers."""
        prober, domain, batch = self.prober, self.description, next(iter(self.prober.base), None)
        if batch is None or batch not in self.relations.free or batch in domain.most or domain.least[batch] > 1:
            return
        members = self.axes.members(batch)
        formulas = [*domain.relations, *[end for s in prober.structures.values() for end in (s.most, s.least) if end]]
        related = [*[axis for formula in formulas for axis in formula.axes], *domain.broadcasts.values()]
        has_structure = any(
            prober.structures.get(axis.name, Structure("integers")).kind != "integers" for axis in members
        )
        is_plain = all(axis.position == 0 and axis not in related and axis.name not in self.sorted for axis in members)
        if not is_plain or (has_structure and (len(members) > 1 or prober.structures[batch.name].kind != "indices")):
            return
        ranks = [1]
        for count, shape in _BATCHES.items():
            point = prober.base | dict.fromkeys(members, math.prod(shape))
            if not prober.can_afford(point):
                continue
            flat = prober.arguments(point)
            run = prober.accepted(
                flat | {name: flat[name].reshape(*[shape + flat[name].shape[1:]]) for name, _ in members}
            )
            if run and run.mapped(np.ravel).is_like(prober.run(point).mapped(np.ravel)) and (count < 3 or 2 in ranks):
                ranks.append(count)
        if len(ranks) > 1:
            domain.batch, domain.batch_ranks = batch, ranks

    def result_sizes(self, **options: Any) -> list[list[Axis | int]]:
        """Each is a size of the arguments, or a number. One that is neither gets a size that it varies with."""
        prober, points = self.prober, [self.prober.base, *self.relations.longer.values()]
        is_usual = not options or prober.changed(prober.base, options).shapes == self.usual.shapes
        runs = [prober.run(point) if is_usual else prober.changed(point, options) for point in points]
        found: list[list[Axis | int]] = []
        for k, shape in enumerate(runs[0].shapes):
            alike = [
                (point, run.shapes[k])
                for point, run in zip(points, runs, strict=True)
                if run.shapes[k:] and len(run.shapes[k]) == len(shape)
            ]
            found.append([])
            for position, size in enumerate(shape):
                equal = [
                    axis for axis in self.axes.classes if all(point[axis] == own[position] for point, own in alike)
                ]
                moved = [point for point, own in alike if own[position] != size]
                near = [axis for axis in self.relations.longer if moved and moved[0][axis] != prober.base[axis]]
                found[-1].append(next(iter(equal + near), size) if moved else size)
        return found

    @cached_property
    def _monomials(self) -> list[tuple[float, list[tuple[Axis, float]]]]:
        """The work of each kind of operation, as a product of powers of the sizes."""
        base, longer = self.prober.base, self.relations.longer
        ratios = [[math.log(max(point[axis], 1) / max(base[axis], 1)) for axis in longer] for point in longer.values()]
        found: Counter[tuple[float, ...]] = Counter()
        for key, work in (+self.usual.work).items():
            grown = [self.prober.run(point).work[key] for point in longer.values()]
            growth = [math.log((each or work) / work) for each in grown]
            powers = np.linalg.lstsq(np.array(ratios), np.array(growth))[0].round(1).clip(0) if longer else np.zeros(0)
            if key != STEPS or powers.any():
                found[tuple(powers.tolist())] += work
        # Where an axis could not be doubled, work is taken to grow as the arguments do.
        guessed = [(axis, self._most_in_a_tensor(axis)) for axis in self.relations.free if axis not in longer]
        return [
            (work, [pair for pair in (*zip(longer, powers, strict=True), *guessed) if pair[1]])
            for powers, work in found.items()
        ]

    def _most_in_a_tensor(self, axis: Axis) -> float:
        names = [name for name, position in self.axes.members(axis) if position is not None]
        return max(Counter(names).values(), default=0)

    def cost(self, shapes: Mapping[str, Any]) -> float:
        """The elements that the reference computes, for these shapes of tensors and values of integers."""
        base, ranks, sizes = self.prober.base, self.description.ranks, {}
        for axis, (name, position) in self._measurable.items():
            size = shapes.get(name, base[axis])
            if position is not None:
                more = len(size) - ranks[name]
                size = math.prod(size[: 1 + more]) if position == 0 else size[position + more]
            sizes[axis] = max(abs(size), 1) / max(base[axis], 1)
        return sum(
            work * math.prod([sizes.get(axis, 1) ** k for axis, k in powers]) for work, powers in self._monomials
        )

    @cached_property
    def _measurable(self) -> dict[Axis, Axis]:
        axes = [*self.relations.longer, *self.relations.free]
        found = {axis: min(self.axes.members(axis), key=lambda each: each.position is None) for axis in axes}
        return {
            axis: own for axis, own in found.items() if own.position is not None or own.name not in self.prober.tensors
        }

    @cached_property
    def large_integers(self) -> dict[str, list[int]]:
        """For a Python integer that is a value: those that a float cannot hold, and whose last bit counts."""
        prober, found = self.prober, {}
        exact = self.usual.results and any(x.dtype.kind != "f" for x in self.usual.results)
        for axis in self.relations.longer if exact else ():
            is_number = self.axes.members(axis) == [axis] and axis.name not in prober.tensors
            is_value = is_number and not NAMES_A_SIZE.search(axis.name)
            if is_value and axis not in self.relations.most and self._costs_nothing(axis):
                runs = {n: [prober.run(prober.base | {axis: n - k}) for k in (0, 1)] for n in _LARGE_INTEGERS}
                found[axis.name] = [n for n, (a, b) in runs.items() if a and b and not a.is_like(b)]
        return {name: values for name, values in found.items() if values}

    def _costs_nothing(self, axis: Axis) -> bool:
        """An integer that sizes any tensor on the way would take all the memory there is."""
        run = self.prober.run(self.prober.base | {axis: self.prober.base[axis] + _WELL_PAST})
        return bool(run) and run.work.total() <= self.usual.work.total()

    @cached_property
    def is_constant(self) -> bool:
        """Whether other values of the floats give the same results, as far as their dtypes can tell."""
        if len(self._wild) < len(self.prober.values) or self._wild_run.shapes != self.usual.shapes:
            return False
        each = zip(self._wild_run.results or (), self.usual.results or (), self.usual.dtypes, strict=True)
        return all(_is_same_in(dtype, a, b) for a, b, dtype in each)


def _is_same_in(dtype: str, a: Array, b: Array) -> bool:
    """Within a step of the greatest element."""
    if not is_float(b.dtype):
        return np.array_equal(a, b)
    return np.allclose(a, b, 0, 2 * unit_roundoff(dtype if is_half(dtype) else "float32") * peak(b), equal_nan=True)


def _at_most(low: Formula, high: Formula) -> Formula:
    n = len(low.axes)
    return Formula(lambda *sizes: low.function(*sizes[:n]) <= high.function(*sizes[n:]), low.axes + high.axes)


def _capped(most: Formula, cap: int) -> Formula:
    def capped(*sizes: Any) -> Any:
        room = most.function(*sizes)
        return minimum(room, cap) if isinstance(room, Expr) else min(room, cap)

    return Formula(capped, most.axes)


def _axes(prober_without: Callable[[Collection[tuple[str, str]]], Prober], widens: bool) -> Axes:
    """It starts again without each guess at packed sequences that turns out wrong."""
    unfit: set[tuple[str, str]] = set()
    while True:
        axes = Axes(prober := prober_without(unfit), widens)
        packed = [name for name, each in prober.structures.items() if each.kind in RAGGED]
        if len(packed) == 1 and axes.limits_longest(packed[0]):
            prober.make_lopsided(packed[0], axes.members(Axis(packed[0])))
            axes = Axes(prober, widens)
        if not axes.unfit:
            return axes
        unfit |= axes.unfit


def _prober(
    subject: Subject,
    example: Mapping[str, Any],
    integers: Sequence[str],
    refusal: Refusal | None,
    unfit: Collection[tuple[str, str]],
) -> Prober:
    is_small = sum(x.size for x in example.values() if type(x) is np.ndarray) <= SMALL
    if is_small:
        subject.settle(example)

    def is_idle(name: str, value: Any) -> bool:
        if not is_small:
            return True
        run = subject.attempt({**example, name: value})
        return not run or run.is_like(subject.attempt(example))

    prober = Prober(subject.attempt, example, integers, *ragged(example, integers, is_idle, unfit))
    prober.refusal = refusal or prober.refusal
    if not (run := prober.run(prober.base) if is_small else prober.shrink()):
        if guesses := {(name, each.kind) for name, each in prober.structures.items() if each.kind == "longest"}:
            return _prober(subject, example, integers, refusal, {*unfit, *guesses})  # they have changed the example
        raise UsageError(f"the reference fails on its example: {run.error}")
    if not is_small:
        subject.settle(prober.arguments(prober.base))
    prober.use_fractions()
    prober.hold([name for name in integers if Axis(name) in prober.given and is_flag(prober, name)])
    return prober
