"""A short run of the fuzzer, and that it would notice a wrong verdict."""

from collections import Counter
from dataclasses import replace

import fuzz_prover
import pytest
from core_terms import seeds

ONCE_WRONG = (1605, 5005)
"""A maximum of nothing raised, and a gradient was refuted in the middle of a jump."""


def test_no_verdict_is_wrong():
    results = [fuzz_prover.tried(seed) for seed in (*seeds(30), *ONCE_WRONG)]
    assert [(result.seed, result.fault) for result in results if result.fault] == []
    counts = Counter((result.kind, result.status) for result in results)
    assert all(counts[kind, status] for kind in ("operator", "gradient", "theorem") for status in ("proved", "refuted"))


@pytest.mark.parametrize(("status", "least"), [("proved", 5), ("vacuous", 12)])
def test_a_prover_that_lies_is_found_out(status, least, monkeypatch):
    some_proof = fuzz_prover.prove(fuzz_prover.defined(fuzz_prover.Claim("theorem", 1, (), "n >= 0")))
    monkeypatch.setattr(fuzz_prover, "prove", lambda *_, **__: replace(some_proof, status=status))
    assert sum(bool(fuzz_prover.tried(seed).fault) for seed in range(25)) >= least
