"""Which axes have to be equal. That follows from which others each needs in order to grow."""

import itertools
import re
from collections.abc import Iterable

import numpy as np

from opsem.differential.dtypes import is_float
from opsem.differential.probing.growth import grown, growth_of, use_spare_room
from opsem.differential.probing.probes import RAGGED, Axis, Formula, Point, Prober, is_integers

NAMES_A_SIZE = re.compile(r"dim|head|^n(um)?_(?!items|valid|non_)|(block|page|batch|hidden)_size|len|^[A-Z]$")
"""A Python integer with such a name is no coincidence if it equals an axis, even where the reference runs without."""
NAMES_SPLITS = re.compile(r"splits|split_?k|num_warps", re.IGNORECASE)
"""One with such a name says how many share the work, which is a kernel's own affair."""
_NAMES_A_BLOCK = re.compile(r"(block|page)_size")
_NAMES_NO_BATCH = re.compile(r"group|head")
_PRIMES = (37, 41)
"""No usual count of heads makes up for so many rows."""


class Axes:
    """Equal axes make a class, which the first of them leads. Without `widens`, only a batch of 1 is made longer."""

    def __init__(self, prober: Prober, widens: bool) -> None:
        self.prober = prober
        self.leader = {axis: axis for axis in prober.base}
        if widens:
            use_spare_room(prober)
        self._lengthen_ones(widens)
        self._part_equal_offsets()
        base, usual = prober.base, prober.run(prober.base)
        self.growth = growth_of(prober)
        self.claims = self._match_indices()
        """How classes relate, where probing their sizes would not show it."""
        runs = {axis: prober.run(base | changes) for axis, changes in self.growth.items() if changes}
        self.mixing = {axis for axis, run in runs.items() if not run.starts_like(usual)}
        """Those whose further elements change the results of the others, as in a sum."""
        self.spare = {axis for axis, run in runs.items() if run.is_like(usual)}
        """Those whose further elements are not used."""
        self.ignored = {axis for axis in self.spare if self._is_ignored(axis)}
        self._tie_equal()
        for axis in [axis for axis in self.classes if axis in self.spare and axis.position is not None]:
            self.tie([axis, *[other for other in self.twins(axis) if self._cuts_short(axis, other)]])
        self._tie_keys_to_values()
        for lead in self.classes if widens else ():
            self._free_queries(lead)
        ragged = {name: each.kind for name, each in prober.structures.items() if each.kind in RAGGED}
        self.unfit = {(name, kind) for name, kind in ragged.items() if not self._fits(name)}
        """The guesses at packed sequences that are wrong. Nothing else here can then be trusted."""
        self.broadcasts = self._broadcasts() if widens else {}
        """For an axis of 1 that broadcasts, the axis that it may also be as long as."""

    def _match_indices(self) -> list[Formula]:
        """A reshape to -1 takes twice the rows for as many indices, which no caller means. A prime count shows it."""
        prober, base, products = self.prober, self.prober.base, []
        names = [name for name, x in prober.tensors.items() if is_integers(x) and name not in prober.structures]
        for count in [Axis(name, prober.tensors[name].ndim - 1) for name in names]:
            prime = next(n for n in _PRIMES if n != base.get(count))
            if not self.growth.get(count):
                continue
            twins = [axis for axis in grown(prober, base, {count: prime}, None) or () if axis in self.twins(count)]
            self._grow_together([axis for axis in twins if self._may_count_rows(axis)])
            for a, b in [(Axis(name, 0), Axis(name, 1)) for name in prober.tensors if name != count.name]:
                product = Formula(lambda n, rows, columns: n == rows * columns, (count, a, b))
                if not (self.growth.get(a) and self.growth.get(b) and product.at(base) and product.at(prober.given)):
                    continue
                more = base | dict.fromkeys(self.growth[a] or (), prime)
                if prober.run(more | {count: prime * base[b]}) and not prober.run(more | {count: base[count]}):
                    self.growth[count] = (self.growth[a] or {}) | {count: 2 * base[count]}
                    for axis in (a, b):
                        self.growth[axis] = (self.growth[axis] or {}) | {count: 2 * base[count]}
                    products.append(product)
        return products

    def _may_count_rows(self, axis: Axis) -> bool:
        """A Python integer does not, nor the last axis of a matrix of floats."""
        if axis.position is None:
            return False
        is_width = axis.position > 0 and self.is_last(axis)
        return not (is_width and is_float(self.prober.tensors[axis.name].dtype))

    def _grow_together(self, twins: list[Axis]) -> None:
        for axis in twins:
            if changes := self.growth.get(axis):
                self.growth[axis] = changes | dict.fromkeys(twins, changes[axis])

    def _per_element(self) -> set[Axis]:
        """Where each sequence has one element, as in decoding, the axes that follow the elements and not the count."""
        prober, found = self.prober, set()
        for name in [name for name, each in prober.structures.items() if each.kind in RAGGED]:
            total = Axis(name)
            if Axis(name, 0) in self.twins(total) and (changes := self.growth[total]):
                packed = self.spare.intersection(self._packed(total))
                found |= {axis for axis in packed if axis in changes or self._holds_elements(axis, changes)}
        return found

    def _holds_elements(self, axis: Axis, longer: Point) -> bool:
        """Whether making it as long as a greater total matters, though a slice past its end raises no error."""
        prober, size = self.prober, next(iter(longer.values()))
        is_spare = prober.run(prober.base | {axis: size}).is_like(prober.run(prober.base))
        return is_spare and not prober.run(prober.base | longer | {axis: size}).is_like(
            prober.run(prober.base | longer)
        )

    def tie(self, axes: Iterable[Axis]) -> None:
        leaders = {self.leader[axis] for axis in axes}
        first = next((axis for axis in self.leader if axis in leaders), None)
        self.leader = {axis: first if first and lead in leaders else lead for axis, lead in self.leader.items()}

    @property
    def classes(self) -> list[Axis]:
        return [*dict.fromkeys(self.leader.values())]

    def members(self, axis: Axis) -> list[Axis]:
        return [other for other, lead in self.leader.items() if lead == self.leader[axis]]

    def twins(self, axis: Axis) -> list[Axis]:
        """Those that are as long in the example."""
        base, given = self.prober.base, self.prober.given
        return [other for other in base if (base[other], given[other]) == (base[axis], given[axis])]

    def longer(self, *axes: Axis) -> Point | None:
        """The base with the classes of these axes grown, if the reference takes that."""
        base, point = self.prober.base, dict(self.prober.base)
        for axis in axes:
            changes: Point = {}
            for member in self.members(axis):
                changes |= self.growth.get(member) or {}
            if not changes:
                return None
            for changed, size in changes.items():
                point |= dict.fromkeys(self.members(changed), max(size, point[changed]))
        return point if point != base and self.prober.run(point) else None

    def _is_vector(self, name: str) -> bool:
        """Whether its axes of 1 are only there to place one number, or one row of them, among other tensors' axes."""
        x, ones = self.prober.tensors[name], self.prober.tensors[name].shape.count(1)
        is_first = name == next(iter(self.prober.tensors))
        return is_float(x.dtype) and not is_first and (x.size == 1 or (ones > 1 and x.ndim - ones < 2))

    def _lengthen_ones(self, widens: bool) -> None:
        prober = self.prober
        ones = [axis for axis, size in prober.base.items() if size == 1 and axis.position is not None]
        ones = [axis for axis in ones if not self._is_vector(axis.name)]
        totals = [Axis(name) for name in prober.structures if prober.base.get(Axis(name)) == 1]
        for seed in [*totals, *ones] if widens else [axis for axis in ones if axis == next(iter(prober.base))]:
            size = next(n for n in itertools.count(3, 2) if n not in prober.base.values())
            changes = grown(prober, prober.base, {seed: size}, {}) if prober.base[seed] == 1 else None
            if changes is None:
                continue
            for other in ones:  # it would broadcast, which the example does not show
                is_new = prober.base[other] == 1 and all(other.name != axis.name for axis in changes)
                point = prober.base | changes | {other: size}
                follows = is_new and prober.run(point) and not prober.run(point | {other: size + 2})
                may_be_packed = is_new and seed in totals and other.position == 0
                if follows or (may_be_packed and self._holds_elements(other, changes)):
                    changes[other] = size
            self.tie(axis for axis in changes if prober.base[axis] == 1)
            prober.rebase(prober.base | changes)

    def _part_equal_offsets(self) -> None:
        """There may be as many keys as queries only in the example. The base then gets more of them."""
        structures = self.prober.structures
        measured = {each.follows for each in structures.values() if each.kind == "longest"}
        for name, structure in structures.items():
            of = structure.follows
            if not of or structure.is_longer or structure.kind != "offsets" or (name in measured) != (of in measured):
                continue  # one `max_seqlen` for both says that they are the same
            for longer, shorter in ((name, of), (of, name)):
                if point := self._with_longer_sequences(Axis(longer)):
                    structure.follows = None
                    structures[longer].follows, structures[longer].is_longer = shorter, True
                    self.prober.rebase(point)
                    break

    def _with_longer_sequences(self, total: Axis) -> Point | None:
        """Slices past the end raise no error, so all the packed axes grow, and those that need not go back."""
        prober, size = self.prober, self.prober.base[total]
        packed = self._packed(total)
        point = prober.base | dict.fromkeys([total, *packed], 2 * size)
        full = prober.changed(point, {})
        needless = [axis for axis in packed if full.starts_like(prober.changed(point | {axis: size}, {}))]
        point |= dict.fromkeys(needless, size)
        run = prober.run(point) if 0 < len(needless) < len(packed) else None
        return point if run and (not run.has_nan or prober.run(prober.base).has_nan) else None

    def _packed(self, total: Axis) -> list[Axis]:
        """Of each other tensor, the first axis that is as long as the sequences together."""
        axes = [axis for axis in self.twins(total) if axis.position is not None]
        axes = [axis for axis in axes if axis.name not in self.prober.structures]
        return [*{axis.name: axis for axis in reversed(axes)}.values()]

    def _is_ignored(self, axis: Axis) -> bool:
        """Whether the reference makes no use of the argument, which a kernel may still need."""
        prober, (name, position) = self.prober, axis
        usual = prober.run(prober.base)
        if name not in prober.tensors:
            small = prober.changed(prober.base, {name: 1 + (prober.base[axis] == 1)})
            return not small or small.is_like(usual)
        is_spare = all(other in self.spare for other in prober.base if other.name == name)
        return (
            is_spare
            and position is not None
            and prober.changed(prober.base, {name: 0 * prober.values[name]}).is_like(usual)
        )

    def _tie_equal(self) -> None:
        """A reference that only needs one axis to be no shorter than another has no use for the rest of it."""
        prober = self.prober
        per_element = self._per_element()
        self.spare -= per_element
        vectors = {Axis(name, 0) for name, x in prober.tensors.items() if is_integers(x) and x.ndim} - per_element
        for axis, changes in self.growth.items():
            twins = self.twins(axis)
            for other in changes or ():
                is_mutual = axis in (self.growth.get(other) or {axis: 0})
                is_used = other in self.mixing or self._is_part(axis, other)
                if other in twins and (is_mutual or not is_used or other in vectors):
                    self.tie([axis, other])
            if changes is None:
                self.tie(other for other in twins if not self.growth.get(other) and prober.base[axis] > 1)
            if axis in vectors:
                self.tie(other for other in twins if other in vectors)
            if axis in self.spare and axis.name in prober.tensors:
                self.tie(other for other in twins if self._are_spare_alike(axis, other))
            if prober.base[axis] > 1:
                self.tie([axis, *[other for other in twins if self._may_state(axis, other)]])
        for name, structure in prober.structures.items():
            if structure.kind in RAGGED:
                structure.total = self._as_sections(Axis(name))
                if structure.total is None:
                    self._tie_total(Axis(name))
                count = Axis(name, 0)
                if len(self.growth.get(count) or ()) == 1:  # a `zip` stops at the shorter, with no error
                    items = [each for each in self.twins(count) if each in self.spare and not each.position]
                    self.tie([count, *[each for each in items if not self._is_table(each)]])
            if structure.follows and name in prober.tensors:
                self.tie([Axis(name, 0), Axis(structure.follows, 0)])

    def _are_spare_alike(self, axis: Axis, other: Axis) -> bool:
        """The rows of a table and its width are not, nor the scales of two different axes."""
        if other not in self.spare or other.name not in self.prober.tensors:
            return False
        if self._is_table(axis) != self._is_table(other):
            return False
        needs = [changes for seed, changes in self.growth.items() if changes and seed not in (axis, other)]
        if axis.name == other.name and not any(axis in each for each in needs):  # as a cache's pages and their size
            return False
        return axis.position == other.position or all((axis in each) == (other in each) for each in needs)

    def _cuts_short(self, axis: Axis, other: Axis) -> bool:
        """Whether the other only gets its due if this one grows too, as scores for more experts than have weights."""
        if other not in self.mixing or other.position is None or self.leader[axis] == self.leader[other]:
            return False
        alone, both = self.longer(other), self.longer(other, axis)
        return bool(alone and both and not self.prober.run(both).is_like(self.prober.run(alone)))

    def _is_table(self, axis: Axis) -> bool:
        """Whether rows of floats are looked up, where other first axes of their length are gone through together."""
        prober = self.prober
        if axis.position != 0 or axis in self.ignored or not is_float(prober.tensors[axis.name].dtype):
            return False
        firsts = [each for each in self.twins(axis) if each.position == 0]
        firsts = [each for each in firsts if each in self.spare or each.name in prober.structures]
        point = prober.base | dict.fromkeys(firsts, 2 * prober.base[axis])
        run = prober.run(point)
        is_longer = bool(run) and not run.is_like(prober.run(prober.base))
        return is_longer and run.is_like(prober.run(point | {axis: prober.base[axis]}))

    def _may_state(self, axis: Axis, size: Axis) -> bool:
        """Whether a kernel may take it for this size, though the reference runs where they differ."""
        if size.position is None:
            return False
        if axis in self.ignored:
            return size in self.ignored or not NAMES_SPLITS.search(axis.name)
        if axis.name in self.prober.tensors or not NAMES_A_SIZE.search(axis.name):
            return False
        is_width = self.is_last(size) and _NAMES_A_BLOCK.search(axis.name)
        is_batch = size == next(iter(self.prober.base)) and _NAMES_NO_BATCH.search(axis.name)
        is_unrelated = axis not in self.spare and (size in self.spare or is_width or is_batch)
        return not (is_unrelated or self._is_part(size, axis) or self._is_part(axis, size))

    def _is_part(self, part: Axis, whole: Axis) -> bool:
        """Whether a width is that of a slice, as in a partial rotary embedding. A loop's count is not."""
        prober = self.prober
        for name, position in (part, whole):
            x = prober.tensors.get(name)
            if x is not None and (not is_float(x.dtype) or position != x.ndim - 1):
                return False
        if whole not in (self.growth.get(part) or ()) or part in (self.growth.get(whole) or [part]):
            return False
        is_loop = prober.run(prober.base | (self.growth[part] or {})).progress != prober.run(prober.base).progress
        return whole.position != 0 and whole not in self.spare and not is_loop

    def _are_keys_and_values(self, names: tuple[str, str]) -> bool:
        (keys, values), (x, y) = map(str.lower, names), map(self.prober.tensors.__getitem__, names)
        renamed = keys.replace("key", "value"), keys.replace("k", "v", 1)
        return values in renamed and keys != values and x.shape == y.shape and x.ndim > 0

    def _tie_keys_to_values(self) -> None:
        """No caller gives them other heads, pages or lengths. Their last axes do differ in some models."""
        prober = self.prober
        for first, second in filter(self._are_keys_and_values, itertools.permutations(prober.tensors, 2)):
            for pair in ([Axis(first, k), Axis(second, k)] for k in range(prober.tensors[first].ndim - 1)):
                self.tie(pair if pair[1] in self.twins(pair[0]) else [])

    def _tie_total(self, total: Axis) -> None:
        """Slices past the end raise no error, so the packed axes need not have grown with it."""
        packed, counting = self._packed(total), self.members(Axis(total.name, 0))
        packed = [axis for axis in packed if axis not in counting] or packed
        self.tie([total, *([axis for axis in packed if axis not in self.mixing] or packed)])

    def _as_sections(self, total: Axis) -> Formula | None:
        """The total, if the reference insists that it is half of a width, whatever else happens to be as long."""
        prober, changes = self.prober, self.growth.get(total) or {}
        axes = [axis for axis in changes if axis.position is not None]
        if any(axis in self.twins(total) for axis in axes) or prober.run(prober.base | {total: prober.base[total] - 1}):
            return None
        widths = [axis for axis in axes if prober.base[axis] == 2 * prober.base[total]]
        return Formula(lambda width: width // 2, (widths[0],)) if widths else None

    def _fits(self, name: str) -> bool:
        """Whether sequences have an axis to lie on, other than the one that counts them."""
        structure, members = self.prober.structures[name], self.members(Axis(name))
        if all(axis.position is None for axis in members):
            return structure.total is not None
        return structure.kind == "offsets" or Axis(name, 0) not in members

    def _free_queries(self, lead: Axis) -> None:
        """One query may broadcast against keys that are otherwise as many. It then has one result, from them all.

        An operand of 1 that is just repeated, as in a sum of two tensors, leaves the results as long as they were.
        """
        prober, members, size = self.prober, self.members(lead), self.prober.base[lead]
        if len(members) < 2 or any(k is None or is_integers(prober.tensors[name]) for name, k in members):
            return
        ones = prober.base | dict.fromkeys(members, 1)
        single = prober.run(ones)
        if not single or single.shapes == prober.run(prober.base).shapes:
            return

        def stays_single(keys: Iterable[Axis]) -> bool:
            run = prober.run(ones | dict.fromkeys(keys, size))
            return run.shapes == single.shapes and not run.is_like(single)

        ways = (grown(prober, ones, {seed: size}, None) for seed in members)
        keys = next(([*way] for way in ways if way and way.keys() < {*members} and stays_single(way)), [])
        for axis in members if keys else ():
            if axis not in keys and stays_single([*keys, axis]):
                keys.append(axis)
        queries = [axis for axis in members if axis not in keys]
        if any(self._are_keys_and_values((a.name, b.name)) for a in queries for b in keys):
            return
        if keys and not self.is_last(queries[0]) and self._places_keys(ones | dict.fromkeys(keys, size), keys):
            self.leader |= {axis: axis for axis in members}
            self.tie(keys)
            self.tie(queries)
            self.claims.append(Formula(lambda q, k: (q == 1) | (q == k), (queries[0], self.leader[keys[0]])))

    def is_last(self, axis: Axis) -> bool:
        """That one is usually a width."""
        return axis.position == self.prober.tensors[axis.name].ndim - 1

    def _places_keys(self, point: Point, keys: list[Axis]) -> bool:
        """Whether one query is meant: it has a branch, or the keys' order counts. A square mask just vanishes at 1."""
        prober = self.prober
        run, flipped = prober.run(point), prober.arguments(point)
        for name, position in keys:
            flipped[name] = np.flip(flipped[name], position)
        return run.progress != prober.run(prober.base).progress or not prober.attempt(flipped).is_like(run)

    def limits_longest(self, name: str) -> bool:
        """Whether a table has to be long enough for each one of these sequences, as one of positions does."""
        prober, own = self.prober, [*self.members(Axis(name)), *self.members(Axis(name, 0))]
        shortest = prober.base | dict.fromkeys(self.members(Axis(name)), prober.base[Axis(name, 0)])
        tables = [axis for axis in self.classes if axis in self.spare and axis.position is not None and axis not in own]
        cuts = [dict.fromkeys(self.members(axis), size) for axis in tables for size in (1, 2)]
        return any(not prober.run(prober.base | cut) and prober.run(shortest | cut) for cut in cuts)

    def _broadcasts(self) -> dict[Axis, Axis]:
        """Not for the last axis, or a tensor with one long axis: those are a scale for each row or column."""
        prober, found = self.prober, {}
        for axis in [axis for axis in prober.base if axis not in self.growth and axis.position is not None]:
            shape = prober.shape(axis.name, prober.base)
            if axis.position == len(shape) - 1 or len(shape) - shape.count(1) < 2:
                continue
            for other in [other for other in self.classes if prober.base[other] > 1 and other.position is not None]:
                point = self.longer(other) or prober.base
                if other.name != axis.name and prober.run(point | {axis: point[other]}):
                    found[axis] = other
                    break
        return found
