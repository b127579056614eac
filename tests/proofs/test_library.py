"""Everything that ships is proved, whatever was proved before it."""

import json
import os
import subprocess
import sys

import pytest

import opsem
from opsem.proofs import library
from opsem.proofs.theorems import rewrites
from opsem.spec import Claim
from opsem.spec.operators import catalogue, defined_in

EVERYTHING = {**library(), **catalogue()}


@pytest.mark.parametrize("name", EVERYTHING)
def test_is_proved_for_every_rank_and_size(name):
    proof = opsem.prove(EVERYTHING[name])
    assert (proof.status, proof.scope, proof.counterexample) == ("proved", "all", None)


def test_no_two_things_share_a_name():
    assert len(EVERYTHING) == len(library()) + len(catalogue())


def test_rewrite_rules_have_no_hints():
    traces = [claim.trace() for claim in defined_in(rewrites, Claim).values()]
    assert len(traces) >= 19
    assert not any(trace.steps or trace.measure or trace.unfolded for trace in traces)


def queries_after(names, hash_seed, directory):
    command = [sys.executable, "-c", "from opsem.cli import main; main()", "prove", "--json", "--smtlib", directory]
    run = subprocess.run([*command, *names], env=os.environ | {"PYTHONHASHSEED": hash_seed}, capture_output=True)
    assert {element["status"] for element in json.loads(run.stdout)["theorems"]} == {"proved"}
    return sorted(file.name for file in directory.iterdir())


def test_order_and_run_change_no_query(tmp_path):
    names = ["tile_grad", "sum_by_tiles", "permute_permute", "softmax_grad", "reshape_reshape", "sum_to_grad"]
    assert queries_after(names, "1", tmp_path / "a") == queries_after(names[::-1], "2", tmp_path / "b")
