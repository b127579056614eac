"""Whether a kernel's results are right: their structure, and then their values, by each judge that applies."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from opsem.differential.cases import Flaw, Verdict
from opsem.differential.dtypes import Array, is_float
from opsem.differential.judging.bounded import bounded
from opsem.differential.judging.expectation import Expectation
from opsem.differential.judging.flaws import first_wrong
from opsem.differential.judging.gradients import gross_flaw
from opsem.differential.judging.oracle import Oracle
from opsem.differential.judging.references import formula_of
from opsem.differential.judging.simulated import ALL_RUNS, Simulated
from opsem.differential.running.harness import Slot

BY_SIMULATION = "within simulated rounding"
_HASTY_COST, _HASTY_RUNS = 1 << 16, 8
"""From this cost on, all the runs would take seconds for each case."""
_BOUNDED_IN_DOUBT = 1 << 22
"""Up to this cost, a large result that two runs do not explain meets the bound, which is sharper on a short formula."""


def judge(
    oracle: Oracle, results: Any, short_integers: bool = False, set_aside: Collection[str] = (), is_hasty: bool = False
) -> Verdict:
    """With `short_integers`, int32 stands for int64. The values of the results that are `set_aside` are not judged.

    If it `is_hasty`, a costly case fails only where a few runs show that it must.
    """
    arrays = {}
    for name, slot, given in _matched("out", oracle.slots, results):
        if flaw := _misfit(name, slot, given, short_integers):
            return Verdict(flaw)
        arrays[name] = given.astype(slot.dtype, copy=False)
    if set_aside:
        if arrays.keys() <= {*set_aside}:
            return Verdict()
        arrays |= {name: right for name, right in named(oracle, oracle.rounded).items() if name in set_aside}
    if is_hasty and oracle.cost > _HASTY_COST:
        return compared(oracle, arrays, _HASTY_RUNS)
    if oracle.is_large:
        return compared(oracle, arrays)
    raw = [array.tobytes() for array in arrays.values()]
    if oracle.last_judged and oracle.last_judged[0] == raw:
        oracle.last_judged[1].is_repeat = True
    else:
        oracle.last_judged = raw, compared(oracle, arrays)
    return oracle.last_judged[1]


def named(oracle: Oracle, arrays: list[Array]) -> dict[str, Array]:
    """Tensors for each of the slots, by the names that reports give them."""
    return dict(zip([name for name, _, _ in _matched("out", oracle.slots, oracle.slots)], arrays, strict=True))


def compared(oracle: Oracle, arrays: Mapping[str, Array], most_runs: int = ALL_RUNS) -> Verdict:
    """With fewer runs, an error that is close to the limit passes."""
    oracle = oracle.following([*arrays.values()])
    formula = oracle.formula if isinstance(oracle, Expectation) else None
    if formula and (oracle.is_exact or not oracle.is_large):
        return _by_own_formula(formula, arrays, most_runs)
    verdict = Verdict() if oracle.is_large else _by_bound(oracle, arrays)
    if verdict.flaw:
        return verdict
    found = _by_equality(oracle, arrays) if oracle.is_exact else _by_simulation(oracle, arrays, most_runs)
    if found.flaw and formula and not oracle.case.is_ordinary:
        return bounded(formula, arrays)[0]  # it knows better what right kernels make of extreme values
    if verdict.entries and verdict.entries.get("undecided", 0) <= found.entries.get("undecided", 0):
        found.entries = verdict.entries
    if not found.flaw and not oracle.is_exact and oracle.finer:
        finer, coarse = oracle.finer
        each = zip(arrays.items(), finer.values, coarse, strict=True)
        wide = {name: right if is_coarse else x for (name, x), right, is_coarse in each}
        found.flaw = _by_simulation(finer, wide, most_runs).flaw
    found.worst = verdict.worst
    return found


def _by_bound(oracle: Oracle, arrays: Mapping[str, Array]) -> Verdict:
    """An imported formula only counts where the reference itself is within its bound."""
    formula = formula_of(oracle)
    if formula is None:
        return Verdict()
    verdict = bounded(formula, arrays)[0]
    is_unfit = verdict.flaw and formula is not oracle and bounded(formula, named(oracle, oracle.rounded))[0].flaw
    return Verdict() if is_unfit else verdict


def _by_own_formula(oracle: Expectation, arrays: Mapping[str, Array], most_runs: int) -> Verdict:
    """The bound judges each element, and simulation the typical error and what the bound leaves open."""
    verdict, undecided = bounded(oracle, arrays)
    if verdict.flaw or undecided is None:
        return verdict
    is_ordinary = oracle.case.is_ordinary
    among = [
        left & (is_ordinary or is_discrete) for left, is_discrete in zip(undecided, oracle.are_discrete, strict=True)
    ]
    if is_ordinary or any(each.any() for each in among):
        simulated = Simulated(oracle, arrays, among)
        verdict.flaw, verdict.slopes = simulated.flaw(most_runs), simulated.slopes()
        for k, wanted in enumerate(among):
            decided = _decided(simulated, k, wanted) if wanted.any() else 0
            verdict.count(BY_SIMULATION, decided)
            verdict.count("undecided", -decided)
    return verdict


def _by_simulation(oracle: Oracle, arrays: Mapping[str, Array], most_runs: int) -> Verdict:
    if oracle.is_gradient and not oracle.case.is_ordinary and not isinstance(oracle, Expectation):
        return Verdict(gross_flaw(oracle, arrays, most_runs), entries={"undecided": oracle.size})
    simulated = Simulated(oracle, arrays, [None] * len(arrays))
    if oracle.is_large and oracle.cost <= _BOUNDED_IN_DOUBT and oracle.case.is_ordinary:
        simulated.flaw(2)
        if not simulated.is_explained and (flaw := _by_bound(oracle, arrays).flaw):
            return Verdict(flaw)
    verdict = Verdict(simulated.flaw(most_runs), slopes=simulated.slopes())
    if verdict.flaw:
        return verdict
    verdict.is_doubtful = most_runs < ALL_RUNS and not simulated.is_explained
    decided = sum(_decided(simulated, k, None) for k in range(len(arrays)))
    verdict.count(BY_SIMULATION, decided)
    verdict.count("undecided", oracle.size - decided)
    return verdict


def _decided(simulated: Simulated, k: int, among: Array | None) -> int:
    outliers = simulated.outliers[k]
    if among is None:
        return outliers.actual.size - len(outliers.undecided())
    return int(np.count_nonzero(among) - np.count_nonzero(np.take(among, outliers.undecided())))


def _by_equality(oracle: Oracle, arrays: Mapping[str, Array]) -> Verdict:
    verdict = Verdict(entries={"exactly": oracle.size})
    for (name, actual), expected in zip(arrays.items(), oracle.rounded, strict=True):
        wrong = np.asarray(actual != expected)
        if is_float(actual.dtype) and wrong.any():
            wrong &= ~(np.isnan(actual) & (np.isnan(expected) | oracle.may_spread_nan))
        verdict.flaw = verdict.flaw or first_wrong(name, wrong, expected, actual)
    return verdict


def _matched(name: str, slots: Any, given: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each tensor of the result, or else the first place where the structure differs."""
    if type(slots) is Slot or not isinstance(given, list | tuple) or len(given) != len(slots):
        yield name, slots, given
    else:
        for k, (slot, part) in enumerate(zip(slots, given, strict=True)):
            yield from _matched(f"{name}[{k}]", slot, part)


def _misfit(name: str, slot: Any, given: Any, short_integers: bool) -> Flaw | None:
    if type(slot) is not Slot or type(given) is not np.ndarray:
        wanted = "a tensor" if type(slot) is Slot else f"a {type(slot).__name__} of {len(slot)}"
        found = given if type(given) is str else f"a sequence of {len(given)}" if type(given) is list else "one tensor"
        return Flaw("wrong structure", f"{name} should be {wanted}, but is {found}", name)
    if given.shape != slot.shape:
        return Flaw("wrong shape", f"{name} should have shape {slot.shape}, but has {given.shape}", name)
    if given.dtype != slot.dtype and not (short_integers and given.dtype == "int32" and slot.dtype == "int64"):
        return Flaw(
            "wrong dtype", f"{name} should be {slot.dtype}, but is {given.dtype}", name, actual=given.dtype.name
        )
    return None
