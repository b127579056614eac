"""Running a reference at other sizes than its example's."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np

from opsem.differential.dtypes import Array, Shape, is_float

SMALL = 1 << 16
"""The most elements of an example that is probed as it is."""
KEPT_AXES = "kept axes"
"""Among a run's work: how many last axes have kept their sizes where a reshape has merged the first ones."""
_MOST_ELEMENTS = 1 << 26
"""No probe is larger."""
_MOST_WORK, _ANY_GROWTH = 1 << 23, 4
"""Nor does one compute more elements, which take a quarter of a second, unless it is at most 4 times the base."""
_MOST_DRAWN = 1 << 14
"""A larger probe draws its values from so many, which stay in the cache."""
_SHORT, _MOST_SHRINKS = (8, 64), 300
"""The lengths that a large example's axes are halved to, and how many mixtures of them are tried."""


class Axis(NamedTuple):
    """With no position: a Python integer, or the total length of the sequences that a tensor describes.

    The axis of such a tensor counts the sequences, though offsets have one more element.
    """

    name: str
    position: int | None = None

    def __str__(self) -> str:
        return self.name if self.position is None else f"{self.name}.shape[{self.position}]"


type Point = dict[Axis, int]


class Formula(NamedTuple):
    """Its function takes Python's integers and the language's alike."""

    function: Callable[..., Any]
    axes: tuple[Axis, ...] = ()

    def at(self, sizes: Mapping[Axis, Any]) -> Any:
        return self.function(*[sizes[axis] for axis in self.axes])


@dataclass(frozen=True)
class Among:
    """The function of a formula which says that a size is one of these."""

    sizes: tuple[int, ...]

    def __call__(self, size: Any) -> Any:
        return reduce(operator.or_, [size == each for each in self.sizes])


def constant(value: int) -> Formula:
    return Formula(lambda: value)


RAGGED = ("offsets", "counts", "ends", "starts")
"""The ways to describe sequences that are packed end to end."""


@dataclass
class Structure:
    """What an integer tensor holds. `differential/structures.py` says it in the language."""

    kind: str
    """One of `RAGGED`, "lengths", "indices" or "integers". A Python integer can be the "longest" of some sequences."""
    most: Formula | None = None
    """Its greatest value, if it has one."""
    least: Formula | None = None
    sentinel: int | None = None
    distinct: str = ""
    """Its elements are distinct in "all", or in "rows"."""
    is_sorted: bool = False
    follows: str | None = None
    """The tensor whose sequences these are, or are no shorter than."""
    is_longer: bool = False
    """Whether they may be longer."""
    total: Formula | None = None
    """What sequences add up to, if that is only a share of an axis."""


def lengths_in(array: Array, kind: str, total: int) -> Array:
    """Of the sequences that a tensor describes."""
    if kind == "starts":
        return np.diff(array, append=total)
    if kind == "ends":
        return np.diff(array, prepend=0)
    return np.diff(array) if kind == "offsets" else array


def _describing(lengths: Array, kind: str) -> Array:
    ends = np.append(0, np.cumsum(lengths))
    return {"offsets": ends, "ends": ends[1:], "starts": ends[:-1]}.get(kind, lengths)


class Deferred(Sequence[Array]):
    """Results of which only the shapes are known, until one is asked for. They are NaN if the whole run then fails."""

    def __init__(self, shapes: list[Shape], run: Callable[[], Run]) -> None:
        self.shapes, self._run = shapes, run

    @cached_property
    def run(self) -> Run:
        return self._run()

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, k: Any) -> Any:
        return (self.run.results or [np.full(shape, np.nan) for shape in self.shapes])[k]


@dataclass
class Run:
    """It is true if the reference has taken the arguments."""

    results: Sequence[Array] | None = None
    error: str = ""
    progress: tuple[float, ...] = ()
    """How far it got: its operations, and then its place in the code."""
    work: Counter[str] = field(default_factory=Counter)
    """By operation, the elements that it computed."""
    dtypes: Sequence[str] = ()

    def __bool__(self) -> bool:
        return self.results is not None

    @property
    def is_refused(self) -> bool:
        """Whether the reference has taken the arguments, and the kernel has not."""
        return self.progress == (math.inf,)

    def in_full(self) -> Run:
        return self.results.run if isinstance(self.results, Deferred) else self

    def starts_like(self, other: Run) -> bool:
        """Whether the other's results are the leading corners of ours."""
        if self.results is None or other.results is None or len(self.results) != len(other.results):
            return False
        pairs = [*zip(self.results, other.results, strict=True)]
        return all(a.ndim == b.ndim and _is_close(a[tuple(map(slice, b.shape))], b) for a, b in pairs)

    def is_like(self, other: Run) -> bool:
        return self.shapes == other.shapes and self.starts_like(other)

    def mapped(self, change: Callable[[Array], Array]) -> Run:
        return Run(self.results and [*map(change, self.results)])

    @property
    def shapes(self) -> list[Shape]:
        return self.results.shapes if isinstance(self.results, Deferred) else [x.shape for x in self.results or ()]

    @property
    def is_blank(self) -> bool:
        """Whether it has nothing but zeros, as when sizes that do not fit leave an operand empty."""
        return not any(x.any() for x in self.results or ())

    @property
    def has_nan(self) -> bool:
        return any(np.isnan(x).any() for x in self.results or ())


def _is_close(a: Array, b: Array) -> bool:
    """But for the order of float64's sums."""
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    return bool(np.allclose(a, b, 1e-10, 1e-13, equal_nan=True))


def is_integers(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "iu"


class Attempt(Protocol):
    def __call__(self, arguments: Mapping[str, Any], *, is_lazy: bool = False) -> Run:
        """If it `is_lazy`, the results may be deferred, and an error that only their values cause is then missed."""


class Prober:
    """`totals` has the total length for each ragged tensor, and `integers` names the Python ones that may vary."""

    def __init__(
        self,
        attempt: Attempt,
        example: Mapping[str, Any],
        integers: Sequence[str],
        structures: dict[str, Structure],
        totals: Mapping[str, int],
    ) -> None:
        self.attempt, self.example, self.structures = attempt, example, structures
        self.refusal: Callable[[Mapping[str, Any]], str | None] = lambda _: None
        """The error with which the kernel refuses these arguments, if it does."""
        self.tensors = {name: x for name, x in example.items() if type(x) is np.ndarray}
        self.given: Point = {Axis(name, k): n for name, x in self.tensors.items() for k, n in enumerate(x.shape)}
        """The example's sizes."""
        self.given |= {Axis(name): example[name] for name in integers if name not in structures}
        self._lengths = {name: lengths_in(example[name], structures[name].kind, n) for name, n in totals.items()}
        for name, total in totals.items():
            self.given |= {Axis(name): total, Axis(name, 0): len(self._lengths[name])}
        self.base = dict(self.given)
        """The sizes that probes start from."""
        self.values = dict(self.tensors)
        self.longest: Point = {}
        """If set, the last sequence has all the elements, so that what fits it fits any others of that total.
        It has the length of the example's longest for each packed axis."""
        self._runs: dict[Any, Run] = {}

    def hold(self, names: Sequence[str]) -> None:
        """These Python integers are no sizes after all, and keep their values."""
        if names:
            self.given = {axis: size for axis, size in self.given.items() if axis.name not in names}
            self.rebase({axis: self.base[axis] for axis in self.given})

    def make_lopsided(self, name: str, packed: Sequence[Axis]) -> None:
        """If the reference takes that, the base keeps only its longest sequence, and the others are empty."""
        point = self.base | dict.fromkeys(packed, int(self._sequences(name, self.base, False).max()))
        self.longest = dict.fromkeys(packed, int(self._lengths[name].max()))
        if self.accepted(self.arguments(point)).is_blank:
            self.longest = {}
        else:
            self.rebase(point)

    def forget(self) -> None:
        self._runs.clear()

    def shape(self, name: str, point: Point) -> Shape:
        return tuple(point[Axis(name, k)] for k in range(self.tensors[name].ndim))

    def elements(self, point: Point) -> int:
        return sum(math.prod(self.shape(name, point)) for name in self.tensors)

    def _sequences(self, name: str, point: Point, has_empty: bool) -> Array:
        own, count, total = self._lengths[name].copy(), point[Axis(name, 0)], point[Axis(name)]
        if self.longest:
            own = np.diff(np.arange(count + 1) // max(count, 1) * total)
        elif count == len(own) and total >= own.sum():
            own[-1] += total - own.sum()
        else:
            own = np.diff(np.arange(count + 1) * total // max(count, 1))
        if has_empty and count > 1 and not self.longest:
            own[:2] = 0, own[:2].sum()
        return own

    def _tensor(self, name: str, point: Point, has_empty: bool) -> Array:
        """What is known of its structure decides. Otherwise it starts as it is, and goes on with like values."""
        structure, shape, known = self.structures.get(name), self.shape(name, point), self.values[name]
        if structure and structure.kind in RAGGED:
            return _describing(self._sequences(name, point, has_empty), structure.kind)
        if structure and structure.most and structure.kind != "integers":
            most = structure.most.at(point)
            places = np.arange(math.prod(shape)).reshape(shape) * (structure.kind == "indices")
            return np.asarray(most - places % max(most + 1, 1))
        if shape == known.shape:
            return known
        corner = tuple(map(slice, map(min, shape, known.shape, strict=False)))
        # An element depends on its index alone, so that probes of different sizes can be compared.
        pool = known.flat[:_MOST_DRAWN]
        steps = [np.random.default_rng(k).integers(len(pool), size=n) for k, n in enumerate(shape)]
        made = np.tile(pool, len(shape))[reduce(np.add.outer, steps)]
        made[corner] = known[corner]
        return made

    def arguments(
        self, point: Point, changes: Mapping[str, Any] | None = None, has_empty: bool = False
    ) -> dict[str, Any]:
        made: dict[str, Any] = {name: point.get(Axis(name), value) for name, value in self.example.items()}
        made |= {name: self._tensor(name, point, has_empty) for name in self.tensors} | dict(changes or {})
        for name, structure in self.structures.items():
            if structure.kind == "longest" and (of := structure.follows):
                kind = self.structures[of].kind if of in self.structures else ""
                made[name] = int(lengths_in(made[of], kind, point.get(Axis(of), 0)).max(initial=0))
        return made

    def run(self, point: Point) -> Run:
        """It also has to suit the kernel, and to give results where the base does."""
        key = tuple(point[axis] for axis in self.given)
        if key not in self._runs:
            if not self.can_afford(point):  # later runs may show that it can
                return Run(error="it is too large")
            run = self.accepted(self.arguments(point))
            is_lost = bool(run) and point != self.base and self._has_lost(run, point)
            self._runs[key] = Run(error="results are missing", progress=run.progress) if is_lost else run
        return self._runs[key]

    def can_afford(self, point: Point) -> bool:
        """Work is taken to grow as the arguments do, from that of the base or of any run on the way."""
        size, own = self.elements(point), [point[axis] for axis in self.given]

        def is_quick(sizes: Sequence[int]) -> bool:
            growth = size / max(self.elements(dict(zip(self.given, sizes, strict=True))), 1)
            return growth * self._work(sizes).total() <= _MOST_WORK

        if size > _MOST_ELEMENTS:
            return False
        base = [self.base[axis] for axis in self.given]
        if size <= _ANY_GROWTH * max(self.elements(self.base), 1):
            return True
        # Each element of a filter meets each one of the image.
        each = [math.prod(self.shape(x, point)) / max(math.prod(self.shape(x, self.base)), 1) for x in self.tensors]
        if self._work(base)["terms of convolution"] * math.prod(sorted(each)[-2:]) > _MOST_WORK:
            return False
        between = (
            sizes for sizes, run in self._runs.items() if run and all(map(_is_between, base, sizes, own, strict=True))
        )
        return is_quick(base) or any(map(is_quick, between))

    def _work(self, sizes: Sequence[int]) -> Counter[str]:
        return self._runs.get(tuple(sizes), Run()).work

    def _has_lost(self, run: Run, point: Point) -> bool:
        usual = self._runs.get(tuple(self.base[axis] for axis in self.given))
        if not usual:
            return False
        is_empty = any(not size and axis.name in self.tensors for axis, size in point.items())
        is_emptied = any(0 in a and 0 not in b for a, b in zip(run.shapes, usual.shapes, strict=False))
        return len(run.shapes) != len(usual.shapes) or (is_emptied and not is_empty)

    def accepted(self, arguments: Mapping[str, Any]) -> Run:
        run = self.attempt(arguments, is_lazy=True)
        refusal = self.refusal(arguments) if run else None
        return run if refusal is None else Run(error=refusal, progress=(math.inf,))

    def changed(self, point: Point, changes: Mapping[str, Any]) -> Run:
        """The reference alone, with other values for some arguments."""
        return self.attempt(self.arguments(point, changes))

    def rebase(self, point: Point) -> None:
        self.values = {name: self._tensor(name, point, False) for name in self.tensors}
        self.base = point
        self.forget()
        self.run(point)

    def shrink(self) -> Run:
        """Make the base as small as the reference lets it be. Gives the last run, which may have failed."""
        run = Run(error="no smaller arguments like the example were found")
        for point in itertools.islice(self._smaller(), _MOST_SHRINKS):
            if run := self._shrunk_to(point):
                self._halve_together()
                break
        return run

    def _shrunk_to(self, point: Point) -> Run:
        """It becomes the base, if the reference takes it."""
        least = min([size for axis, size in point.items() if size < self.given[axis]], default=math.inf)
        before, self.values = self.values, {}
        for name, x in self.tensors.items():
            corner = x[tuple(map(slice, self.shape(name, point)))] if name not in self._lengths else x
            may_index = is_integers(x) and x.itemsize > 2 and corner.max() >= least
            self.values[name] = np.where(corner > 0, 1 + corner % (int(least) - 1), corner) if may_index else corner
        if run := self.accepted(self.arguments(point)):
            self.base = point
        else:
            self.values = before
        return run

    def _halve_together(self) -> None:
        """Axes in one place may be in proportion, as before and after a stride."""
        for place in dict.fromkeys(map(self.place, self.given)):
            axes = [axis for axis in self.given if place and self.place(axis) == place and self.given[axis] > 1]
            while self.elements(self.base) > SMALL and min(map(self.base.__getitem__, axes), default=0) >= _SHORT[0]:
                if not self._shrunk_to(self.base | {axis: self.base[axis] // 2 for axis in axes}):
                    break

    def place(self, axis: Axis) -> int | None:
        """Counted from the end, as broadcasting does."""
        return None if axis.position is None else axis.position - self.tensors[axis.name].ndim

    def _smaller(self) -> Iterator[Point]:
        """The smallest first. Axes of one length change together, or else those that also have one place."""
        lengths = {size for axis, size in self.given.items() if axis.position is not None and size > _SHORT[0]}

        def group(axis: Axis) -> tuple[int, int | None]:
            return self.given[axis], self.place(axis)

        groups = [*dict.fromkeys(group(axis) for axis, size in self.given.items() if size in lengths)]
        choices = [dict.fromkeys([*[_halved(size, most) for most in _SHORT], size]) for size, _ in groups]
        if len(self.tensors) == 1 and groups and groups[0] == group(next(iter(self.given))):
            choices[0] = {2: None, **choices[0]}  # a network's batch, which may be all that can be made smaller
        found = []
        for sizes in itertools.islice(itertools.product(*choices), 3**8):
            chosen = dict(zip(groups, sizes, strict=True))
            point = {axis: chosen.get(group(axis), size) for axis, size in self.given.items()}
            splits = len({(size, new) for (size, _), new in chosen.items()}) - len(lengths)
            found.append((self.elements(point) * 16**splits, point))
        return (point for _, point in sorted(found, key=lambda each: each[0]) if self.can_afford(point))

    def use_fractions(self) -> None:
        """An example's floats may be constant, which hides what the results depend on. Nearly any takes these."""
        rng, own = np.random.default_rng(0), self.values
        floats = {name: np.asarray(rng.uniform(0.1, 0.9, x.shape)) for name, x in own.items() if is_float(x.dtype)}
        self.values = own | floats
        self.forget()
        if not self.run(self.base).in_full():
            self.values = own
            self.forget()
            self.run(self.base)


def _is_between(first: int, size: int, last: int) -> bool:
    return min(first, last) <= size <= max(first, last)


def _halved(size: int, most: int) -> int:
    while size > most:
        size = -(-size // 2)
    return size
