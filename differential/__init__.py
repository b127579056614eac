"""Testing a kernel against an operator's definition."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from opsem.differential.checker import Checker
from opsem.differential.errors import UsageError
from opsem.differential.operators import ImportedOperator, forward_of, probed_of
from opsem.differential.reporting.report import Failure, Report
from opsem.differential.running.libraries import Autograd, laid_out
from opsem.differential.settings import Settings, settings_from
from opsem.spec import Operator
from opsem.spec.nesting import recursing

__all__ = ["Autograd", "Failure", "Report", "UsageError", "check", "laid_out"]

_UNNAMED = ("float32",)


@recursing
def check(
    op: Operator,
    kernel: Callable[..., Any],
    dtypes: Sequence[Any] = _UNNAMED,
    library: str | None = None,
    effort: str = "standard",
    seed: int = 0,
    raise_exception: bool = True,
    **options: Any,
) -> Report:
    """As `opsem.check`, for an operator or a gradient."""
    __tracebackhide__ = True
    options |= {} if dtypes is _UNNAMED else {"dtypes": dtypes}
    asked = {"library": library} if library else {}
    forward, probed = forward_of(op), probed_of(op)
    is_torch = isinstance(forward, ImportedOperator) and probed and (forward.device or not probed.is_strict)
    usual = {"library": "torch" if is_torch else "numpy", "effort": effort, "seed": seed}
    checker = Checker(op, kernel, settings_from({**usual, **asked, **options}, op))
    if probed and not probed.is_strict:
        checker.asked = (
            asked
            | options
            | {name: usual[name] for name in ("effort", "seed") if usual[name] != getattr(Settings, name)}
        )
    try:
        report = checker.run()
    except KeyboardInterrupt:
        print(checker.report, file=sys.stderr)
        raise
    if raise_exception and not report.ok:
        raise AssertionError(str(report))
    return report
