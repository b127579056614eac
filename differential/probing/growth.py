"""Making an axis longer, with as few others as the reference needs to go on."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from opsem.differential.probing.probes import KEPT_AXES, Axis, Point, Prober

type Growth = dict[Axis, Point | None]
"""For each axis, the changes with which it can be longer."""


def _moves(
    prober: Prober, base: Point, seed: Axis, target: int, changes: Point, known: Growth | None
) -> Iterator[Point]:
    """What else might have to grow: axes of its length, and given `known`, others in proportion or by as much."""
    size = base[seed]
    others = [axis for axis in base if axis not in changes]

    def place(axis: Axis, from_end: bool) -> int | None:
        return None if axis.position is None else axis.position - from_end * prober.tensors[axis.name].ndim

    def subsets(axes: list[Axis], like: Axis) -> Iterator[Iterable[Axis]]:
        yield from ([axis] for axis in axes)
        yield from ([axis for axis in axes if place(axis, end) == place(like, end)] for end in (False, True))
        yield axes

    equal = [axis for axis in others if base[axis] == size]
    for axes in (*subsets(equal, seed), *itertools.islice(itertools.combinations(equal, 2), 45)):
        yield dict.fromkeys(axes, target)
    if known is None:
        return
    ways = {axis: way for axis, way in known.items() if way}
    partners = {
        axis: [each for each in way if base[each] == base[axis] and axis in ways.get(each, ())]
        for axis, way in ways.items()
    }
    moves = []
    # A count of heads may add to a width that holds others too, and twice over for keys and values.
    widths = [base[axis] for axis in others if axis.name not in prober.tensors and seed.name not in prober.tensors]
    steps = [1, *[times * width for width in widths for times in (1, 2)]]
    for length in dict.fromkeys(base[axis] for axis in others if base[axis] != size):
        group = [axis for axis in others if base[axis] == length]
        sums = [length + (target - size) * step for step in steps]
        for new in dict.fromkeys([length * target // (size or 1), *sums]):
            for axes in subsets(group, group[0]):
                moves.append({each: new for axis in axes for each in partners.get(axis, [axis])})

    def is_unlikely(move: Point) -> tuple[bool, bool]:
        """A caller adds blocks before making them larger, and makes up for a width with no further rows."""
        adds_rows = seed.position != 0 and any(axis.position == 0 for axis in move)
        return any(axis.name not in prober.tensors for axis in move), adds_rows

    yield from sorted(moves, key=is_unlikely)
    yield from (way for way in ways.values() if way.keys().isdisjoint(changes))


def grown(prober: Prober, base: Point, changes: Point, known: Growth | None) -> Point | None:
    """The changes with which the first of these can be made. Each that is added gets the reference past an error."""
    seed, target = next(iter(changes.items()))
    run = prober.run(base | changes)
    while not run:
        best = None
        for move in _moves(prober, base, seed, target, changes, known):
            further = prober.run(base | changes | move)
            if further or further.progress > run.progress:
                best = move, further
                break
            if best is None and further.progress == run.progress and further.error != run.error:
                best = move, further  # one operation may have several operands to complain of
        if best is None:
            return None
        changes, run = changes | best[0], best[1]
    changes = _fewest(changes, lambda fewer: bool(prober.run(base | fewer)))
    return _past_reshapes(prober, base, changes)


def _fewest(changes: Point, suffice: Callable[[Point], bool]) -> Point:
    for axis in [*changes][1:]:
        fewer = {other: size for other, size in changes.items() if other != axis}
        changes = fewer if suffice(fewer) else changes
    return changes


def _past_reshapes(prober: Prober, base: Point, changes: Point) -> Point:
    """`cache.view(-1, heads, width)` takes a wider cache for a longer one, which no caller means."""
    (seed, target), usual = next(iter(changes.items())), prober.run(base).work[KEPT_AXES]

    def keeps_axes(others: Point) -> bool:
        run = prober.run(base | others)
        return bool(run) and run.work[KEPT_AXES] >= usual

    if seed.position is None or keeps_axes(changes):
        return changes
    equal = [axis for axis in base if axis.position is not None and base[axis] == base[seed]]
    alike = [axis for axis in equal if prober.place(axis) == prober.place(seed)]
    ways = (changes | dict.fromkeys(axes, target) for axes in (alike, equal))
    return next((_fewest(way, keeps_axes) for way in ways if keeps_axes(way)), changes)


def growth_of(prober: Prober) -> Growth:
    """Equal axes are found first. Otherwise a reshape would let any axis make up for another."""
    base = prober.base
    targets = {axis: max(2 * n, n + 2) for axis, n in base.items() if n > 1 or axis.position is None}
    found = {axis: grown(prober, base, {axis: target}, None) for axis, target in targets.items()}
    _part(prober, found)
    usual = prober.run(base)
    for axis in [axis for axis in found if found[axis] is None]:
        found[axis] = grown(prober, base, {axis: targets[axis]}, found)
    for axis in [axis for axis in found if found[axis] is None]:
        # Several scales or tables may be too short at once, and a surplus does no harm.
        room = {each: n for each, n in targets.items() if prober.run(base | {each: n}).is_like(usual)}
        found[axis] = grown(prober, base, {axis: targets[axis]} | room, found)
    for axis in [axis for axis in found if found[axis] is None]:  # the search may only get there from another
        found[axis] = next((changes for changes in found.values() if changes and axis in changes), None)
    _part(prober, found)
    return found


def _part(prober: Prober, found: Growth) -> None:
    """Where the search has taken another axis along, another way may do without it."""
    for axis, other in itertools.permutations(found, 2):
        changes, apart = found[axis] or {}, found[other] or {}
        if other in changes and apart and axis not in apart and prober.base[other] == prober.base[axis]:
            fewer = {each: size for each, size in changes.items() if each not in apart}
            ways = [fewer, *[way for way in found.values() if way and axis in way and other not in way]]
            found[axis] = next((way for way in ways if prober.run(prober.base | way)), changes)


def use_spare_room(prober: Prober) -> None:
    """Where one scale serves a whole block, a base within one block hides that. It then gets a second block."""
    base, usual = prober.base, prober.run(prober.base)
    axes = [axis for axis in base if axis.position is not None]
    hiding = [axis for axis in axes if base[axis] == 1 or base != prober.given]
    roomy = [axis for axis in hiding if all(prober.run(base | {axis: n}).is_like(usual) for n in (1, 2))]
    roomy = [axis for axis in roomy if axis.name not in prober.structures]
    start = base | dict.fromkeys(roomy, 2)
    found: Point = {}
    for seed in [axis for axis in axes if roomy and axis not in roomy]:
        moved = grown(prober, start, {seed: 2 * base[seed]}, None) if seed not in found else None
        size = base[seed]
        while moved and size <= prober.given[seed]:
            size *= 2
            longer = start | dict.fromkeys(moved, size)
            if not (run := prober.run(longer)):
                break
            if needed := [axis for axis in roomy if not prober.run(longer | {axis: 1}).is_like(run)]:
                found |= dict.fromkeys(moved, size) | dict.fromkeys(needed, 2)
                break
    if found and prober.run(base | found):
        prober.rebase(base | found)
        prober.use_fractions()  # or the second block would have the first one's scale
