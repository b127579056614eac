"""What lets a failure be run again: its folder on disk, and its snippet."""

from __future__ import annotations

from pathlib import Path

from opsem.differential import saving
from opsem.differential.judging.expectation import Expectation
from opsem.differential.operators import ImportedOperator, forward_of
from opsem.differential.reporting.report import Failure
from opsem.differential.reporting.snippets import snippet, target_of
from opsem.differential.running.harness import Harness
from opsem.differential.running.libraries import Autograd, unwrapped
from opsem.differential.settings import Settings
from opsem.spec import SpecError

_CALLING = ("library", "device", "precision", "out", "inplace", "overwrites", "dtype_of", "no_grad")


def keep(failure: Failure, harness: Harness, settings: Settings) -> None:
    case, kernel = failure.case, harness.kernel
    entry = {"arguments": case.arguments, "layouts": case.layouts}
    try:
        expectation: Expectation | None = Expectation(case, settings.precision)
    except SpecError:
        expectation = None
    if expectation:
        entry |= expectation.as_saved()
    header = {
        "operator": target_of(case.op),
        "kernel": target_of(unwrapped(kernel)),
        "autograd": isinstance(kernel, Autograd),
        "settings": {name: getattr(settings, name) for name in _CALLING}
        | {"validation": expectation is None, "dtypes": [failure.dtype], "gradients": settings.gradients},
        "failure": {"kind": failure.kind, "message": failure.message},
    }
    if isinstance(forward := forward_of(case.op), ImportedOperator):
        header["example"] = forward.example_for(case.arguments)
    if settings.save is not None:
        try:
            failure.saved = saving.save(Path(settings.save), case.op.name, header, [entry])
        except OSError as error:
            failure.unsaved = f"{error}; choose another folder with save="
    failure.snippet = snippet(case, harness, expectation and expectation.slots, failure.saved)
