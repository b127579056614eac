"""Asks cvc5 every query that the built-in proofs rest on. Z3 answered unsat to each, so a sat would be a fault.

python benchmarks/second_solver.py [DIR]

DIR is a folder that `opsem prove --smtlib DIR` wrote. Without one, the whole library is proved first.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import cvc5

from opsem.proofs import exporting, library, prove
from opsem.spec.operators import catalogue

STEPS = 300_000
"""A count of cvc5's own steps, so that the answers do not depend on the machine."""


def answer(query):
    """One of "unsat", "unknown" and "sat"."""
    terms = cvc5.TermManager()
    solver, symbols = cvc5.Solver(terms), cvc5.SymbolManager(terms)
    solver.setOption("rlimit-per", str(STEPS))
    solver.setOption("nl-cov", "false")  # that procedure does not count its steps
    solver.setOption("tlimit-per", "10000")  # for the rare steps that are very slow
    parser = cvc5.InputParser(solver, symbols)
    parser.setStringInput(cvc5.InputLanguage.SMT_LIB_2_6, query, "query")
    while not (command := parser.nextCommand()).isNull():
        # Told which status to expect, cvc5 would abort instead of disagreeing.
        if command.getCommandName() not in ("set-info", "check-sat") and (error := command.invoke(solver, symbols)):
            raise ValueError(error)
    result = solver.checkSat()
    return "unsat" if result.isUnsat() else "sat" if result.isSat() else "unknown"


def export(definitions, directory):
    with exporting(directory):
        for definition in definitions:
            prove(definition)


def main(directory):
    started, counts = time.process_time(), Counter()
    for file in sorted(Path(directory).glob("*.smt2")):
        result = answer(file.read_text(encoding="utf-8"))
        counts[result] += 1
        if result != "unsat":
            print(result, file.name, flush=True)
    found = ", ".join(f"{counts[result]} {result}" for result in ("unsat", "unknown", "sat"))
    print(f"cvc5 {cvc5.__version__}, {counts.total()} queries: {found}, in {time.process_time() - started:.0f} s")
    return 1 if counts["sat"] or not counts else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if not sys.argv[1:]:
            export([*catalogue().values(), *library().values()], scratch)
        sys.exit(main(sys.argv[1] if sys.argv[1:] else scratch))
