"""Which of a formula's requirements only tracing made. The reference decides: it is run where each is broken."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opsem.differential.generating.solver import Values, formula, leaves
from opsem.frontends.torch.comparison import LONG_ENOUGH, OTHERWISE, Comparison, breaches
from opsem.frontends.torch.translation import ASSUMED
from opsem.spec.simplify import op
from opsem.spec.terms import ONE, Kind, Term, const, contains
from opsem.spec.traces import Requirement

_LONGEST = 1100
"""A size that was traced as a number may be the length of a loop in Python. This is past the last core size."""


class Widened(NamedTuple):
    requirements: list[Requirement]
    """In place of those that the comparison found."""
    freed: list[list[Term]]
    """Axes that tracing fixed. Those in one list have to agree."""

    def frees(self, condition: Term) -> bool:
        """Whether this is the claim that fixed one of them."""
        return condition.kind is Kind.EQ and any(axis in condition.args for axes in self.freed for axis in axes)


def widened(comparison: Comparison, requirements: Sequence[Requirement]) -> Widened:
    kept = {needed.condition: needed for needed in requirements}
    for needed in requirements:
        claim, others = needed.condition, [each for each in kept if each is not needed.condition]
        if needed.label is LONG_ENOUGH:
            least = _least(comparison, claim, others)
            kept = {least if each is claim else each: kept[each] for each in kept}
        elif needed.label in (ASSUMED, OTHERWISE) and not _is_meant(claim):
            floors = [op(Kind.LE, ONE, axis) for axis in leaves(claim)]
            trials = [comparison.sizes([*others, *floors, breach], alone=True) for breach in breaches(claim)]
            if any(trials) and all(comparison.runs_at(sizes) for sizes in trials if sizes):
                del kept[claim]
                is_floor = not formula(claim)(dict.fromkeys(leaves(claim), 0))
                kept |= {floor: Requirement(floor, LONG_ENOUGH) for floor in floors if is_floor and floor not in kept}
    freed = _freed(comparison)
    found = [Requirement(claim, needed.label) for claim, needed in kept.items()]
    for first, *rest in freed:
        most = const(max(_LONGEST, comparison.example[first]))
        claims = [op(Kind.LE, ONE, first), op(Kind.LE, first, most), *[op(Kind.EQ, first, axis) for axis in rest]]
        found += [Requirement(claim, "the reference takes other sizes than the traced one") for claim in claims]
    return Widened(found, freed)


def _is_meant(claim: Term) -> bool:
    """That sizes agree, or that not all are 0 or 1, at which PyTorch has its own ways."""
    is_agreement = claim.kind is Kind.EQ and len(leaves(claim)) > 1 and not contains(claim, Kind.MOD)
    return is_agreement or (claim.kind is Kind.OR and all(part.kind is not Kind.EQ for part in claim.args))


def _least(comparison: Comparison, claim: Term, others: Sequence[Term]) -> Term:
    """That an axis is as long as the reference needs, if that is shorter than the formula does."""
    low, axis = claim.args if claim.kind in (Kind.LE, Kind.LT) else (claim, claim)
    least = low.payload + (claim.kind is Kind.LT) if low.kind is Kind.CONST else 0
    for size in (1, 2, least // 2) if least > 2 else ():
        sizes = comparison.sizes([*others, op(Kind.EQ, axis, const(size))], alone=True)
        if sizes and comparison.runs_at(sizes):
            return op(Kind.LE, const(size), axis)
    return claim


def _freed(comparison: Comparison) -> list[list[Term]]:
    """Each fixed axis is made longer: alone, and else with all that are as long as it is."""
    translation = comparison.translation
    alike: dict[int, list[Term]] = defaultdict(list)
    for axis, size in translation.axes.items():
        if type(size) is int and size > 1 and axis.args[0].args[0].payload in translation.examples:
            alike[size].append(axis)
    found: list[list[Term]] = []
    for axes in alike.values():
        alone = [axis for axis in axes if _runs_longer(comparison, [axis])]
        others = [axis for axis in axes if axis not in alone]
        found += [[axis] for axis in alone] + [others] * (len(others) > 1 and _runs_longer(comparison, others))
    return found


def _runs_longer(comparison: Comparison, axes: Sequence[Term]) -> bool:
    base: Values = comparison.base
    arguments = comparison.arguments(base)
    if arguments is None:
        return False
    longer: Mapping[Term, int] = base | {axis: 2 * base[axis] for axis in axes}
    shapes = {slot.payload: comparison.frame.shape(slot, dict(longer)) for slot in comparison.frame.tensors}
    return bool(comparison.runs({name: np.resize(array, shapes[name]) for name, array in arguments.items()}))
