"""`verify`: its options, and a proof for each dtype and direction."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from opsem.differential.errors import UsageError
from opsem.differential.reporting.snippets import name_of
from opsem.differential.running.blame import described
from opsem.differential.settings import Settings
from opsem.frontends.triton.emulation import emulate
from opsem.frontends.triton.proving import examples
from opsem.frontends.triton.proving.domain import CallDomain
from opsem.frontends.triton.proving.examples import Example
from opsem.frontends.triton.proving.goals import GOALS, SAFETY
from opsem.frontends.triton.proving.references import Specification
from opsem.frontends.triton.proving.report import Verification
from opsem.frontends.triton.proving.verifying import Verifier
from opsem.frontends.triton.proving.wrappers import OUT, Backward, WithOut, float_tensors
from opsem.proofs.efforts import work_for
from opsem.proofs.proving import collector_paused
from opsem.spec.nesting import recursing

_PROOFS_WORTH = 4
"""A launcher gets the work of so many calls of `prove`."""


_OPTIONS = (
    *("layouts", "sizes", "min_size", "max_size", "requires", "keep_equal", "fixed", "ranks", "finite"),
    *("dtypes", "index_dtypes", "dtype_of", "out", "inplace", "overwrites", "gradients", "no_grad"),
    *("library", "device", "precision", "effort", "save"),
)
"""Those of `check` that describe the domain or the call."""


@recursing
def verify(
    reference: Any, kernel: Callable[..., Any], *, example: Any, raise_exception: bool = True, **options: Any
) -> Verification:
    """Prove a launcher of Triton kernels for all sizes and strides: bounds, races, coverage, overflow and value.

    `reference` is an operator, a PyTorch function, or None to leave out the value. `example` gives the ranks and
    dtypes. Unless all is proved this raises an AssertionError with the report, which `raise_exception=False` returns
    instead. The options are those of `check` that describe the domain or the call: see docs/verifying.md.
    """
    __tracebackhide__ = True
    began = time.perf_counter()
    if not callable(kernel) or not (reference is None or callable(reference)):
        raise UsageError("verify takes a reference or None, and then the function that launches the kernel")
    for name in options.keys() - {*_OPTIONS}:
        raise UsageError(f"verify has no option {name!r}; it has {', '.join(_OPTIONS)}")
    settings = Settings(**{"library": "torch", **options})
    if settings.library != "torch":
        raise UsageError('verify is for library="torch"')
    given = examples.named(example, kernel if reference is None else reference, settings)
    parts = [
        (f"in {dtypes}" if dtypes else "", _both_ways(reference, kernel, converted, settings))
        for dtypes, converted in examples.in_each_dtype(given, settings, options)
    ]
    report = Verification(name_of(kernel), parts[0][1].reference)
    for label, part in parts:
        report.take(part, label if len(parts) > 1 else "")
    report.seconds = time.perf_counter() - began
    if raise_exception and not report.ok:
        raise AssertionError(str(report))
    return report


def _both_ways(reference: Any, kernel: Callable[..., Any], example: Example, settings: Settings) -> Verification:
    overwrites = [name for name in settings.overwrites if not (settings.gradients and re.fullmatch(r"dy\d*", name))]
    held = Specification(reference, settings.inplace, overwrites)
    held.find_formula([x.detach() if isinstance(x, torch.Tensor) else x for x in example.values()])
    if settings.out:
        return _verified(held, WithOut(kernel), example | {OUT: held.buffer_for(example)}, settings)
    report = _verified(held, kernel, example, settings)
    if settings.gradients:
        backward, cotangents = _backward(kernel, example, settings.no_grad)
        names = ["dy"] if len(cotangents) == 1 else [f"dy{k}" for k in range(len(cotangents))]
        example = dict(zip(names, cotangents, strict=True)) | example
        held = held.of_gradient(backward, settings.overwrites)
        report.take(_verified(held, backward, example, settings), "in the backward pass")
    return report


def _verified(held: Specification, kernel: Callable[..., Any], example: Example, settings: Settings) -> Verification:
    held.learn_names(example)
    report, domain = Verification(name_of(kernel), held.name), CallDomain(example, held.operator, settings)
    goals, folder = GOALS if held.is_given else SAFETY, None if settings.save is None else Path(settings.save)
    with collector_paused():
        Verifier(kernel, held, domain, report, goals, folder).run(_PROOFS_WORTH * work_for(settings.effort))
    return report


def _backward(
    kernel: Callable[..., Any], example: Mapping[str, Any], no_grad: Sequence[str]
) -> tuple[Backward, list[Any]]:
    """With an example of its cotangents."""
    inputs = [k for k, (name, x) in enumerate(example.items()) if float_tensors(x) and name not in no_grad]
    try:
        with emulate(), torch.no_grad():
            results = float_tensors(
                kernel(*[x.clone() if isinstance(x, torch.Tensor) else x for x in example.values()])
            )
    except Exception as error:
        raise UsageError(f"gradients: the forward pass fails on the example: {described(error)}") from None
    draw = torch.Generator().manual_seed(0)
    return Backward(kernel, len(results), inputs), [torch.randn(x.shape, generator=draw).to(x.dtype) for x in results]
