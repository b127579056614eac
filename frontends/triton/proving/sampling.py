"""Inputs to run a launcher on, and the search for the smallest on which it fails. Nothing here is trusted."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice, product
from random import Random
from typing import Any, NamedTuple

import numpy as np
import z3

from opsem.differential.dtypes import Array, is_float
from opsem.frontends.triton.emulation import Emulation
from opsem.frontends.triton.launches import Variant
from opsem.frontends.triton.proving.domain import CallDomain, Sizes
from opsem.frontends.triton.proving.goals import GOALS
from opsem.frontends.triton.proving.references import Specification
from opsem.frontends.triton.proving.runs import SampleRun, Violation, as_array
from opsem.proofs.core.facts import RuleError
from opsem.proofs.core.infinities import over_reals
from opsem.proofs.counterexamples.models import Models, TooHard, exactly
from opsem.reference.program import Program
from opsem.spec.ranked import fixed
from opsem.spec.simplify import build, op, replace
from opsem.spec.sorts import INDEX, INT, tensor_of
from opsem.spec.terms import TRUE, Kind, Term, bind, const, make, subterms, variable

_MOST_ELEMENTS = 1 << 18
"""In all the arguments of a sample. A counterexample may have 16 times as many."""
_STRIDED = ("transposed", "stepped", "padded", "odd", "broadcast", "offset")
_SMALL = (2, 3, 5, 1, 4)
_MOST_BLOCK, _MOST_MODELS, _MOST_SHRINKS = 4096, 3, 80
_REPEATS = 3
"""A wrong value has to show with so many draws of the elements, or it may be an accident of rounding."""


class Refutation(NamedTuple):
    fault: Violation
    run: SampleRun


@dataclass
class RunSampler:
    launcher: Callable[..., Any]
    domain: CallDomain
    reference: Specification
    taken: Sequence[Term] = ()
    """What holds of the sizes that the launcher does not refuse."""
    agreed: int = 0
    """The runs in which nothing was wrong."""
    has_run: bool = False
    """Whether any got through its kernels, or to a fault in them."""

    @cached_property
    def _layouts(self) -> list[str]:
        asked = self.domain.narrowing.layouts
        return ["contiguous", *[layout for layout in _STRIDED if layout in asked]]

    @cached_property
    def _models(self) -> Models:
        return Models([*self.domain.facts, *self.taken], [*self.domain.sizes], z3.Context())

    @cached_property
    def _sentinels(self) -> list[int]:
        """The numbers that a requirement compares an element with, such as an index that is to be ignored."""
        tests = [part for part in subterms(self.domain.facts) if part.kind is Kind.EQ]
        reading = [test for test in tests if any(side.kind is Kind.APPLY for side in test.args)]
        return [side.payload for test in reading for side in test.args if side.kind is Kind.CONST and side.sort is INT]

    def is_affordable(self, sizes: Sizes, most: int = 16 * _MOST_ELEMENTS) -> bool:
        return sum(map(math.prod, self.domain.shapes_at(sizes).values())) <= most

    def samples(self, blocks: Iterable[int], hints: Iterable[Sizes]) -> Iterator[tuple[Sizes, str]]:
        """Small sizes, those of each path, and each size in turn just past a block and past several."""
        draw, free = Random(0), [*self.domain.sizes]
        lengths = sorted(block for block in blocks if 1 < block <= _MOST_BLOCK) or [16]
        wanted = [{size: draw.choice(_SMALL) for size in free} for _ in self._layouts]
        for block in dict.fromkeys([lengths[-1], lengths[len(lengths) // 2], lengths[0]]):
            wanted += [{size: draw.choice(_SMALL[:3]) for size in free} | {long: block + 1} for long in free]
            wanted += [{size: times * block + 3 + k for k, size in enumerate(free)} for times in (2, 9)]
            wanted += [dict.fromkeys(free, 2 * block)]
        found = [self._models.near(exactly(each)) for each in wanted]
        every = [dict.fromkeys(free, 1), *filter(None, found), self.domain.sizes, *islice(hints, 8)]
        distinct = {
            tuple(sizes[size] for size in free): sizes for sizes in every if self.is_affordable(sizes, _MOST_ELEMENTS)
        }
        yield from ((sizes, "contiguous") for sizes in distinct.values())
        yield from zip(islice(distinct.values(), 1, 13), cycle(self._layouts[1:]), strict=False)

    def around(self, held: Sequence[Term]) -> Iterator[tuple[Sizes, str]]:
        """The example, with each of these sizes halved, doubled, and at the usual widths of a head."""
        example = self.domain.sizes
        for size in held:
            for value in (max(example[size] // 2, 1), 2 * example[size], 16, 64, 128, 256):
                if self.is_affordable(example | {size: value}):
                    yield example | {size: value}, "contiguous"

    def past_powers(self) -> Iterator[tuple[Sizes, str]]:
        """Each size in turn just past each power of two."""
        free = [*self.domain.sizes]
        for long, exponent in product(free, range(3, _MOST_BLOCK.bit_length())):
            sizes = self._models.near(exactly(dict.fromkeys(free, 2) | {long: 2**exponent + 1}))
            if sizes and self.is_affordable(sizes, _MOST_ELEMENTS):
                yield sizes, "contiguous"

    def suspects(self, facts: Sequence[Term]) -> Iterator[tuple[Sizes, str]]:
        """The smallest sizes of which these hold. Sizes of 1 hide many faults, so larger ones follow."""
        free = [*self.domain.sizes]
        for least in (1, 2) if facts else ():
            with contextlib.suppress(TooHard, RuleError):
                floors = [op(Kind.LE, const(least), size) for size in free]
                for sizes in islice(
                    Models([*map(over_reals, facts), *floors], free, z3.Context(), brief=True).ascending(free),
                    _MOST_MODELS,
                ):
                    if self.is_affordable(sizes):
                        yield from ((sizes, layout) for layout in self._layouts)

    def refutation(self, sizes: Sizes, layout: str, seed: int = 0) -> Refutation | None:
        found = None
        for number in range(seed, seed + _REPEATS):
            run = self._run(sizes, layout, number)
            if run is None or (fault := run.fault(self.launcher)) is None:
                self.agreed += run is not None
                self.has_run |= run is not None
                return None
            found = Refutation(fault, run)
            self.has_run |= fault.goal in GOALS
            if fault.goal != "value":
                break
        return found

    def shrunk(self, found: Refutation, sizes: Sizes, layout: str, seed: int) -> Refutation:
        tries, sizes = iter(range(_MOST_SHRINKS)), {size: sizes[size] for size in self.domain.sizes}

        def again(smaller: Sizes, own: str) -> Refutation | None:
            other = None if next(tries, None) is None else self.refutation(smaller, own, seed)
            return other if other and other.fault.goal == found.fault.goal else None

        if layout != "contiguous" and (other := again(sizes, "contiguous")):
            found, layout = other, "contiguous"
        for size in [*sizes, *sizes]:
            passing = 0
            while sizes[size] - passing > 1:  # it doubles from 1, and then halves the gap
                value = min(2 * passing or 1, (passing + sizes[size]) // 2)
                if other := again(sizes | {size: value}, layout):
                    found, sizes[size] = other, value
                else:
                    passing = value
        return found

    def raises(self, sizes: Sizes) -> str | None:
        """The type of error that the launcher raises at these sizes and strides: "" for none, None if too large."""
        if not self.is_affordable(sizes):
            return None
        try:
            with Emulation(Variant()).running():
                self.launcher(*self.domain.blanks_at(sizes, is_filled=True))
        except Exception as error:
            return type(error).__name__
        return ""

    def _run(self, sizes: Sizes, layout: str, seed: int) -> SampleRun | None:
        """None if no arguments of these sizes were found that the domain and the reference take."""
        shapes, draw = self.domain.shapes_at(sizes), np.random.default_rng(seed)
        claims = replace(
            op(Kind.AND, TRUE, *self.domain.facts), {size: const(sizes[size]) for size in self.domain.sizes}
        )
        arguments = {name: as_array(value) if name in shapes else value for name, value in self.domain.example.items()}
        for name, shape in shapes.items():
            fills = _fills(arguments[name], shape, shapes, draw, seed, self._sentinels)
            arguments[name] = next((x for x in fills if self._meets(claims, name, _repeating(x, layout))), None)
            if arguments[name] is None:
                return None
            arguments[name] = _repeating(arguments[name], layout)
        if not self._meets_all(claims, arguments):
            return None
        reference, written = self.reference, {*self.reference.inplace, *self.reference.overwrites}
        is_safe = layout != "broadcast" or reference.is_given  # else it is not known which arguments are written
        layouts = {name: layout for name in shapes if is_safe and not (layout == "broadcast" and name in written)}
        flagged = [name for name, given in self.domain.inputs.items() if given.example.requires_grad]
        try:
            expected = reference.results(arguments)
            return SampleRun(arguments, layouts, expected, reference.inplace, reference.overwrites, flagged)
        except Exception:
            return None

    def _meets(self, claims: Term, name: str, array: Array) -> bool:
        """Those that speak of this tensor alone."""
        own = [
            c
            for c in (claims.args if claims.kind is Kind.AND else [claims])
            if c.free <= {self.domain.inputs[name].function}
        ]
        return self._meets_all(op(Kind.AND, TRUE, *own), {name: array})

    def _meets_all(self, claims: Term, arguments: dict[str, Any]) -> bool:
        claims = replace(claims, dict.fromkeys(self.domain.strides, const(1)))
        if claims.kind is Kind.CONST:
            return bool(claims.payload)
        read = [given for given in self.domain.inputs.values() if given.function in claims.free]
        tensors = [variable(given.name, tensor_of(given.whole.sort.element)) for given in read]
        for given, whole in zip(read, tensors, strict=True):
            index = [variable("i", INT) for _ in given.sizes]
            element = op(Kind.READ, fixed(whole, len(index), False), make(Kind.LIST, INDEX, tuple(index)))
            claims = replace(claims, {given.function: bind(index, element, build) if index else element})
        return bool(Program(tuple(tensors), (claims,))(*[arguments[given.name] for given in read])[0])


def _repeating(array: Array, layout: str) -> Array:
    """A stride of 0 needs equal rows."""
    return np.array(np.broadcast_to(array[:1], array.shape)) if layout == "broadcast" and array.ndim else array


def _fills(
    example: Array,
    shape: tuple[int, ...],
    shapes: dict[str, tuple[int, ...]],
    draw: np.random.Generator,
    seed: int,
    sentinels: Sequence[int],
) -> Iterator[Array]:
    """Those that are most likely to show a fault come first."""
    count, sizes = math.prod(shape), sorted({size for each in shapes.values() for size in each}, reverse=True)
    if is_float(example.dtype):
        values = draw.standard_normal(shape) * (0.02 if seed // _REPEATS % 4 == 3 else 1)
        fills = [np.abs(values) if (example > 0).all() and example.size > 4 else values, np.abs(values) + 0.5]
    elif example.dtype == bool:
        fills = [draw.random(shape) < 0.5]
    else:
        fills = [
            draw.permutation(size)[:count].reshape(shape)
            for size in sizes
            if size >= count and len(np.unique(example)) == example.size
        ]
        fills += [draw.integers(size, size=shape) for size in sizes]
        fills += [draw.integers(1, size + 1, shape) for size in sizes]
        fills += [np.sort([0, size, *draw.integers(size + 1, size=count)][:count]).reshape(shape) for size in sizes]
        if sentinels and seed % 2:
            fills[:0] = [np.where(draw.random(shape) < 0.3, draw.choice(sentinels), fill) for fill in fills]
    for fill in [*fills, np.resize(example, shape), np.zeros(shape)]:
        yield np.asarray(fill).astype(example.dtype)
