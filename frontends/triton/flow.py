"""What a kernel's values are computed from, through its loops, branches and calls."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from opsem.frontends.triton.ir import Op, Value

ATOMICS = frozenset({"tt.atomic_rmw", "tt.atomic_cas"})
WRITES = frozenset({"tt.store", *ATOMICS})
ACCESSES = frozenset({"tt.load", *WRITES})
IGNORED = frozenset(
    {"ttg.barrier", "gpu.barrier", "llvm.intr.assume", "tt.print"}
    | {"tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents"}
)
"""They change no value of a program that runs as one thread."""
_JOINING = frozenset({"scf.for", "scf.while", "scf.if", "tt.call"})
_KEEPS_AN_OFFSET = frozenset(
    {"arith.addi", "arith.subi", "arith.muli", "arith.shli", "arith.extsi", "arith.trunci", "arith.select"}
    | {"tt.splat", "tt.broadcast", "tt.reshape", "tt.expand_dims", "tt.trans", *_JOINING}
)
"""After any other operation, such as `%` or `&`, a wrap may be meant, as in a hash."""
_ALSO_PROMOTES = frozenset({"arith.divsi", "arith.remsi", "arith.maxsi", "arith.minsi"})


def _links(op: Op) -> Iterator[tuple[Sequence[Value], Sequence[Value]]]:
    """Lists of values that are handed on, one for one, each after the list that receives them."""
    if op.name == "scf.for":
        counter, *carried = op.body().arguments
        yield [counter] * 3, op.operands[:3]
        for receivers in (carried, op.results):
            yield receivers, op.operands[3:]
            yield receivers, op.body().ops[-1].operands
    elif op.name == "scf.while":
        yield op.body(0).arguments, op.operands
        yield op.body(0).arguments, op.body(1).ops[-1].operands
        for receivers in (op.body(1).arguments, op.results):
            yield receivers, op.body(0).ops[-1].operands[1:]
    elif op.name in ("scf.if", "tt.call"):
        if op.name == "tt.call":
            yield op.body().arguments, op.operands
        ends = [block.ops[-1] for region in op.regions for block in region]
        yield from ((op.results, end.operands) for end in ends if not end.successors)
    elif op.successors:
        yield from zip([block.arguments for block in op.successors], op.passed_to_successors(), strict=True)


def mask_place(access: Op) -> int | None:
    """Among its operands."""
    place = 1 if access.name == "tt.load" else 2
    return place if access.name != "tt.atomic_cas" and len(access.operands) > place else None


class Flow:
    def __init__(self, function: Op) -> None:
        self.ops = [*dict.fromkeys(function.walk())]
        self._sources: defaultdict[Value, list[Value]] = defaultdict(list)
        for op in self.ops:
            for receivers, given in _links(op):
                for receiver, source in zip(receivers, given, strict=True):
                    self._sources[receiver].append(source)
            if op.name not in _JOINING:
                for result in op.results:
                    self._sources[result] += op.operands
        self._parameters = function.body().arguments
        self.accesses = {op: self._targets(op) for op in self.ops if op.name in ACCESSES}
        """The places of the parameters that each may point into. None if its pointer is made from an integer."""
        self.used = {value for op in self.ops for value in op.operands}
        offsets = [op.operands[1] for op in self.ops if op.name == "tt.addptr"]
        self.offsets = self._behind(offsets, lambda value: not value.op or value.op.name in _KEEPS_AN_OFFSET)
        """The integers that are added to a pointer, and their parts."""
        tests = [op.operands[0] for op in self.ops if op.name == "scf.condition"]
        self.polls = self._shared_reads(tests)
        """The atomics and volatile loads that a loop waits on."""
        tests += [op.operands[0] for op in self.ops if op.name in ("scf.if", "cf.cond_br")]
        masks = [op.operands[place] for op in self.accesses if (place := mask_place(op))]
        self.signals = self._shared_reads(tests + masks)
        """Those that decide what a program does next. Programs can order their other accesses by them."""

    def _behind(self, values: Iterable[Value], is_passed: Callable[[Value], bool] = lambda _: True) -> set[Value]:
        """These, and what they come from by way of values that pass."""
        found, pending = set(), [*values]
        while pending:
            value = pending.pop()
            if value not in found:
                found.add(value)
                pending += self._sources[value] if is_passed(value) else []
        return found

    def _shared_reads(self, tests: list[Value]) -> set[Op]:
        ops = {value.op for value in self._behind(tests) if value.op}
        return {op for op in ops if op.name in ATOMICS or op.properties.get("isVolatile") == "true"}

    def widening(self, value: Value) -> list[int]:
        """The places of the parameters that would make this int32 an int64, if one of them were that."""

        def promotes(own: Value) -> bool:
            is_arithmetic = not own.op or own.op.name in _KEEPS_AN_OFFSET | _ALSO_PROMOTES
            return is_arithmetic and own.type.element == "i32" and not (own.op and own.op.name == "arith.trunci")

        behind = self._behind([value], promotes)
        return [k for k, own in enumerate(self._parameters) if own in behind and not own.type.is_pointer]

    def _targets(self, access: Op) -> list[int] | None:
        behind = self._behind(access.operands[:1], lambda value: value.type.is_pointer)
        if any(value.op and value.op.name == "tt.int_to_ptr" for value in behind):
            return None
        return [k for k, value in enumerate(self._parameters) if value in behind and value.type.is_pointer]
