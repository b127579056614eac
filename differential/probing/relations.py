"""How unequal sizes relate: the few simple claims that hold wherever the reference runs, and explain where it does not.

What they miss costs cases and no more, as the reference is run on each case anyway.
"""

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import cache, partial
from random import Random
from typing import Any

from opsem.differential.generating.solver import Solver
from opsem.differential.probing.axes import Axes
from opsem.differential.probing.probes import Among, Axis, Formula, Point, Run
from opsem.spec import Expr
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INT
from opsem.spec.terms import Term, conjuncts, variable

_TRIALS = (5, 6, 37)
"""Beside the neighbours of its own size. Below 5, a part of an axis may be 1 and so broadcast by accident."""
_ROUNDS = 6
"""Each may double a modulus."""
_PACKINGS = (2, 4, 8)
"""The values in one element, as of int4 in a byte or a word, where each block of values has a scale."""
_CEILINGS, _MOST_WORK = (37, 131, 1031), 1 << 24
"""An integer that sizes the results, as a padding does, stops at one of these before it costs that much."""
POWERS = Among(tuple(1 << k for k in range(17)))
_USUAL = sorted({*range(1, 8), *range(8, 512, 8), *range(512, 8192, 256), *POWERS.sizes})
"""The sizes that a kernel may have a list of."""
_USUAL_AXIS, _USUAL_INTEGER, _USUAL_GROWTH = 512, 128, 8
"""They are tried up to here, or to so many times the base. The work may grow as their square or cube."""


def _is_multiple(size: Any, of: Any) -> Any:
    return size % of == 0


def _claims(classes: Sequence[Axis], base: Point, given: Point) -> Iterator[Formula]:
    """Of those that explain as much, the first is taken, so the weakest come first."""
    for a, b in itertools.permutations(classes, 2):
        yield Formula(_is_multiple, (a, b))
        yield from (Formula(lambda x, y, k=k: x <= y + k, (a, b)) for k in (1, 0, -1))
        yield Formula(lambda x, y: 2 * x <= y, (a, b))
        yield Formula(lambda x, y, k=base[a] - base[b]: x == y + k, (a, b))
        if (ratio := -(-base[a] // max(base[b], 1))) > 1:
            yield Formula(lambda x, y, k=ratio: x == k * y, (a, b))
            for k in dict.fromkeys([ratio, 1 << (ratio - 1).bit_length(), given[a] // max(given[b], 1) or 1]):
                yield Formula(lambda x, y, k=k: y == (x + k - 1) // k, (a, b))
                yield Formula(lambda x, y, k=k: y == x // k, (a, b))
    for a in classes:
        yield from (
            Formula(lambda x, m=m: x % m == 0, (a,)) for m in range(2, min(base[a], 4096) + 1) if base[a] % m == 0
        )
        yield Formula(POWERS, (a,))
    for a, b, c in itertools.permutations(classes, 3):
        yield Formula(lambda x, y, z: x == (y + z - 1) // z, (a, b, c))
        yield from (Formula(lambda x, y, z, k=k: x == (k * y + z - 1) // z, (a, b, c)) for k in _PACKINGS)
        yield Formula(lambda x, y, z: x <= y * z, (a, b, c))
        if classes.index(b) < classes.index(c):
            ratio = base[a] // max(base[b] * base[c], 1)
            yield Formula(lambda x, y, z, k=ratio: x == k * y * z, (a, b, c))
            yield Formula(lambda x, y, z: x == y + z, (a, b, c))
            yield Formula(lambda x, y, z: y + z <= x, (a, b, c))
    integers = [axis for axis in classes if axis.position is None]
    for a, (b, c), d, k in itertools.product(classes, itertools.permutations(integers, 2), classes, (1, 2)):
        if len({a, b, c, d}) == 4:
            yield Formula(lambda x, y, z, w, k=k: x == (y + k * z) * w, (a, b, c, d))
    for a, parts, d in itertools.product(classes, itertools.combinations(integers, 3), classes):
        if len({a, *parts, d}) == 5:
            yield Formula(lambda x, q, k, v, width: x == (q + k + v) * width, (a, *parts, d))


def _holds(claim: Formula, point: Point) -> bool:
    try:
        return bool(claim.at(point))
    except ZeroDivisionError:
        return False


class Relations:
    """`known` has claims that structures bring, and `fixed` the classes that keep the example's size."""

    def __init__(self, axes: Axes, known: Sequence[Formula], fixed: Sequence[Axis]) -> None:
        self.axes, self.prober, self.known = axes, axes.prober, known
        base = self.prober.base
        self.longer = {axis: point for axis in axes.classes if axis not in fixed and (point := axes.longer(axis))}
        self.good, self.bad = [base, self.prober.given, *self.longer.values()], list[Point]()
        self._symbols = {axis: variable(str(axis), INT) for axis in axes.classes}
        self._conjuncts = cache(self._stated)
        self._tables = [axis for axis in self.longer if axis in axes.spare and axis.position is not None]
        self._tables = [axis for axis in self._tables if self.prober.run(self._with(base, axis, base[axis] + 1))]
        """The axes on which a surplus does no harm."""
        self._tight = [axis for axis in axes.classes if self._is_tight(axis)]
        free = [axis for axis in axes.classes if axis not in fixed and (base[axis] > 1 or axis in axes.growth)]
        self.free = [axis for axis in free if axis in self.longer or self._can_shrink(axis)]
        self._candidates = [*_claims(self.free, base, self.prober.given)]
        self.claims: list[Formula] = []
        self.least: dict[Axis, int] = {}
        self.most: dict[Axis, int] = {}
        for axis, point in self.longer.items():
            self._note(self._with(base, axis, point[axis]))
        self._explain()
        for turn in range(_ROUNDS):
            surprises = [axis for axis in self.free if self._explore(axis, turn)]
            if not self._refute() and not surprises:
                break
        for axis in self.free:
            self._loosen(axis)
        for axis in axes.classes:
            if axis not in self.free:
                self.least[axis] = self.most[axis] = self.prober.given[axis]
        for axis in axes.classes:
            self._list(axis)
        self.claims += self._equal_groups()

    def _equal_groups(self) -> list[Formula]:
        """Tensors of one shape that are each repeated over the same heads have as many groups, as Mamba's B and C."""
        divisors = [claim.axes for claim in self.claims if claim.function is _is_multiple]

        def places(axis: Axis) -> set[Any]:
            members = [each for each in self.axes.members(axis) if each.position is not None]
            return {(self.prober.tensors[name].shape, position) for name, position in members}

        pairs = [(a, b) for (x, a), (y, b) in itertools.combinations(divisors, 2) if x == y]
        return [Formula(operator.eq, (a, b)) for a, b in pairs if places(a) & places(b)]

    def _with(self, point: Point, axis: Axis, size: int) -> Point:
        return point | dict.fromkeys(self.axes.members(axis), size)

    def _can_shrink(self, axis: Axis) -> bool:
        base = self.prober.base
        sizes = [base[axis] // 2, base[axis] + 1, self.prober.given[axis]]
        points = [
            self._with(base, axis, size) for size in sizes if size != base[axis] and (size > 1 or axis.position is None)
        ]
        return any(point[axis] == self.prober.given[axis] or self._note(point) for point in points)

    def _is_tight(self, axis: Axis) -> bool:
        """Whether another size sets it exactly, though the reference would overlook a surplus."""
        base = self.prober.base
        is_needed = any(point[axis] > base[axis] for other, point in self.longer.items() if other != axis)
        is_overlooked = axis in self.longer and axis in self.axes.spare and base[axis] > 1
        return is_needed and is_overlooked and not self.prober.run(self._with(base, axis, base[axis] - 1))

    def _run(self, point: Point) -> Run:
        run = self.prober.run(point)
        roomier = point | {each: point[each] + 1 for axis in self._tables for each in self.axes.members(axis)}
        if run and self._is_misfit(roomier):
            return Run()  # a slice past the end had one row left, which was broadcast
        for axis in self._tight if run else ():
            if point[axis] > 1 and self.prober.run(self._with(point, axis, point[axis] - 1)).is_like(run):
                return Run()
        return run

    def _is_misfit(self, point: Point) -> bool:
        run = self.prober.run(point)
        return not run and not run.is_refused and self.prober.can_afford(point)

    def _note(self, point: Point) -> bool:
        if not self.prober.can_afford(point) or not all(_holds(claim, point) for claim in self.known):
            return False
        is_good = bool(self._run(point))
        if is_good and point not in self.good:
            self.good.append(point)
        elif not is_good and point not in self.bad:
            self.bad.append(point)
        return is_good

    def _explain(self) -> None:
        self.good = [point for point in self.good if point is self.prober.given or self._run(point)]
        probed = [point | self.prober.longest if point is self.prober.given else point for point in self.good]
        self._candidates = [claim for claim in self._candidates if all(_holds(claim, point) for point in probed)]
        lows = {axis: min(point[axis] for point in self.good) for axis in self.free}
        highs = {axis: max(point[axis] for point in self.good) for axis in self.free}
        floors = {Formula(partial(operator.le, n), (axis,)): (self.least, n) for axis, n in lows.items()}
        ceilings = {Formula(partial(operator.ge, n), (axis,)): (self.most, n) for axis, n in highs.items()}
        left, self.claims = self.bad, []
        self.least.clear()
        self.most.clear()
        while left and self.free:
            best = min([*floors, *ceilings, *self._candidates], key=lambda c: sum(_holds(c, point) for point in left))
            rest = [point for point in left if _holds(best, point)]
            if len(rest) == len(left):
                break
            if limit := (floors | ceilings).get(best):
                limit[0][best.axes[0]] = limit[1]
            else:
                self.claims.append(best)
            left = rest

    def _stated(self, claim: Formula) -> list[Term]:
        symbols = {axis: Expr(self._symbols[lead]) for axis, lead in self.axes.leader.items()}
        return [*conjuncts(simplify(claim.at(symbols).term))]

    def solved(self, axis: Axis, size: int, without: Sequence[Formula] = ()) -> Point | None:
        """The base with this size, as nearly as the other claims allow."""
        base, symbols = self.prober.base, self._symbols
        claims = [*self.known, *[claim for claim in self.claims if claim not in without]]
        terms = [term for claim in claims for term in self._conjuncts(claim)]
        for other, symbol in symbols.items():
            least = min(size, 1) if other == axis else min(self.least.get(other, 1), base[other])
            terms.append(simplify((Expr(symbol) >= least if other in self.free else Expr(symbol) == base[other]).term))
            if other != axis and other in self.most:
                terms.append(simplify((Expr(symbol) <= self.most[other]).term))
        solver = Solver(terms, [*symbols.values()])
        preferences = {symbol: size if other == axis else base[other] for other, symbol in symbols.items()}
        found = solver.solve(
            preferences | {solver.leader[symbols[axis]]: size}, Random(0), [solver.leader[symbols[axis]]]
        )
        return {other: found[symbols[lead]] for other, lead in self.axes.leader.items()} if found else None

    def _explore(self, axis: Axis, turn: int) -> bool:
        """Whether it met sizes that the claims did not foresee."""
        base, was = self.prober.base, len(self.bad)
        own, longest = base[axis], max(base[other] for other in self.free)
        far = 3 * own if self.prober.can_afford(self._with(base, axis, 3 * own)) else 2 * own
        sizes = [own + 1, *_TRIALS, own // 2, far, longest + 1] if self.bad else [own + 1, *_TRIALS[::2], longest + 1]
        for size in [
            size for size in dict.fromkeys(sizes) if _TRIALS[0] <= size <= max(3 * own, 300) or size == own + 1
        ]:
            point = self.solved(axis, size, self._own(axis) if turn == 0 else ())
            if point is None or point in self.bad or point in self.good:
                continue
            if not self._note(point) and self.axes.growth.get(axis):
                self._repair(point, axis)
            self._explain()
        return len(self.bad) > was

    def _own(self, axis: Axis) -> list[Formula]:
        return [claim for claim in self.claims if claim.axes == (axis,)]

    def _refute(self) -> bool:
        """Exploring stays within the claims, so it cannot show that one is too narrow, as a multiple for a ceiling."""
        was = len(self.good)
        while (point := next(self._counterexamples(), None)) is not None:
            self.good.append(point)
            self._explain()
        return len(self.good) > was

    def _counterexamples(self) -> Iterator[Point]:
        """Sizes that the reference takes, and that break just one claim."""
        base = self.prober.base
        for claim in self.claims:
            for axis in claim.axes:
                for size in (base[axis] - 1, base[axis] + 1, 2 * base[axis], _TRIALS[0]):
                    point = self.solved(axis, size, [claim]) if size > 1 else None
                    if point and not _holds(claim, point) and not self._run(point).is_blank:
                        yield point

    def _repair(self, point: Point, axis: Axis) -> None:
        """Look for another size that lets it have this one, or it would seem to be at fault alone."""
        size, base = point[axis], self.prober.base
        if self._tight and self._note(self._fitted(point, axis)):
            return
        for other in [other for other in self.longer if other != axis]:
            sizes = [size, size + base[other] - base[axis], size * max(2, base[other] // max(base[axis], 1))]
            for new in dict.fromkeys(sizes):
                repaired = self._with(point, other, new)
                if new > 1 and self.prober.can_afford(repaired) and self._run(repaired):
                    self._note(repaired)
                    return

    def _fitted(self, point: Point, axis: Axis) -> Point:
        """With each other axis that is set exactly as short as the reference lets it be."""
        base, tight = self.prober.base, [each for each in self._tight if each != axis]
        factor = max(-(-max(point[each], base[each]) // max(min(point[each], base[each]), 1)) for each in self.free)
        for each in tight:
            point = self._with(point, each, factor * base[each] + 1)
        ample = self.prober.run(point)

        def is_enough(each: Axis, size: int) -> bool:
            return self.prober.run(self._with(point, each, size)).is_like(ample)

        for each in tight if ample else ():
            point = self._with(
                point, each, 1 + bisect.bisect(range(1, point[each]), False, key=partial(is_enough, each))
            )
        return point

    def takes(self, axis: Axis, size: int) -> bool:
        point = self.solved(axis, size)
        run = self._run(point) if point and (size or point[axis] == 0) else Run()
        return bool(run) and (size > 0 or self.prober.run(self.prober.base).has_nan or not run.has_nan)

    def _loosen(self, axis: Axis) -> None:
        """Each end goes as far as the reference does."""
        least = min(point[axis] for point in self.good)
        if axis.name not in self.prober.tensors and all(each.position is None for each in self.axes.members(axis)):
            least = 0 if least == 0 or self.takes(axis, 0) else least
            self._limit_work(axis)
        if least > 1:
            least = (
                1
                if self.takes(axis, 1)
                else 2 + bisect.bisect(range(2, least), False, key=lambda n: self.takes(axis, n))
            )
        self.least[axis] = least
        beyond = [point[axis] for point in self.bad if point[axis] > self.most.get(axis, point[axis])]
        if beyond:
            self.most[axis] += bisect.bisect(
                range(self.most[axis] + 1, min(beyond)), False, key=lambda n: not self.takes(axis, n)
            )
            if self.takes(axis, min(beyond)):
                del self.most[axis]

    def _admits(self, axis: Axis, size: int) -> bool:
        """As far as the claims of it alone go."""
        is_within = self.least[axis] <= size <= self.most.get(axis, size)
        return is_within and all(_holds(claim, {axis: size}) for claim in self._own(axis))

    def _list(self, axis: Axis) -> None:
        """If the kernel takes usual sizes that the claims leave out, a list of those that it takes replaces them."""
        base = self.prober.base
        if all(self._admits(axis, point[axis]) for point in self.bad if self.prober.run(point).is_refused):
            return

        def is_taken(size: int) -> bool:
            point = self.solved(axis, size, self._own(axis)) if axis in self.free else self._with(base, axis, size)
            return point is not None and point[axis] == size and self._note(point)

        is_integer = all(each.position is None for each in self.axes.members(axis))
        most = max(_USUAL_INTEGER if is_integer else _USUAL_AXIS, _USUAL_GROWTH * base[axis])
        usual = [size for size in _USUAL if size <= most]
        if not any(is_taken(size) for size in usual if not self._admits(axis, size)):
            return
        untried = [size for size in _USUAL if size > most and self._admits(axis, size)]
        sizes = sorted({*filter(is_taken, usual), *untried, *[point[axis] for point in self.good]})
        self._keep_among(axis, sizes)
        self.longer.setdefault(axis, next(point for point in reversed(self.good) if point[axis] != base[axis]))

    def offer(self, axis: Axis, sizes: Sequence[int]) -> None:
        """A fixed size may also be any of these that is taken."""
        taken = {size for size in sizes if self.prober.run(self._with(self.prober.base, axis, size))}
        if taken - {self.prober.given[axis]}:
            self._keep_among(axis, sorted({*taken, self.prober.given[axis]}))

    def _keep_among(self, axis: Axis, sizes: Sequence[int]) -> None:
        self.claims = [*[claim for claim in self.claims if claim.axes != (axis,)], Formula(Among((*sizes,)), (axis,))]
        self.least[axis], self.most[axis] = sizes[0], sizes[-1]

    def _limit_work(self, axis: Axis) -> None:
        usual = self.prober.run(self.prober.base).work.total()
        for ceiling in [size for size in _CEILINGS if size > self.prober.base[axis]]:
            point = self.solved(axis, ceiling)
            work = self.prober.run(point).work.total() if point else 0
            if work <= 2 * usual:
                return
            if work * 4**3 > _MOST_WORK or ceiling == _CEILINGS[-1]:  # the next may add to three axes
                self.most[axis] = min(self.most.get(axis, ceiling), max(ceiling, self.prober.given[axis]))
                return
