"""A sample of the mutation run: a definition with one fault is no longer proved."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from opsem.proofs import prove
from opsem.spec import Definition
from opsem.spec.operators import defined_under

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="each mutant is tried in a fork")

# In a process of its own, since one that has started threads cannot safely fork.
SAMPLE = """
import dataclasses, random
import mutants

mutants.GRACE_SECONDS = 60
every = [m for m in mutants.mutants() if m.function.__name__ in ("tile", "tile_grad", "flip", "mv", "sub")]
for mutant in random.Random(0).sample(every, 8):
    print(mutants.outcome(mutant), mutant)
print(mutants.outcome(dataclasses.replace(mutant, new=mutant.old)), "unchanged")
"""


def test_mutants_are_rejected_and_the_original_is_not():
    benchmarks = Path(__file__).resolve().parents[2] / "benchmarks"
    done = subprocess.run([sys.executable, "-c", SAMPLE], cwd=benchmarks, capture_output=True, text=True, check=True)
    *faulty, original = done.stdout.splitlines()
    assert original == "survived unchanged"
    assert len(faulty) == 8
    assert [line for line in faulty if not line.startswith(("rejected", "ill-formed"))] == []


def test_each_definition_of_the_theory_is_proved_alone():
    """The mutation run counts on these proofs, as well as on those that `opsem prove` makes."""
    proofs = [prove(made, raise_exception=False) for made in defined_under("opsem.spec.theory", Definition).values()]
    assert {proof.status for proof in proofs} == {"proved"}
