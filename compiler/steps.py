"""What a definition is lowered to: loop nests over buffers, for any target.

A buffer is a tensor variable. Those of the trace are the arguments, in any layout. The others are row-major, and are
allocated when a step first writes them. Scalars are terms with no binder, over axes and reads of buffers.

A term is *static* if it has no axis and reads only what was fetched. The host computes it, exactly, and
it may hold binders. Every extent and size is static, and one below 0 counts as 0.

A back end must keep three promises, and hand the call to `evaluate` when it cannot:

- A read is total. Outside its buffer it gives any value, which is then never used.
- Integers are exact. One that leaves int64 fails the call, as a CHECK does.
- Reals are computed in `Builder.work`, which wraps if it is an integer dtype. What is only moved keeps its bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from opsem.reference.patterns import axes_in
from opsem.spec.sorts import INDEX
from opsem.spec.terms import TRUE, Kind, Term

type Terms = Sequence[Term]
type Axes = tuple[Term, ...]


class NotCompiled(Exception):
    """This term, or this call of it, is left to `evaluate`."""


class Mode(Enum):
    ASSIGN = auto()
    """target[index] = value. No two points have one index."""
    FOLD = auto()
    """target[index] = the values along `over`, combined."""
    SCAN = auto()
    """target[index] = the values so far along the one axis in `over`, combined."""
    UPDATE = auto()
    """Each value is combined into target[index]. The index may be data, and is in bounds wherever the guard holds.

    With no `combine` the value replaces what is there, and points that meet have the same value.
    """
    CHECK = auto()
    """The call fails unless the value is true everywhere. There is no target."""


@dataclass
class Loop:
    """A perfect nest. Points at which the guard is false are left out; only a mode that combines has one."""

    mode: Mode
    axes: Axes
    value: Term
    target: Term | None = None
    index: Terms = ()
    combine: Kind | None = None
    """SUM, PRODUCT, MAX or ALL, in any order. RECURSE is in order: the value is the next `state`."""
    over: Axes = ()
    guard: Term = TRUE
    state: Term | None = None
    resumes: bool = False
    """It starts from what the target holds at its first point, and not from the neutral element."""
    stop: tuple[Term, Term] | None = None
    """A hint: an axis in `over`, and a bound without such axes from which on the guard is false."""


@dataclass
class Sort:
    """A counting sort of the elements of `keys`, which is a vector or row-major. All its buffers hold int64.

    Keys outside [0, buckets) go to bucket number `buckets`. The one after that is empty.
    """

    keys: Term
    buckets: Term
    starts: Term
    """Where each bucket starts in the stable order: buckets + 3 elements."""
    order: Term | None = None
    """The flat positions of the keys, in the stable order."""
    places: Term | None = None
    """For each key, how many equal ones come before it."""


@dataclass
class Constant:
    """A vector of integers that the host computes, as a function of the position, or else their running sum."""

    target: Term
    length: Term
    function: Term
    is_summed: bool


@dataclass
class Powers:
    """A vector of the powers of 2 from `most` down. The static symbol `length` counts them."""

    target: Term
    length: Term
    most: Term


@dataclass
class Fetch:
    """Sizes that depend on data. From here on, static terms may read the buffer's elements through `symbol`."""

    source: Term
    symbol: Term


@dataclass
class Assume:
    """A static predicate, without which the steps are wrong or far too slow."""

    predicate: Term
    reason: str


@dataclass
class Each:
    """The steps, for each value of the static `position` below `count`. They may read AT(a list, position)."""

    position: Term
    count: Term
    steps: Sequence[Step]
    targets: Terms
    """The buffers that the turns fill together. Any other is allocated anew in each turn."""


@dataclass
class Repeat:
    """A recursion on a vector. `state` names `first`, and after each turn what the turn left in `following`.

    `length` is the static length of the state. If the steps ignore `turns.position`, a turn that leaves the state as
    it was is the last that matters.
    """

    turns: Each
    state: Term
    length: Term
    first: Term
    following: Term
    settles: bool


type Step = Loop | Sort | Constant | Powers | Fetch | Assume | Each | Repeat


class Packing(Enum):
    WHOLE = auto()
    STACKED = auto()
    """A list: the slices along the first axis."""
    CUT = auto()
    """A list: the rows between consecutive starts of a sort, one part for each bucket."""
    PIECES = auto()
    """A list: what each turn of an `Each` allocated."""


@dataclass
class Result:
    buffer: Term
    shape: Terms
    """It has as many elements as the buffer's own."""
    packing: Packing = Packing.WHOLE
    sort: Sort | None = None


def every_step(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Each | Repeat):
            yield from every_step(step.steps if isinstance(step, Each) else [step.turns])


FETCHED, STATE = "<fetched>", "<state>"
"""How the names of fetched tensors and of a scalar recursion's state begin. No parameter can have them."""


@lru_cache(maxsize=1 << 16)
def reads_data(term: Term) -> bool:
    if term.kind is Kind.READ:
        source, index = term.args
        return not (source.kind is Kind.VAR and source.payload.startswith(FETCHED)) or reads_data(index)
    if term.kind is Kind.AT and term.args[0].kind is Kind.VAR and term.sort.is_scalar:
        return term.args[0].sort is not INDEX or reads_data(term.args[1])
    if term.kind is Kind.VAR:
        return bool(term.payload == STATE)
    return any(map(reads_data, term.args))


def is_static(term: Term) -> bool:
    return not (reads_data(term) or axes_in(term))
