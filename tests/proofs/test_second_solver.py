"""cvc5 contradicts none of the queries that a sample of the proofs rests on."""

import random
import runpy
from collections import Counter
from pathlib import Path

import pytest

from opsem.proofs import library
from opsem.spec.operators import catalogue

pytest.importorskip("cvc5")
script = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "second_solver.py"))


def test_it_would_notice_a_query_that_can_be_met():
    query = "(set-logic ALL)(set-info :status unsat)(declare-fun f0 () Int)(assert (< f0 0))(check-sat)"
    assert script["answer"](query) == "sat"


def test_it_agrees_with_z3(tmp_path):
    draw = random.Random(0)
    script["export"](draw.sample([*catalogue().values(), *library().values()], 10), tmp_path)
    files = sorted(tmp_path.glob("*.smt2"))
    answers = Counter(script["answer"](file.read_text(encoding="utf-8")) for file in draw.sample(files, 40))
    assert answers["sat"] == 0
    assert answers["unsat"] >= 30
