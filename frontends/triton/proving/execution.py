"""One launch on terms: one generic lane, of one generic program, in one generic turn of each loop.

Integers are exact, as they are while nothing wraps. Each int32 whose value is used is noted for the goal `overflow`.
What is not needed to follow an address, or is not modelled, becomes a function of its own that nothing is known of.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.flow import ACCESSES, IGNORED, mask_place
from opsem.frontends.triton.ir import Block, Op, Type, Value
from opsem.frontends.triton.proving import elements
from opsem.frontends.triton.proving.definitions import Definitions, chosen
from opsem.frontends.triton.proving.proving import BRIEF, Prover
from opsem.frontends.triton.proving.symbols import at_least, below, offset_of, packed, product, symbol, total, unpacked
from opsem.frontends.triton.running.tiles import dtype_of
from opsem.spec.simplify import build, inside, minus, op, over, replace, rewrite
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, bind, conjuncts, const, variable

NO_OTHER = "a masked load with no `other`"
_LEAST_GENERALISED = 8
"""One less than a block of this size or more, as in a division that rounds up, is taken to come from the block."""


class Used(NamedTuple):
    """An int32, which has to fit where the condition holds."""

    term: Term
    value: Value
    condition: Term = TRUE


class TermTile(NamedTuple):
    term: Term
    """In the variables of its lanes. For a pointer, the offset in elements."""
    used: frozenset[Used] = frozenset()
    base: int | None = None
    """For a pointer, the place of its tensor among the parameters."""

    def at(self, lanes: Mapping[Term, Term]) -> TermTile:
        used = frozenset(Used(replace(u.term, lanes), u.value, replace(u.condition, lanes)) for u in self.used)
        return TermTile(replace(self.term, lanes), used, self.base)


@dataclass(frozen=True)
class Context:
    programs: tuple[Term, ...]
    turns: tuple[Term, ...] = ()
    """Of the loops round it, outermost first."""
    facts: tuple[Term, ...] = ()

    def given(self, *facts: Term) -> Context:
        return Context(self.programs, self.turns, conjuncts(*self.facts, *facts))


@dataclass(frozen=True, eq=False)
class TermAccess:
    op: Op
    base: int
    offset: Term
    programs: tuple[Term, ...]
    turns: tuple[Term, ...]
    lanes: tuple[Term, ...]
    facts: tuple[Term, ...]
    """When it takes place: the ranges of those variables, the branches round it, and its mask."""
    stored: Term | None


def lane(axis: int) -> Term:
    return symbol(f"lane{axis}")


@dataclass
class Execution:
    name: str
    """It sets this launch's functions apart from those of others."""
    prover: Prover
    definitions: Definitions
    constants: elements.Constants
    blocks: Mapping[int, Term]
    """Numbers that are written as the terms that they equal here, so that a claim serves for every block size."""
    read: Callable[[TermAccess], Term]
    is_fixed: Callable[[TermAccess], bool]
    """Whether `read` can be asked at once, as nothing in this launch writes to the tensor."""
    widening: Callable[[Value], set[Term]]
    """The sizes that would make an int32 an int64, if Triton had to pass one of them as that."""
    accesses: list[TermAccess] = field(default_factory=list)
    used: list[tuple[tuple[Term, ...], Used]] = field(default_factory=list)
    ids: list[Term] = field(default_factory=list)
    """Of the program, on each axis of the grid."""
    _values: dict[Value, TermTile] = field(default_factory=dict)
    _count: int = 0
    _rehearsal: Term | None = None
    """While a loop is run only to see how it advances: a variable that marks whatever is not known of it."""

    def run(self, function: Op, arguments: Sequence[TermTile], grid: Sequence[Term]) -> None:
        self._grid = grid
        self.ids = [ZERO if size is ONE else symbol(f"program_id({axis})") for axis, size in enumerate(grid)]
        programs = tuple(own for own in self.ids if own is not ZERO)
        self._block(function.body(), arguments, Context(programs).given(*map(inside, self.ids, grid, strict=True)))

    def _block(self, block: Block, arguments: Sequence[TermTile], scope: Context) -> Sequence[TermTile]:
        self._values.update(zip(block.arguments, arguments, strict=True))
        results: Sequence[TermTile] = ()
        for each in block.ops:
            tiles = [self._values[value] for value in each.operands]
            found = _RULES.get(each.name, Execution._elementwise)(self, each, tiles, scope)
            results = [found] if isinstance(found, TermTile) else found
            self._values.update(zip(each.results, results, strict=False))
        return results

    def _number(self, number: int) -> Term:
        if number + 1 in self.blocks and number + 1 >= _LEAST_GENERALISED:
            return minus(self.blocks[number + 1], ONE)
        return self.blocks.get(number, const(number))

    def _lanes(self, kind: Type) -> list[Term]:
        return [lane(axis) if size > 1 else ZERO for axis, size in enumerate(kind.shape)]

    def _ranges(self, kind: Type) -> list[Term]:
        return [inside(own, self._number(size)) for own, size in zip(self._lanes(kind), kind.shape, strict=True)]

    def _named(self, at: Op, kind: Type, scope: Context, meaning: Callable[[], Term] | str) -> Term:
        """A function of the program, the turns and the lanes. `meaning` gives its value, or says what it stands for."""
        self._count += 1
        lanes = [own for own in self._lanes(kind) if own is not ZERO]
        variables = [*scope.programs, *scope.turns, *lanes]
        if self._rehearsal is not None:
            return Definitions().add(f"rehearsed {self._count}", elements.sort_of(kind), [self._rehearsal, *lanes], "")
        meaning = f"{meaning} (at {at.location})" if isinstance(meaning, str) else meaning
        return self.definitions.add(f"{self.name}.{self._count}", elements.sort_of(kind), variables, meaning)

    def _unknown(self, at: Op, scope: Context, what: str | None = None) -> list[TermTile]:
        if any(value.type.is_pointer for value in at.results):
            raise Unsupported(f"a pointer from {what or at.name} (at {at.location})")
        return [TermTile(self._named(at, value.type, scope, what or at.name)) for value in at.results]

    def _exact(self, value: Value, tile: TermTile) -> frozenset[Used]:
        """What has to fit for this operand to be the very integer that its term is."""
        is_int32 = value.type.element == "i32" and not value.type.is_pointer
        return tile.used | {Used(tile.term, value)} if is_int32 and _is_computed(tile.term) else tile.used

    def _widened(self, at: Op, value: Value, tile: TermTile) -> TermTile:
        """An operand has to fit by itself if the operation is in int64 only because of another."""
        others = self.widening(at.results[0]) - self.widening(value) if at.type.element == "i32" else ()
        if not others or not _is_computed(tile.term):
            return tile
        is_wide = op(Kind.OR, *[op(Kind.NOT, fits(size)) for size in sorted(others, key=lambda size: size.digest)])
        return tile._replace(used=tile.used | {Used(tile.term, value, is_wide)})

    def _use(self, facts: Sequence[Term], used: frozenset[Used]) -> None:
        if self._rehearsal is None:
            self.used += [(conjuncts(*facts), each) for each in sorted(used, key=lambda each: each.term.digest)]

    def _use_operands(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> None:
        for value, tile in zip(at.operands, tiles, strict=False):
            self._use([*scope.facts, *self._ranges(value.type)], self._exact(value, tile))

    def _elementwise(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile | Sequence[TermTile]:
        if at.name in IGNORED or at.name == "tt.assert":
            return ()
        if at.regions or not at.results or at.properties.get("pure") == "false" or at.name.startswith("tt.atomic"):
            raise Unsupported(f"the operation {at.name} (at {at.location})")
        terms = [tile.term for tile in tiles]
        function = elements.function_of(at, terms) if len(at.results) == 1 and tiles else None
        if function is None:
            return self._unknown(at, scope, at.properties.get("symbol", at.name).strip('"'))
        if at.name == "arith.cmpf":  # no claim about an address then speaks of reals
            return TermTile(self._named(at, at.type, scope, partial(elements.evaluated, function, terms)))
        term = elements.evaluated(function, terms)
        if at.name == "arith.trunci":
            return TermTile(term, tiles[0].used | {Used(term, at.results[0])})
        if at.name in (*elements.RING, "arith.shli"):
            used = [self._widened(at, value, tile).used for value, tile in zip(at.operands, tiles, strict=True)]
            return TermTile(term, frozenset().union(*used))
        if at.name == "arith.extsi":
            return TermTile(term, self._exact(at.operands[0], tiles[0]))
        self._use_operands(at, tiles, scope)
        return TermTile(term)

    def _constant(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile | Sequence[TermTile]:
        term = self.constants.of(at)
        if term is None:
            return self._unknown(at, scope, "a table of constants")
        return TermTile(self._number(term.payload) if term.sort is INT else term)

    def _divide(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile | Sequence[TermTile]:
        """The IR rounds towards zero, and a term down. They agree on naturals."""
        self._use_operands(at, tiles, scope)
        a, b = tiles[0].term, tiles[1].term
        claim = op(Kind.AND, at_least(a, ZERO), at_least(b, ONE))
        is_known = self._rehearsal is None or self._rehearsal not in claim.free
        if not (is_known and self.prover.shows([*scope.facts, *self._ranges(at.type)], claim)):
            return self._unknown(at, scope, "a division that may be of a negative number, or by 0")
        return TermTile(op(Kind.FLOORDIV if "div" in at.name else Kind.MOD, a, b))

    def _if_natural(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile | Sequence[TermTile]:
        """An operation that reads its operand without a sign."""
        if tiles[0].term.sort is BOOL:
            return self._elementwise(at, tiles, scope)
        if not self.prover.shows([*scope.facts, *self._ranges(at.type)], at_least(tiles[0].term, ZERO), BRIEF):
            return self._unknown(at, scope)
        self._use_operands(at, tiles, scope)
        return TermTile(build(Kind.CAST, REAL, (tiles[0].term,)) if at.type.is_float else tiles[0].term)

    def _select(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile:
        return _either(at, tiles[0].term, *[self._widened(at, at.operands[k], tiles[k]) for k in (1, 2)])

    def _advance(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile:
        pointer, step = tiles
        if step.term.sort is not INT:
            raise Unsupported(f"a boolean that is added to a pointer (at {at.location})")
        return TermTile(
            total([pointer.term, step.term]), pointer.used | self._exact(at.operands[1], step), pointer.base
        )

    def _bitcast(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile | Sequence[TermTile]:
        sizes = {dtype_of(kind._replace(is_pointer=False)).itemsize for kind in (at.type, at.operands[0].type)}
        return tiles[0] if at.type.is_pointer and len(sizes) == 1 else self._unknown(at, scope, "a bit cast")

    def _reshape(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile | Sequence[TermTile]:
        old, new = at.operands[0].type, at.type
        if [size for size in old.shape if size > 1] == [size for size in new.shape if size > 1]:
            before, after = ([own for own in self._lanes(kind) if own is not ZERO] for kind in (old, new))
            return tiles[0].at(dict(zip(before, after, strict=True)))
        if "allow_reorder" in at.properties:
            return self._unknown(at, scope, "a reshape that may reorder")
        position = offset_of(self._lanes(new), packed([*map(self._number, new.shape)]))
        index = unpacked(position, [*map(self._number, old.shape)])
        return tiles[0].at({lane(axis): own for axis, own in enumerate(index)})

    def _transpose(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile:
        return tiles[0].at({lane(old): lane(new) for new, old in enumerate(at.numbers("order"))})

    def _over(self, kind: Kind, size: int, body: Callable[[Term], Term]) -> Term:
        return body(ZERO) if size == 1 else over(kind, self._number(size), body)

    def _reduce(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile | Sequence[TermTile]:
        *inner, end = at.body().ops
        is_plain = (
            len(inner) == 1 and end.operands == inner[0].results and {*inner[0].operands} == {*at.body().arguments}
        )
        if not is_plain or inner[0].name not in _REDUCTIONS or at.type.element in ("i1", "i8", "i16"):
            return self._unknown(at, scope, "a reduction that is not a sum, a maximum or a minimum")
        self._use_operands(at, tiles, scope)
        (kind, is_negated), axis, shape = _REDUCTIONS[inner[0].name], at.number("axis"), at.operands[0].type.shape
        sign = partial(op, Kind.NEG) if is_negated else lambda term: term
        later = {lane(k): lane(k - 1) for k in range(axis + 1, len(shape))}
        term = sign(self._over(kind, shape[axis], lambda k: sign(replace(tiles[0].term, {**later, lane(axis): k}))))
        return TermTile(term if term.sort is REAL else self._named(at, at.type, scope, lambda: term))

    def _dot(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile | Sequence[TermTile]:
        if not at.type.is_float:
            return self._unknown(at, scope, "a product of integers")
        shape = at.operands[0].type.shape
        row, column = lane(len(shape) - 2), lane(len(shape) - 1)

        def summand(k: Term) -> Term:
            return op(Kind.MUL, replace(tiles[0].term, {column: k}), replace(tiles[1].term, {row: k}))

        found = self._over(Kind.SUM, shape[-1], summand)
        return TermTile(found if tiles[2].term is const(0.0) else op(Kind.ADD, tiles[2].term, found))

    def _access(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> TermTile | Sequence[TermTile]:
        pointer, kind = tiles[0], at.operands[0].type
        if pointer.base is None:
            raise Unsupported(f"a pointer that is not into an argument (at {at.location})")
        mask = TRUE if (place := mask_place(at)) is None else tiles[place].term
        facts = conjuncts(*scope.facts, *self._ranges(kind), mask)
        stored = rewrite(tiles[1].term, dict.fromkeys(conjuncts(mask), TRUE)) if at.name == "tt.store" else None
        lanes = tuple(own for own in self._lanes(kind) if own is not ZERO)
        access = TermAccess(at, pointer.base, pointer.term, scope.programs, scope.turns, lanes, facts, stored)
        if self._rehearsal is None and FALSE not in facts:
            self.accesses.append(access)
            self._use(facts, pointer.used if stored is None else pointer.used | tiles[1].used)
        if at.name != "tt.load":
            return self._unknown(at, scope, "an atomic")
        other = tiles[2] if len(tiles) > 2 else self._unknown(at, scope, NO_OTHER)[0]
        if not at.type.is_float and self._rehearsal is None and self.is_fixed(access):
            try:
                return _either(at, mask, TermTile(self.read(access)), other)
            except Unsupported:
                pass  # it is asked again, if a value needs it
        return _either(at, mask, TermTile(self._named(at, at.type, scope, partial(self.read, access))), other)

    def _if(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> Sequence[TermTile]:
        ways = [(region[0], ()) if region else None for region in at.regions]
        return self._branches(at, tiles[0].term, ways, scope)

    def _branch(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> Sequence[TermTile]:
        passed = [[self._values[value] for value in values] for values in at.passed_to_successors()]
        if len(passed) == 1:
            return self._block(at.successors[0], passed[0], scope)
        return self._branches(at, tiles[0].term, [*zip(at.successors, passed, strict=True)], scope)

    def _branches(self, at: Op, test: Term, ways: Sequence[Any], scope: Context) -> Sequence[TermTile]:
        found = []
        for way, guard in zip(ways, (test, op(Kind.NOT, test)), strict=True):
            if guard is not FALSE:
                found.append(self._block(way[0], way[1], scope.given(guard)) if way else ())
        return found[0] if len(found) == 1 else [_either(at, test, a, b) for a, b in zip(*found, strict=True)]

    def _for(self, at: Op, tiles: Sequence[TermTile], scope: Context) -> Sequence[TermTile]:
        start, stop, step = (tile.term for tile in tiles[:3])
        self._use_operands(at, tiles[:3], scope)
        if "unsignedCmp" in at.properties or not self.prover.shows(scope.facts, at_least(step, ONE)):
            raise Unsupported(f"a loop whose step may not be positive (at {at.location})")
        self._count += 1
        turn, number = symbol(f"turn{len(scope.turns)}.{self._count}"), self._count
        counter = TermTile(total([start, product([turn, step])]))
        inner = Context(scope.programs, (*scope.turns, turn), scope.facts).given(
            at_least(turn, ZERO), below(counter.term, stop)
        )
        turns = op(Kind.FLOORDIV, total([minus(stop, start), step, const(-1)]), step)
        if not self.prover.shows(scope.facts, at_least(stop, start), BRIEF):
            turns = op(Kind.WHERE, below(start, stop), turns, ZERO)
        steps = self._steps(at, counter, tiles[3:], inner)
        self._count = number  # so that names do not depend on what was rehearsed
        state, ends = [], dict[Value, Term]()
        for value, first, advance in zip(at.body().arguments[1:], tiles[3:], steps, strict=True):
            if advance is not None:  # its last step matters only if a turn follows
                used = frozenset(each._replace(condition=at_least(turn, ONE)) for each in advance.used)
                state.append(
                    TermTile(total([first.term, product([turn, advance.term])]), first.used | used, first.base)
                )
            else:
                meaning = partial(self._recursion, value, first, turn, ends, len(state), state)
                state.append(TermTile(self._named(at, value.type, inner, meaning), base=first.base))
        following = self._block(at.body(), [counter, *state], inner)
        for value, tile, advance in zip(at.body().arguments[1:], following, steps, strict=True):
            ends[value] = tile.term
            if advance is None:
                self._use([*inner.facts, *self._ranges(value.type)], self._exact(value, tile))
        self._use(inner.facts, self._exact(at.body().arguments[0], TermTile(total([counter.term, step]))))
        return [tile.at({turn: turns}) for tile in state]

    def _steps(self, at: Op, counter: TermTile, firsts: Sequence[TermTile], inner: Context) -> list[TermTile | None]:
        """For each integer or pointer that the loop carries, what every turn adds to it, if that is always the same."""
        carried = at.body().arguments[1:]
        if all(elements.sort_of(value.type) is not INT for value in carried):
            return [None] * len(carried)
        outer, self._rehearsal = self._rehearsal, self._rehearsal or symbol("rehearsal")
        before = [
            TermTile(self._named(at, v.type, inner, ""), base=f.base) for v, f in zip(carried, firsts, strict=True)
        ]
        after = self._block(at.body(), [counter, *before], inner)
        varying, self._rehearsal = {self._rehearsal, inner.turns[-1]}, outer
        steps: list[TermTile | None] = []
        for old, new in zip(before, after, strict=True):
            if old.base != new.base:
                raise Unsupported(f"a pointer that moves from one tensor to another (at {at.location})")
            step = TermTile(minus(new.term, old.term), new.used) if old.term.sort is INT else None
            parts = [step.term, *[term for each in step.used for term in (each.term, each.condition)]] if step else []
            steps.append(step if all(varying.isdisjoint(part.free) for part in parts) else None)
        return steps

    def _recursion(
        self, value: Value, first: TermTile, turn: Term, ends: dict[Value, Term], place: int, state: list[TermTile]
    ) -> Term:
        """What a loop carries, after some turns. It may depend on itself only in its own lane."""
        own, previous = state[place].term, variable("previous", first.term.sort)
        following = rewrite(self.definitions.resolved(ends[value], own.args[0]), {own: previous})
        if own.args[0] in following.free:
            raise Unsupported("a loop in which the lanes of a tile feed each other")
        return op(Kind.RECURSE, turn, first.term, bind([turn, previous], following, build))


def fits(term: Term) -> Term:
    """In an int32."""
    return op(Kind.AND, at_least(term, const(-(2**31))), below(term, const(2**31)))


def _is_computed(term: Term) -> bool:
    """What is loaded or passed as an int32 is one."""
    return any(map(_is_computed, term.args[1:])) if term.kind is Kind.WHERE else term.kind in (Kind.ADD, Kind.MUL)


def _either(at: Op, test: Term, a: TermTile, b: TermTile) -> TermTile:
    if a.base != b.base:
        raise Unsupported(f"a choice between pointers into two tensors (at {at.location})")
    guarded = [(test, a), (op(Kind.NOT, test), b)]
    used = [
        each._replace(condition=op(Kind.AND, guard, each.condition)) for guard, tile in guarded for each in tile.used
    ]
    return TermTile(chosen(test, a.term, b.term), frozenset(used), a.base)


_REDUCTIONS = {
    **dict.fromkeys(["arith.addf", "arith.addi"], (Kind.SUM, False)),
    **dict.fromkeys(["arith.maxnumf", "arith.maximumf", "arith.maxsi"], (Kind.MAX, False)),
    **dict.fromkeys(["arith.minnumf", "arith.minimumf", "arith.minsi"], (Kind.MAX, True)),
}
_RULES: dict[str, Callable[[Execution, Op, Sequence[TermTile], Context], TermTile | Sequence[TermTile]]] = {
    "arith.constant": Execution._constant,
    "arith.select": Execution._select,
    **dict.fromkeys(["arith.divsi", "arith.remsi", "arith.divui", "arith.remui"], Execution._divide),
    **dict.fromkeys(["arith.extui", "arith.uitofp"], Execution._if_natural),
    "tt.get_program_id": lambda self, at, *_: TermTile(self.ids[at.number("axis")]),
    "tt.get_num_programs": lambda self, at, *_: TermTile(self._grid[at.number("axis")]),
    "tt.make_range": lambda self, at, *_: TermTile(total([const(at.number("start")), *self._lanes(at.type)])),
    **dict.fromkeys(["tt.splat", "tt.unsplat", "tt.broadcast"], lambda self, at, tiles, _: tiles[0]),
    **dict.fromkeys(["tt.reshape", "tt.expand_dims"], Execution._reshape),
    "tt.trans": Execution._transpose,
    "tt.addptr": Execution._advance,
    "tt.bitcast": Execution._bitcast,
    "tt.reduce": Execution._reduce,
    "tt.scan": lambda self, at, tiles, scope: self._unknown(at, scope, "a scan"),
    "tt.dot": Execution._dot,
    **dict.fromkeys(ACCESSES, Execution._access),
    "scf.if": Execution._if,
    "scf.for": Execution._for,
    **dict.fromkeys(["cf.br", "cf.cond_br"], Execution._branch),
    "tt.call": lambda self, at, tiles, scope: self._block(at.body(), tiles, scope),
    **dict.fromkeys(["scf.yield", "tt.return"], lambda self, at, tiles, _: tiles),
}
