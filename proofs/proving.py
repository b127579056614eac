"""`prove`, and the export of the queries that a proof rests on."""

import gc
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from hashlib import sha256
from os import PathLike
from pathlib import Path

from opsem.proofs.attempts import attempt
from opsem.proofs.core.theorems import Theorem
from opsem.proofs.deciding import Outcome, decide
from opsem.proofs.efforts import REPORTING, work_for
from opsem.proofs.report import Proof, report
from opsem.spec import Definition
from opsem.spec.nesting import recursing
from opsem.spec.traces import Trace
from opsem.spec.work import own_budget

_LARGE_BLOCK = 30_000_000
"""Bytes. glibc ignores a block of more than 32 MiB."""
_export: ContextVar[tuple[Path, set[Trace]] | None] = ContextVar("export", default=None)


@recursing
def prove(definition: Definition, *, effort: str = "standard", raise_exception: bool = True) -> Proof:
    """Prove an operator, a gradient or a theorem for every rank and size.

    Unless it is proved, this raises an AssertionError with the whole report. With `raise_exception=False` it
    returns the report instead. `effort` is "quick", "standard" or "thorough", and says how soon it gives up.
    """
    __tracebackhide__ = True
    if not isinstance(definition, Definition):
        raise TypeError(f"prove takes a function marked @operator, @gradient or @theorem, not {definition!r}")
    started, work = time.perf_counter(), work_for(effort)
    with collector_paused():
        outcomes = _decided(tuple(definition.traces()), work)
        proof = report(outcomes, time.perf_counter() - started, REPORTING * work)
    if (export := _export.get()) is not None:
        for theorem in filter(None, [outcome.verdict.theorem for outcome in outcomes]):
            _write(theorem.trace, *export)
    if raise_exception and proof.status != "proved":
        raise AssertionError(str(proof))
    return proof


@cache
def _decided(traces: tuple[Trace, ...], work: int) -> list[Outcome]:
    # Each query has a Z3 context of its own, whose memory glibc would hand back and fault in again, at a fifth of a
    # proof's time. It keeps up to twice the largest block that it has seen freed, so this makes and frees one.
    bytes(_LARGE_BLOCK)
    outcomes = []
    with own_budget(work):
        for trace in traces:
            outcomes.append(decide(trace))
            if outcomes[-1].verdict.status == "refuted":
                break
    return outcomes


@contextmanager
def collector_paused() -> Iterator[None]:
    """A proof makes very many terms and next to no cycles, and a full collection can take seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def exporting(directory: str | PathLike[str]) -> Iterator[None]:
    """Write, as SMT-LIB, each query behind what is proved in this block, its lemmas' queries included."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    token = _export.set((Path(directory), set()))
    try:
        yield
    finally:
        _export.reset(token)


def _write(trace: Trace, directory: Path, written: set[Trace]) -> None:
    theorem = attempt(trace)
    if trace in written or not isinstance(theorem, Theorem):
        return
    written.add(trace)
    stem = re.sub(r"\W", "_", trace.definition.name)
    for query in theorem.queries:
        text = f"(set-logic ALL)\n(set-info :status unsat)\n{query}\n(check-sat)\n"
        (directory / f"{stem}-{sha256(query.encode()).hexdigest()[:12]}.smt2").write_text(text, encoding="utf-8")
    for lemma in theorem.rests_on:
        _write(lemma, directory, written)
