"""Gives the prover random claims, right and spoilt, and has an independent interpreter judge each verdict.

python benchmarks/fuzz_prover.py [--minutes 60] [--first-seed 0] [--show SEED]

The exit status is 1 if a verdict is wrong, if `prove` raises, or if the rules prove what only the tests on numbers
then refute.
"""

import argparse
import random
import time
import traceback
from collections import Counter
from fractions import Fraction
from multiprocessing import Pool
from typing import Any, NamedTuple

import numpy as np
from fuzzing.claims import Claim, claim_of
from fuzzing.oracle import Array, Unsure, Values, drawn, judged, mp, nudged

from opsem.proofs import Proof, prove
from opsem.proofs.attempts import Failure, attempt
from opsem.spec import Definition, DefinitionError
from opsem.spec.work import own_budget

_INPUTS = 40
_BATCH = 150
"""Claims for one process, which keeps all that it has proved."""
_RULES_WORK = 500_000
"""For the try to prove, by the rules alone, a claim that the oracle has broken."""


class Result(NamedTuple):
    seed: int
    kind: str
    status: str
    is_broken: bool = False
    """Whether the oracle found an input at which the claim is wrong."""
    seconds: float = 0
    fault: str = ""


def _for_oracle(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return Array.of(value.shape, lambda i: _for_oracle(value[i].item()))
    if isinstance(value, float):
        exact = Fraction(value).limit_denominator(10**6)  # Z3 may have chosen a third
        exact = exact if float(exact) == value else Fraction(value)
        return mp.mpf(exact.numerator) / exact.denominator
    if callable(value):
        return lambda real: _for_oracle(float(value(_fraction(real))))
    if not isinstance(value, int):
        raise Unsure  # a tensor that is too large to build
    return value


def _fraction(real: Any) -> Fraction:
    if not mp.isfinite(real):
        raise Unsure
    return Fraction(float(real)).limit_denominator(10**6)


def _is_wrongly_refuted(claim: Claim, proof: Proof) -> bool:
    try:
        values = {name: _for_oracle(value) for name, value in (proof.counterexample or {}).items()}
    except Unsure:
        return False
    return judged(claim, values) in ("right", "outside", "kink")


def _breaks(claim: Claim, values: Values, leaves_out_points: bool) -> bool:
    """A law with assumptions may leave out a set of measure zero, but no region."""
    if judged(claim, values) != "wrong":
        return False
    return not leaves_out_points or all(judged(claim, nudged(values, random.Random(k))) == "wrong" for k in range(4))


def _passes_the_rules(definition: Definition) -> bool:
    with own_budget(_RULES_WORK):
        return not isinstance(attempt(definition.trace()), Failure)


def defined(claim: Claim) -> Definition:
    module = {"__name__": "fuzzed"}
    exec(claim.source, module)
    module["claim"].traces()
    return module["claim"]


def tried(seed: int) -> Result:
    claim = claim_of(seed)
    try:
        definition = defined(claim)
    except DefinitionError, ArithmeticError:
        return Result(seed, claim.kind, "ill-formed")
    started = time.process_time()
    try:
        proof = prove(definition, effort="quick", raise_exception=False)
    except Exception:
        return Result(seed, claim.kind, "raised", fault=traceback.format_exc(limit=-3))
    seconds, draw = time.process_time() - started, random.Random(seed)
    inputs = [drawn(claim, draw) for _ in range(_INPUTS)]
    is_partial = claim.kind == "gradient" and bool(proof.assumptions or not proof)
    wrong_at = next((values for values in inputs if _breaks(claim, values, is_partial)), None)
    fault = ""
    if proof.status == "proved" and wrong_at:
        fault = f"proved, but wrong at {_shown(wrong_at)}"
    elif proof.status == "refuted" and _is_wrongly_refuted(claim, proof):
        fault = f"wrongly refuted:\n{proof}"
    elif proof.status == "refuted" and wrong_at and _passes_the_rules(definition):
        fault = f"only the tests on numbers refute it, and it is wrong at {_shown(wrong_at)}"
    elif proof.status == "vacuous" and any(judged(claim, v) in ("right", "wrong") for v in inputs if v["x"].elements):
        fault = "vacuous, but an input meets its requirements"
    return Result(seed, claim.kind, proof.status, wrong_at is not None, seconds, fault)


def _shown(values: Values) -> str:
    def shown(value: Any) -> Any:
        if isinstance(value, Array):
            return value.shape, [shown(element) for element in value.elements.values()]
        return float(value) if isinstance(value, mp.mpf) else value

    return repr({name: shown(value) for name, value in values.items()})


def summary(results: list[Result]) -> str:
    counts = Counter((result.kind, result.status) for result in results)
    statuses = ("proved", "refuted", "vacuous", "unknown", "ill-formed", "raised")
    lines = [f"| Claims | {' | '.join(statuses)} |", f"|{'---|' * (len(statuses) + 1)}"]
    for kind in ("operator", "gradient", "theorem"):
        lines.append(f"| {kind}s | {' | '.join(str(counts[kind, status]) for status in statuses)} |")
    broken = Counter(result.status for result in results if result.is_broken)
    slowest = max(results, key=lambda result: result.seconds)
    lines.append(f"{len(results)} claims. The oracle broke {broken.total()}: {dict(broken)}")
    total = sum(result.seconds for result in results)
    lines.append(
        f"processor time in prove: {total:.0f} s, and at most {slowest.seconds:.1f} s, for seed {slowest.seed}"
    )
    return "\n".join([*lines, f"faults: {[result.seed for result in results if result.fault]}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--show", type=int, metavar="SEED", help="print one claim as a module, and its result")
    options = parser.parse_args()
    if options.show is not None:
        print(claim_of(options.show).source, *tried(options.show), sep="\n")
        return
    results: list[Result] = []
    deadline = time.monotonic() + 60 * options.minutes
    with Pool(1, maxtasksperchild=_BATCH) as pool:
        while time.monotonic() < deadline:
            results.append(pool.apply(tried, [options.first_seed + len(results)]))
            if results[-1].fault:
                print(f"seed {results[-1].seed}: {results[-1].fault}", flush=True)
    print(summary(results))
    raise SystemExit(any(result.fault for result in results))


if __name__ == "__main__":
    main()
