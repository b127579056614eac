"""`prove`, and the export of the queries that a proof rests on."""

from __future__ import annotations

import gc
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import sha256
from os import PathLike
from pathlib import Path

from opsem.proofs.attempts import attempt
from opsem.proofs.core.theorems import Theorem
from opsem.proofs.report import Proof, report
from opsem.proofs.verdicts import verdict
from opsem.spec import Definition
from opsem.spec.traces import Trace

_export: ContextVar[tuple[Path, set[Trace]] | None] = ContextVar("export", default=None)


def prove(definition: Definition, *, raise_exception: bool = True) -> Proof:
    """Prove an operator, a gradient or a theorem for every rank and size.

    Unless it is proved, this raises an AssertionError with the whole report. With `raise_exception=False` it
    returns the report instead.
    """
    __tracebackhide__ = True
    if not isinstance(definition, Definition):
        raise TypeError(f"prove takes a function marked @operator, @gradient or @theorem, not {definition!r}")
    started = time.perf_counter()
    with collector_paused():
        verdicts = [verdict(trace) for trace in definition.traces()]
    proof = report(verdicts, time.perf_counter() - started)
    if (export := _export.get()) is not None:
        for trace in definition.traces():
            _write(trace, *export)
    if raise_exception and proof.status != "proved":
        raise AssertionError(str(proof))
    return proof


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
