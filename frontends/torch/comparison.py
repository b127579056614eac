"""Running a translation beside its reference in float64: to test it, and to find the sizes at which it holds.

Export assumes that no size is 0 or 1, and much else that only its strides need. To keep all that would hide the very
cases that kernels get wrong, so each assumption is broken, and dropped if the two still agree.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from random import Random
from typing import Any

import numpy as np
import torch

from opsem.differential.conventions import PLAIN
from opsem.differential.generating.domain import Domain, variants
from opsem.differential.generating.frames import Frame, Recipe
from opsem.differential.generating.solver import Solver, Values, formula, leaves
from opsem.frontends.torch.references import SMALL, Reference
from opsem.frontends.torch.rules.orders import RANKED
from opsem.frontends.torch.tracing import failure, refusal
from opsem.frontends.torch.translation import Translation
from opsem.frontends.torch.widening import as_array, round_to
from opsem.reference.calls import evaluate
from opsem.reference.dtypes import FLOAT64, Array
from opsem.spec import SpecError
from opsem.spec.polynomials import difference
from opsem.spec.simplify import op
from opsem.spec.sorts import INT
from opsem.spec.terms import FALSE, Kind, Term, const, subterms
from opsem.spec.traces import Requirement

_AGREEMENT = 1e-6
"""The constants of a reference may have been rounded to float32, or be chosen by the dtype."""
LONG_ENOUGH, OTHERWISE = "the axis is long enough", "the reference fails or takes another path otherwise"


def _stored(result: Array, dtype: torch.dtype) -> Array:
    """A formula leaves out a last cast to float8, which the reference makes."""
    if not dtype.is_floating_point or dtype.itemsize > 1:
        return result
    round_to(held := torch.tensor(result, dtype=torch.float64), dtype)
    return np.asarray(held.numpy())


def _first_difference(ours: Sequence[Array], theirs: Sequence[Array], agreement: float) -> str | None:
    if len(ours) != len(theirs):
        return f"it gives {len(ours)} results for {len(theirs)}"
    for mine, right in zip(ours, theirs, strict=True):
        if mine.shape != right.shape:
            return f"it gives the shape {mine.shape} for {right.shape}"
        a, b = mine.astype(FLOAT64), right.astype(FLOAT64)
        rate = 0 if right.dtype.kind != "f" else agreement
        scale = np.abs(b[np.isfinite(b)]).max(initial=1e-3)
        for index in np.argwhere(~np.isclose(a, b, rate, rate * scale, equal_nan=True))[:1]:
            return f"it gives {a[tuple(index)]:.9g} for {b[tuple(index)]:.9g}"
    return None


def _divisors(claim: Term) -> list[Term]:
    return [part.args[1] for part in subterms([claim]) if part.kind in (Kind.FLOORDIV, Kind.MOD) and part.args[1].args]


def breaches(claim: Term) -> Iterator[Term]:
    """Its negation, and a wider miss: two paths often agree where they meet, as x[:7] and x do at a length of 7."""
    yield op(Kind.NOT, claim)
    if claim.kind in (Kind.LT, Kind.LE) and claim.args[0].sort is INT:
        low, high = claim.args
        yield op(Kind.LT, op(Kind.ADD, high, const(2)), low)


class Comparison:
    """`kept` has the claims about sizes that are known to be needed, each with its label, and `unstable` the rest."""

    def __init__(self, reference: Reference, translation: Translation, options: Mapping[str, Any]) -> None:
        self.reference, self.translation, self._options, self.random = reference, translation, options, Random(0)
        self.weights = {name: as_array(weight) for name, weight in translation.weights.items()}
        (variant,) = variants(translation, Domain(PLAIN, fixed=self.weights))
        examples = {**translation.examples, **translation.weights}
        self.frame = Frame(variant, tuple(example.ndim for example in examples.values()))
        shapes = zip(self.frame.sizes.values(), examples.values(), strict=True)
        self.example = {axis: size for axes, x in shapes for axis, size in zip(axes, x.shape, strict=True)}
        guards = {self._meant(claim): needed for claim, needed in translation.guards.items()}
        self.kept = {claim: needed.label for claim, needed in guards.items() if needed}
        choices = [self._meant(claim) for claim in translation.guards if claim.kind is Kind.OR]
        self.kept |= {claim: "the sizes agree" for claim in choices if claim.kind is Kind.EQ}
        # If two sizes need not agree after all, the weaker claim that export made of them may still be needed.
        self.unstable = [claim for claim in {**guards, **translation.guards} if claim not in self.kept]
        self.floors = [op(Kind.LE, const(least), axis) for axis, least in translation.least.items()]
        self.base: Values = {axis: 2 + k % 4 for k, axis in enumerate(self.example)}
        self.base = self.sizes([*self.unstable, *self.floors]) or self.example
        self.fill = "normal"
        self.agreement = _AGREEMENT if not translation.rounds else 2.0**-4

    def _meant(self, claim: Term) -> Term:
        """Where PyTorch would let a tensor broadcast or be shorter, and the example does not, sizes are to agree."""
        if claim.kind is Kind.OR and any(part.kind is Kind.EQ for part in claim.args):
            return op(Kind.OR, FALSE, *[self._meant(part) for part in claim.args if formula(part)(self.example)])
        if claim.kind in (Kind.LT, Kind.LE) and all(map(leaves, claim.args)):
            a, b = claim.args
            a = op(Kind.ADD, a, const(1)) if claim.kind is Kind.LT else a
            is_linear = all(len(factors) < 2 for factors in difference(a, b))
            if is_linear and leaves(a).isdisjoint(leaves(b)) and formula(a)(self.example) == formula(b)(self.example):
                return op(Kind.EQ, a, b)
        return claim

    def sizes(self, claims: Sequence[Term], alone: bool = False) -> Values | None:
        """The nearest to the base that meet these, and unless they are `alone` all that is kept."""
        solver = Solver([*self.frame.solver.constraints, *([] if alone else self.kept), *claims], [*self.example])
        return solver.solve(self.base, self.random)

    def arguments(self, sizes: Values) -> dict[str, Array] | None:
        recipe = Recipe(FLOAT64, self.fill, self.random.getrandbits(32))
        with np.errstate(all="ignore"):
            values = self.frame.mended(self.frame.drawn(sizes, recipe), sizes, recipe)
        return None if values is None else {given.payload: values[given] for given in self.frame.tensors}

    def _own(self, arguments: Mapping[str, Array]) -> dict[str, Array]:
        return {**self._options, **{name: arguments[name] for name in self.translation.examples}}

    def theirs(self, arguments: Mapping[str, Array]) -> list[Array]:
        self.reference.dry_run(own := self._own(arguments))
        return self.reference.values(self.reference.tensors(own))

    def runs(self, arguments: Mapping[str, Array] | None) -> list[Array]:
        """The results, or none if the reference does not take the arguments."""
        try:
            return self.theirs(arguments) if arguments else []
        except Exception:
            return []

    def _affordable(self, sizes: Values) -> dict[str, Array] | None:
        return self.arguments(sizes) if self.frame.cost(sizes) <= max(SMALL, 4 * self.frame.cost(self.base)) else None

    def _difference(self, arguments: Mapping[str, Array], theirs: Sequence[Array]) -> str | None:
        try:
            ours = evaluate(self.translation, *arguments.values())
        except SpecError as error:
            return None if RANKED in str(error) else str(error)  # with ties there is no one answer
        each = zip(ours if type(ours) is tuple else [ours], self.translation.outputs, strict=True)
        return _first_difference([_stored(x, node.meta["val"].dtype) for x, node in each], theirs, self.agreement)

    def _holds_at(self, sizes: Values) -> bool:
        theirs = self.runs(arguments := self._affordable(sizes))
        return bool(arguments and theirs and self._difference(arguments, theirs) is None)

    def _require_agreement(self, arguments: Mapping[str, Array] | None) -> int:
        """Raises unless the two agree. Gives the number of NaNs, on which they agree too easily."""
        name = self.translation.name
        if arguments is None:
            raise refusal(name, "no valid indices were found to compare it on; pass an example of its own size", "")
        shapes = ", ".join(f"{key}: {arguments[key].shape}" for key in self.translation.examples)
        try:
            theirs = self.theirs(arguments)
        except Exception as error:
            raise failure(name, f"it fails in float64 ({shapes})", error) from error
        if found := self._difference(arguments, theirs):
            raise refusal(name, f"what was traced differs from the reference in float64 ({shapes}): {found}", "")
        return sum(int(np.isnan(array).sum()) for array in theirs)

    def requirements(self, examples: Mapping[str, Any]) -> list[Requirement]:
        """Compare the two, and give what the sizes have to meet. `examples` are the user's own."""
        if sum(x.numel() for x in examples.values()) <= SMALL and not any(x.is_meta for x in examples.values()):
            given = {name: x.double() if x.is_floating_point() else x for name, x in examples.items()}
            weights = {name: w.double() if w.is_floating_point() else w for name, w in self.translation.weights.items()}
            self._require_agreement({name: as_array(x) for name, x in {**given, **weights}.items()})
        if self._require_agreement(self.arguments(self.base)):
            self.fill = "positive"
            self._require_agreement(self.arguments(self.base))
        self._keep_needed([claim for claim in self.unstable if len(leaves(claim)) > 1], self.floors)
        self._try_short_axes()
        self._keep_needed(self.unstable, [])
        for size in (1, 0):
            while (sizes := self._corner(size)) and not self._holds_at(sizes):
                self.kept[self._excluding(sizes)] = OTHERWISE
        self.kept |= {op(Kind.LE, const(1), size): LONG_ENOUGH for claim in self.kept for size in _divisors(claim)}
        for claim, label in [*self.kept.items()]:  # leave out what the others imply
            del self.kept[claim]
            if self.sizes([op(Kind.NOT, claim)]):
                self.kept[claim] = label
        return [Requirement(claim, self.kept[claim]) for claim in sorted(self.kept, key=lambda c: len(_divisors(c)))]

    def _try_short_axes(self) -> None:
        """Lower each axis below what was traced, for as long as the two agree."""
        for axis, least in self.translation.least.items():
            for size in reversed(range(least)):
                sizes = self.sizes([op(Kind.EQ, axis, const(size))])
                if sizes and not self._holds_at(sizes):
                    self.kept[op(Kind.LE, const(size + 1), axis)] = LONG_ENOUGH
                    break

    def _keep_needed(self, claims: Sequence[Term], granted: Sequence[Term]) -> None:
        """Keep each claim without which the two differ."""
        for claim in [claim for claim in claims if claim not in self.kept]:
            trials = (self.sizes([*granted, breach]) for breach in breaches(claim))
            if not all(self._holds_at(sizes) for sizes in trials if sizes):
                self.kept[claim] = OTHERWISE

    def _corner(self, size: int) -> Values | None:
        """Each axis as near to this size as it can be."""
        claims: list[Term] = []
        for axis, least in self.translation.least.items():
            each = (op(Kind.EQ, axis, const(k)) for k in range(size, least + 1))
            claims += islice((claim for claim in each if self.sizes([*claims, claim])), 1)
        return self.sizes(claims) if len(claims) > 1 else None

    def _excluding(self, sizes: Values) -> Term:
        """That some axis is longer than here, among the fewest that make it fail. Batch norm needs two values, say."""

        def fails(own: Values) -> bool:
            found = self.sizes([op(Kind.EQ, axis, const(size)) for axis, size in own.items()])
            return found is not None and not self._holds_at(found)

        own = {axis: sizes[axis] for axis in self.translation.least}
        for axis in [*own]:
            fewer = {other: size for other, size in own.items() if other is not axis}
            own = fewer if fewer and fails(fewer) else own
        for axis in own:
            while 0 < own[axis] < self.base[axis] and fails(own | {axis: own[axis] + 1}):
                own[axis] += 1
        return op(Kind.OR, FALSE, *[op(Kind.LT, const(size), axis) for axis, size in own.items()])

    def detached(self) -> list[str]:
        """The arguments for which autograd does not give the derivative. It follows `detach`, and a formula cannot."""
        reference, given = self.reference, self._own(self.arguments(self.base) or {})

        def wave(_: int, shape: tuple[int, ...]) -> Array:
            return np.asarray(np.sin(np.arange(1.0, np.prod(shape, dtype=int) + 1)).reshape(shape))

        def loss(name: str, x: Array) -> float:
            results = [y for y in reference.values(reference.tensors(given | {name: x})) if y.dtype.kind == "f"]
            return sum(float((np.nan_to_num(y, posinf=0, neginf=0) * wave(0, y.shape)).sum()) for y in results)

        found = []
        for name, x in [(name, given[name]) for name, dtype in reference.dtypes.items() if dtype.is_floating_point]:
            try:
                (slope,) = reference.gradients(reference.tensors(given), [name], wave, reference.plain())
            except RuntimeError:
                continue
            if slope is not None and not self.translation.rounds:
                step = 1e-6 * x * wave(0, x.shape)
                rise, parts = (loss(name, x + step) - loss(name, x - step)) / 2, slope * step
                found += [name] * bool(abs(rise - parts.sum()) > 1e-4 * np.abs(parts).sum() + 1e-12)
        return found
