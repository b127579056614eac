"""The claims of one launch, and what it leaves in the tensors that it writes to."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from itertools import combinations_with_replacement
from operator import attrgetter
from typing import Any

import torch
from triton.compiler.errors import CompilationError

from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.flow import WRITES, Flow
from opsem.frontends.triton.ir import Value
from opsem.frontends.triton.launches import GRID_LIMITS
from opsem.frontends.triton.proving.cells import Touch, located, plainest_bound
from opsem.frontends.triton.proving.definitions import chosen
from opsem.frontends.triton.proving.domain import value_at
from opsem.frontends.triton.proving.elements import sort_of
from opsem.frontends.triton.proving.events import Launched, LoweredLaunch, View, lowered, views_in
from opsem.frontends.triton.proving.execution import Execution, TermAccess, TermTile, fits
from opsem.frontends.triton.proving.goals import GOALS
from opsem.frontends.triton.proving.obligations import Obligations
from opsem.frontends.triton.proving.proving import USUAL
from opsem.frontends.triton.proving.storages import Contents, Index, any_index, at_index
from opsem.frontends.triton.proving.symbols import at_least, product, total
from opsem.proofs.core.facts import equal
from opsem.spec.simplify import implies, minus, op, replace
from opsem.spec.sorts import BOOL, INT
from opsem.spec.terms import FALSE, ONE, ZERO, Kind, Term, const


@cache
def _flow(function: Any) -> Flow:
    return Flow(function)


def _widening(kernel: LoweredLaunch, value: Value) -> set[Term]:
    given = [kernel.passed[k][1] for k in _flow(kernel.function).widening(value)]
    return {term for term in given if isinstance(term, Term) and term.sort is INT}


class LaunchClaims:
    def __init__(self, owner: Obligations, event: Launched, number: int) -> None:
        self.owner, self.event, self.number = owner, event, number
        owner.take_in(views_in(event.arguments))
        self.prover, self.progress, self.before = owner.prover, owner.progress, dict(owner.storages)
        self.lowered = lowered(event, owner.powers)
        self.name = event.function.__name__
        self.grid = [size if isinstance(size, Term) else const(int(size)) for size in event.grid]
        places = _flow(self.lowered.function).accesses
        written = [k for access, own in places.items() if access.name in WRITES for k in own or ()]
        self.written = {view.storage for k in written for view in views_in(self.lowered.passed[k][1])}
        self._touches: dict[TermAccess, Touch | None] = {}

    def follow(self) -> None:
        for name in self.lowered.promoted:
            self.progress.assume(f"{self.name} computes with {name}, a constexpr, as with an ordinary argument")
        self.owner.touch([view.storage for view in views_in(self.event.arguments)], [*self.written])
        self.execution = self._executed(self.lowered, f"launch {self.number}")
        for access in self.execution.accesses:
            self._bounds(access)
        for storage in sorted(self.written):
            self._races(storage)
        for access in self.execution.accesses:
            self._reads_what_is_written(access)
        self._overflow()
        if self.event.restored is not None and self.progress.is_open("value"):
            with self.progress.modelling("value"):
                self._survives_tuning(self.event.restored)
        for storage in sorted(self.written):
            self.owner.storages[storage] = self._after(storage)

    def _executed(self, kernel: LoweredLaunch, name: str) -> Execution:
        owner = self.owner
        known = [term for term in self.event.constants() if term.sort is INT and term.free <= owner.powers.keys()]
        blocks = {value: term for term in known if (value := value_at(term, owner.powers)) > 1}
        widening = partial(_widening, kernel)
        execution = Execution(
            name, self.prover, owner.definitions, owner.constants, blocks, self._read, self._is_fixed, widening
        )
        arguments = []
        for place, parameter in enumerate(kernel.function.body().arguments):
            value = kernel.passed[place][1]
            if isinstance(value, View):
                arguments.append(TermTile(ZERO, base=place))
            elif parameter.type.is_pointer:
                raise Unsupported(f"a pointer that is passed to {self.name} as an integer")
            elif isinstance(value, Term):
                arguments.append(TermTile(value))
            else:
                is_float = parameter.type.is_float
                arguments.append(TermTile(owner.constants.real(value) if is_float else const(value)))
            if not isinstance(value, View) and arguments[-1].term.sort is not sort_of(parameter.type):
                raise Unsupported(f"an argument of {self.name} that is converted as it is passed")
        execution.run(kernel.function, arguments, self.grid)
        return execution

    def _view(self, access: TermAccess) -> View:
        view: View = self.lowered.passed[access.base][1]
        return view

    def _named(self, access: TermAccess) -> str:
        verb = {"tt.load": "load from", "tt.store": "store to"}.get(access.op.name, "atomic on")
        return f"the {verb} {self.lowered.passed[access.base][0]} (at {access.op.location})"

    def _is_fixed(self, access: TermAccess) -> bool:
        return self._view(access).storage not in self.written

    def _bounds(self, access: TermAccess) -> None:
        view = self._view(access)
        if self.progress.is_open("bounds") and not located(access.offset, view, access.facts, self.prover):
            what = f"{self._named(access)} stays in its tensor"
            self.owner.leave_open("bounds", access.facts, plainest_bound(access.offset, view), what)

    def _touch(self, access: TermAccess) -> Touch:
        if access not in self._touches:
            view = self._view(access)
            owner = self.before[view.storage].owner
            offset = total([access.offset, minus(view.offset, owner.offset)])
            is_alike = view.dtype.itemsize == owner.dtype.itemsize
            place = located(offset, owner, access.facts, self.prover) if is_alike else None
            self._touches[access] = place and Touch.of(access, place, self.prover)
        if (touch := self._touches[access]) is None:
            raise Unsupported(f"which element {self._named(access)} touches")
        return touch

    def _of(self, storage: int, *names: str) -> list[TermAccess]:
        own = [access for access in self.execution.accesses if self._view(access).storage == storage]
        return [access for access in own if not names or access.op.name in names]

    def _races(self, storage: int) -> None:
        for first, second in combinations_with_replacement(self._of(storage), 2):
            kinds = {each.op.name.partition("_")[0] for each in (first, second)}
            if kinds in ({"tt.load"}, {"tt.atomic"}) or not self.progress.is_open("races"):
                continue
            with self.progress.modelling("races"):
                a, b = self._touch(first), self._touch(second)
                claim, others = a.same(first.programs), f"{self._named(second)} of another program"
                if first is second:
                    claim = op(Kind.AND, claim, implies(a.same(first.turns), a.same(first.lanes)))
                    others = "another lane or program"
                self.owner.claim("races", a.meeting(b), claim, f"{self._named(first)} shares no element with {others}")

    def _reads_what_is_written(self, access: TermAccess) -> None:
        contents = self.before[self._view(access).storage]
        if access.op.name != "tt.store" and not contents.is_whole and self.progress.is_open("coverage"):
            with self.progress.modelling("coverage"):
                touch = self._touch(access)
                what = f"{self._named(access)} finds an element that was written before the launch"
                self.owner.claim("coverage", touch.facts, contents.is_written(touch.place.element), what)

    def _survives_tuning(self, restored: Collection[str]) -> None:
        """A first call runs every configuration on the same tensors. The last run has to replace all that they left."""
        kept = {view.storage for name in restored for view in views_in(self.event.arguments.get(name))}
        for storage in sorted(self.written - kept):
            old, stores = self.before[storage], self._of(storage, "tt.store")
            index, facts = any_index(old.owner)
            is_replaced = op(Kind.OR, FALSE, *[self._touch(access).reaches(index) for access in stores])
            claim = FALSE if stores != self._of(storage) else implies(old.is_written(index), is_replaced)
            what = f"the first call of {self.name}, in which its autotuner runs it many times, does no harm"
            self.owner.claim("value", facts, claim, f"{what} (see restore_value)")

    def _overflow(self) -> None:
        """Triton passes a size as int64 if it has to, and whatever is computed from that is then int64 too."""
        if not self.progress.is_open("overflow"):
            return
        self._require_fits(self.lowered, self.execution, is_wide=False)
        if "overflow" in self.progress.obstacles:
            return
        try:
            wide = lowered(self.event, self.owner.powers, is_wide=True)
        except CompilationError:
            return  # no such launch takes place
        for (name, value), parameter in zip(wide.passed, wide.function.body().arguments, strict=True):
            if isinstance(value, Term) and parameter.type.element == "i32":
                self._require_fit((), value, f"{name} of {self.name} fits in an int32")
        if any(each.name == "arith.trunci" and each.type.element == "i32" for each in _flow(wide.function).ops):
            self._require_fits(wide, self._executed(wide, f"wide launch {self.number}"), is_wide=True)

    def _require_fits(self, kernel: LoweredLaunch, execution: Execution, is_wide: bool) -> None:
        for facts, used in execution.used:
            if used.value.type.element == "i32":
                narrow = [] if is_wide else sorted(map(fits, _widening(kernel, used.value)), key=attrgetter("digest"))
                where = (used.value.op or kernel.function).location
                self._require_fit(
                    [*facts, used.condition, *narrow], used.term, f"an int32 of {self.name} does not wrap (at {where})"
                )

    def _require_fit(self, facts: Sequence[Term], term: Term, what: str) -> None:
        facts = [*facts, *[at_least(const(most), size) for size, most in zip(self.grid, GRID_LIMITS, strict=True)]]
        # After one obstacle the goal is not proved, and the others only help to find the smallest shape.
        if not self.prover.shows(facts, fits(term), 0 if "overflow" in self.progress.obstacles else USUAL):
            elements = [product(contents.owner.sizes) for contents in self.before.values()]
            self.owner.leave_open(
                "overflow",
                facts,
                fits(term),
                what,
                programs=self.execution.ids,
                launch=self.number,
                config=self.owner.path.config,
                block=max(self.owner.powers.values(), default=1),
                elements=elements,
            )

    def _after(self, storage: int) -> Contents:
        old, stores = self.before[storage], self._of(storage, "tt.store")
        new = Contents(old.owner, partial(self._element, storage), old.is_written)
        self.owner.stores.setdefault(storage, []).extend(partial(self._touch, access) for access in stores)
        if old.is_whole or not {"coverage", "value"} & {*filter(self.progress.is_open, GOALS)}:
            return new
        touches = []
        for access in stores:
            with self.progress.modelling():
                touches.append(self._touch(access))

        def is_written(index: Index) -> Term:
            return op(Kind.OR, old.is_written(index), *[touch.reaches(index) for touch in touches])

        index, facts = any_index(old.owner)
        is_whole = self.prover.shows(facts, is_written(index))
        return Contents(old.owner, new.element) if is_whole else Contents(old.owner, new.element, is_written)

    def _in_step(self, first: TermAccess, second: TermAccess) -> Term:
        """That the two are of one program and one turn, so that the one which is written first comes first."""
        return self._touch(first).same([*first.programs, *[turn for turn in first.turns if turn in second.turns]])

    def _require(self, facts: Sequence[Term], claim: Term, what: str) -> None:
        if not self.prover.shows(facts, claim):
            raise Unsupported(what)

    def _read(self, access: TermAccess) -> Term:
        """What the storage held before the launch, if no store of this launch can come before the load."""
        view = self._view(access)
        contents, touch = self.before[view.storage], self._touch(access)
        if view.dtype is not contents.owner.dtype or not _keeps_values(view, access):
            raise Unsupported(f"{self._named(access)}, which reads bits as another type")
        order = [] if self._is_fixed(access) else self._of(view.storage)
        for other in [other for other in order if other.op.name != "tt.load"]:
            claim = self._in_step(access, other) if order.index(access) < order.index(other) else FALSE
            self._require(touch.meeting(self._touch(other)), claim, f"{self._named(access)} after {self._named(other)}")
        # The coordinates are in the touch's own variables.
        meanings: dict[Term, Term] = {}
        for division, digit in touch.digits.items():
            meanings[digit] = replace(division, meanings)
        element = contents.element([replace(own, meanings) for own in touch.place.element])
        return op(Kind.WHERE, element, ONE, ZERO) if element.sort is BOOL else element

    def _element(self, storage: int, index: Index) -> Term:
        """The value of the last store that reaches it, or else the old one."""
        old, stores = self.before[storage], self._of(storage, *WRITES)
        generic, facts = any_index(old.owner)
        found: Term | None = None
        is_replaced = self.prover.shows(facts, op(Kind.OR, FALSE, *[self._touch(k).reaches(generic) for k in stores]))
        for k, access in enumerate(stores):
            touch = self._touch(access)
            if access.stored is None or not _keeps_values(old.owner, access):
                raise Unsupported(self._named(access))
            what = f"which program makes {self._named(access)} for a given element"
            self._require(touch.facts, touch.is_only_writer(), what)
            for earlier in stores[:k]:
                what = f"the order of {self._named(earlier)} and {self._named(access)}"
                self._require(self._touch(earlier).meeting(touch), self._in_step(earlier, access), what)
            value = replace(touch.in_digits(self.owner.definitions.resolved(access.stored)), touch.writer_of(generic))
            value = op(Kind.NOT, equal(value, ZERO)) if old.owner.dtype is torch.bool else value
            if found is None and is_replaced:
                found = value
            else:
                is_reached = self.owner.definitions.resolved(touch.reaches(generic))
                found = chosen(is_reached, value, found or old.element(generic))
        return at_index(found or old.element(generic), generic, index)


def _keeps_values(view: View, access: TermAccess) -> bool:
    """Whether the kernel reads the elements as PyTorch does. The IR has no booleans in memory, and no signs."""
    name = str(view.dtype).removeprefix("torch.")
    spelt = {"bfloat16": "bf16", "bool": "i8"}.get(name, name.replace("float", "f").replace("int", "i"))
    return access.op.operands[0].type.element == spelt
