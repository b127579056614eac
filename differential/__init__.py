"""Testing a kernel against an operator's definition."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from opsem.differential.checker import Checker
from opsem.differential.errors import UsageError
from opsem.differential.operators import device_of
from opsem.differential.reporting.report import Failure, Report
from opsem.differential.running.libraries import Autograd, laid_out
from opsem.differential.settings import settings_from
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
    """Test a kernel against an operator or a gradient, on cases that are built from its requirements.

    Raises AssertionError, with the whole report, unless the kernel passes. With `raise_exception=False` the report
    is returned instead. The options are described in docs/checking.md:

    how it is called:  device, precision, dtype_of, out, inplace, overwrites, gradients, no_grad, build
    what it is for:    ranks, sizes, fixed, vary, layouts, index_dtypes, min_size, max_size, finite, requires,
                       shapes
    how it is run:     validation, isolate, timeout, seconds, max_failures, save
    """
    __tracebackhide__ = True
    options |= {} if dtypes is _UNNAMED else {"dtypes": dtypes}
    library = library or ("torch" if device_of(op) else "numpy")
    settings = settings_from({"library": library, "effort": effort, "seed": seed, **options}, op)
    checker = Checker(op, kernel, settings)
    try:
        report = checker.run()
    except KeyboardInterrupt:
        print(checker.report, file=sys.stderr)
        raise
    if raise_exception and not report.ok:
        raise AssertionError(str(report))
    return report
