"""The tester's cases for a program in another language, and the tester's verdict on what that program wrote."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opsem.differential import saving
from opsem.differential.cases import Case, Flaw, Verdict
from opsem.differential.conventions import resolved
from opsem.differential.dtypes import dtype_named
from opsem.differential.errors import UsageError, generated_cases
from opsem.differential.generating.schedule import schedules
from opsem.differential.judging.comparison import judge
from opsem.differential.judging.elements import as_saved
from opsem.differential.judging.evidence import Evidence
from opsem.differential.judging.oracle import Oracle
from opsem.differential.judging.references import oracle_for
from opsem.differential.judging.trials import jobs
from opsem.differential.operators import for_checks, gaps_of
from opsem.differential.reporting.causes import Cause
from opsem.differential.reporting.report import Failure, Report
from opsem.differential.reporting.snippets import target_of
from opsem.differential.running.harness import Slot, slots_in
from opsem.differential.settings import Settings, settings_from
from opsem.spec import Operator, SpecError

_MORE = 96


def _collected(op: Operator, settings: Settings) -> tuple[list[dict[str, Any]], list[str]]:
    """The cases of a check as they are saved, and what they do not cover."""
    entries, gaps, op = [], gaps_of(op), for_checks(op)
    for dtype, own in schedules(op, replace(settings, layouts=["contiguous"]), settings.dtypes):
        for schedule in own:
            # A bias in a single number only shows over many cases.
            more = schedule.ordinary(_MORE * schedule.space.simplest[-1].gives_one_number * (schedule is own[0]))
            for case, oracle, *_ in jobs(schedule, itertools.chain(schedule, more)):
                began = time.thread_time()
                parts = {name: [*map(np.asarray, arrays)] for name, arrays in as_saved(oracle).items()}
                schedule.builder.took(case, time.thread_time() - began)
                entries.append({"dtype": dtype, **saving.entry_of(case), **parts})
            gaps += schedule.gaps()
    return entries, gaps


def export(op: Operator, settings: Settings, folder: Path) -> Mapping[str, Any]:
    """Write the cases of a check, and give their index. Results that are there stay, and no longer fit its id."""
    try:
        _make_way(folder)
        with generated_cases():
            entries, gaps = _collected(op, settings)
        if not entries:
            raise UsageError(f"no case of {op.name} could be built: {'; '.join(gaps) or 'widen the domain'}")
        header = {"name": op.name, "operator": target_of(op), "kernel": None, "autograd": False}
        chosen = {
            name: getattr(settings, name) for name in ("dtypes", "dtype_of", "no_grad", "precision", "effort", "seed")
        }
        return saving.save_export(folder, {**header, "settings": chosen, "not_covered": gaps}, entries)
    except OSError as error:
        raise UsageError(f"{folder} cannot be written to: {error.strerror or error}") from None


def _make_way(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in (saving.INDEX_FILE, saving.TENSORS_FILE):
        if (folder / name).exists():
            try:
                saving.load(folder).field("id", str)
            except UsageError:
                raise UsageError(f"{folder / name} is no export: move it, or choose another folder") from None


def judge_results(op: Operator, path: Path, most: int, precision: str | None = None) -> Report:
    """With the smallest case of each kind of failure, and `most` of those. A file that is not whole is an error."""
    began = time.perf_counter()
    saved, cases = _exported(op := for_checks(op), path)
    settings = settings_from(saved.field("settings", dict) | ({"precision": precision} if precision else {}))
    file = saved.path.with_name(saving.RESULTS_FILE)
    given = _results(file, saved.field("id", str), len(cases))
    report = Report(op.name, str(file), settings.seed, settings.precision, cases=len(cases))
    report.gaps = [*saved.field("not_covered", list)]
    failing: dict[tuple[str, str], list[tuple[int, int, Flaw]]] = {}
    called = resolved(settings.convention, op, settings.gradients)
    evidence: dict[str, Evidence] = defaultdict(Evidence)
    for number, (case, entry) in enumerate(zip(cases, saved.field("cases", list), strict=True)):
        case = replace(case, convention=called, dtype=dtype_named(entry["dtype"]))
        try:
            with np.errstate(all="ignore"):
                oracle = oracle_for(case, settings.precision)
                verdict = _verdict(oracle, number, given[number])
                verdict.flaw = verdict.flaw or evidence[entry["dtype"]].note(oracle, verdict)
        except SpecError as error:
            raise UsageError(f"case {number} of {saved.path} does not fit today's {op.name}: {error}") from None
        report.dtypes.setdefault(entry["dtype"], 0)
        report.note(case, entry["dtype"], verdict, oracle.size)
        if verdict.flaw:
            size = oracle.size + sum(array.size for _, array in case.tensors())
            failing.setdefault((entry["dtype"], verdict.flaw.kind), []).append((size, number, verdict.flaw))
    for (dtype, _), found in [*failing.items()][: max(most, 1)]:
        _, number, flaw = min(found)
        share = Cause(f"{len(found):,} of the {len(cases):,} cases fail in this way; the first is case {found[0][1]}")
        named = replace(flaw, message=f"case {number}: {flaw.message}")
        report.failures.append(Failure(cases[number], named, dtype, [share, *_unwritten(flaw, given[number])]))
    for dtype, each in evidence.items():
        report.weigh(each, f"{op.name} in {dtype}")
    report.seconds = time.perf_counter() - began
    return report


def _exported(op: Operator, path: Path) -> tuple[saving.Saved, list[Case]]:
    if not path.exists() or (path.is_dir() and not (path / saving.INDEX_FILE).exists()):
        state = "does not exist" if not path.exists() else "has other files" if any(path.iterdir()) else "is empty"
        raise UsageError(f"{path} {state}, so there is no {saving.INDEX_FILE}: `opsem export` writes it")
    saved = saving.load(path)
    if "id" not in saved.index:
        raise UsageError(f"{saved.path} is no export, as it has no id: for a saved failure, run `opsem replay`")
    if saved.field("name", str) != op.name:
        raise UsageError(f"{saved.path} holds cases of {saved.index['name']}, not of {op.name}")
    cases = saved.cases(op)
    if saving.fingerprint(saved.index, saved.tensors) != saved.index["id"]:
        raise UsageError(f"{saved.path} or {saving.TENSORS_FILE} beside it has changed since the export: export again")
    return saved, cases


def _results(file: Path, wanted: str, count: int) -> list[dict[str, Any]]:
    """For each case, what the file holds for it."""
    if not file.exists():
        raise UsageError(f"{file} is missing: your program writes it, as docs/porting.md describes")
    tensors, metadata = saving.read_tensors(file)
    if "id" not in metadata:
        raise UsageError(f'{file} does not say which cases it answers: its "__metadata__" needs "id": "{wanted}"')
    if metadata["id"] != wanted:
        raise UsageError(f"{file} is stale: it answers export {metadata['id']}, not {wanted}; run your program again")
    found: dict[str, dict[str, Any]] = {str(number): {} for number in range(count)}
    for key, tensor in tensors.items():
        number, is_result, _ = key.partition(".results.")
        if not is_result or number not in found:
            raise UsageError(f"{file} holds {key!r}, but a key is CASE.results.N, for a CASE from 0 to {count - 1}")
        found[number][key] = tensor
    return [*found.values()]


def _verdict(oracle: Oracle, number: int, given: Mapping[str, Any]) -> Verdict:
    slots = {f"{number}.results.{k}": slot for k, slot in enumerate(slots_in(oracle.slots))}
    for key, slot in slots.items():
        if key not in given:
            return Verdict(Flaw("missing result", f"there is no {key}, which is {slot.dtype} of shape {slot.shape}"))
    if extra := given.keys() - slots.keys():
        return Verdict(Flaw("wrong structure", f"{min(extra)} is one too many: the case has {len(slots)} results"))
    return judge(oracle, _nested(oracle.slots, map(given.get, slots)))


def _nested(slots: Any, arrays: Iterator[Any]) -> Any:
    return next(arrays) if type(slots) is Slot else [_nested(part, arrays) for part in slots]


def _unwritten(flaw: Flaw, given: Mapping[str, Any]) -> list[Cause]:
    is_blank = flaw.kind == "wrong value" and not any(array.tobytes().strip(b"\0") for array in given.values())
    return [Cause("every byte of its results is 0: they may not have been written")] * is_blank
