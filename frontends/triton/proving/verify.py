"""`verify`: its options, and the names of the example's arguments."""

from __future__ import annotations

import inspect
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opsem.differential.errors import UsageError
from opsem.differential.reporting.snippets import name_of
from opsem.differential.running.blame import described
from opsem.differential.running.layouts import LAYOUTS
from opsem.frontends.triton.emulation import emulate
from opsem.frontends.triton.proving.backward import Backward, float_tensors
from opsem.frontends.triton.proving.domain import CallDomain, DomainOptions
from opsem.frontends.triton.proving.goals import GOALS, SAFETY
from opsem.frontends.triton.proving.references import Specification
from opsem.frontends.triton.proving.report import Verification
from opsem.frontends.triton.proving.verifying import Verifier
from opsem.proofs.efforts import work_for
from opsem.proofs.proving import collector_paused
from opsem.spec.nesting import recursing

_PROOFS_WORTH = 4
"""A launcher gets the work of so many calls of `prove`."""


@recursing
def verify(
    reference: Any,
    kernel: Callable[..., Any],
    *,
    example: Any,
    layouts: Sequence[str] | None = None,
    sizes: Mapping[str, Sequence[Any]] | None = None,
    min_size: int = 1,
    max_size: int | None = None,
    requires: Callable[..., Any] | None = None,
    inplace: str | Sequence[str | None] | None = None,
    overwrites: Sequence[str] = (),
    gradients: bool = False,
    no_grad: Sequence[str] = (),
    library: str = "torch",
    effort: str = "standard",
    save: str | PathLike[str] | None = "opsem-failures",
    raise_exception: bool = True,
) -> Verification:
    """Prove a launcher of Triton kernels for all sizes and strides: bounds, races, coverage, overflow and value.

    `reference` is an operator, a PyTorch function, or None to leave out the value. `example` gives the ranks and
    dtypes. Unless all is proved this raises an AssertionError with the report, which `raise_exception=False` returns
    instead. The other options are those of `check`: see docs/verifying.md.
    """
    __tracebackhide__ = True
    began, work = time.perf_counter(), _PROOFS_WORTH * work_for(effort)
    args = _plain(example)
    if not callable(kernel) or not (reference is None or callable(reference)):
        raise UsageError("verify takes a reference or None, and then the function that launches the kernel")
    if library != "torch" or not {*(layouts or ())} <= LAYOUTS.keys():
        raise UsageError(f'verify is for library="torch", and its layouts are among {", ".join(LAYOUTS)}')
    narrowing, folder = (
        DomainOptions(layouts, sizes, min_size, max_size, requires),
        None if save is None else Path(save),
    )
    overwrites = [overwrites] if isinstance(overwrites, str) else overwrites
    own = [name for name in overwrites if not (gradients and re.fullmatch(r"dy\d*", name))]
    held = Specification(reference, inplace, own)
    held.find_formula(args)
    named = dict(zip(_names(held, kernel, len(args)), args, strict=False))
    report = _verified(held, kernel, named, narrowing, folder, work)
    if gradients:
        backward, cotangents = _backward(kernel, named, no_grad)
        names = ["dy"] if len(cotangents) == 1 else [f"dy{k}" for k in range(len(cotangents))]
        named = dict(zip(names, cotangents, strict=True)) | named
        report.take_backward(
            _verified(held.of_gradient(backward, [*named], overwrites), backward, named, narrowing, folder, work)
        )
    report.seconds = time.perf_counter() - began
    if raise_exception and not report.ok:
        raise AssertionError(str(report))
    return report


def _verified(
    held: Specification,
    kernel: Callable[..., Any],
    example: dict[str, Any],
    narrowing: DomainOptions,
    folder: Path | None,
    work: int,
) -> Verification:
    held.learn_names(example)
    report = Verification(name_of(kernel), held.name)
    with collector_paused():
        Verifier(
            kernel,
            held,
            CallDomain(example, held.operator, narrowing),
            report,
            GOALS if held.is_given else SAFETY,
            folder,
        ).run(work)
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


def _plain(example: Any) -> list[Any]:
    args = [*example] if isinstance(example, list | tuple) else [example]
    for value in args:
        if not isinstance(value, torch.Tensor) and any(isinstance(x, torch.Tensor) for x in tree_leaves(value)):
            raise UsageError("example: verify takes no list or dict of tensors: wrap the launcher in a lambda")
    if not any(isinstance(value, torch.Tensor) for value in args):
        raise UsageError("example: it takes the launcher's arguments, of which at least one is a PyTorch tensor")
    if any(isinstance(value, torch.Tensor) and not value.numel() for value in args):
        raise UsageError("example: a tensor of it is empty")
    return [_on_cpu(value) if isinstance(value, torch.Tensor) else value for value in args]


def _on_cpu(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else x.detach().cpu()


def _names(reference: Specification, launcher: Callable[..., Any], count: int) -> list[str]:
    if reference.operator is not None:
        names = [parameter.name for parameter in reference.operator.parameters if not parameter.keyword_only]
        needed = [p for p in reference.operator.parameters if not p.keyword_only and not p.has_default]
        if not len(needed) <= count <= len(names):
            raise UsageError(
                f"example: {reference.operator.name} takes {', '.join(names)}, and it has {count} arguments"
            )
        return names
    names = []
    with suppress(ValueError):
        parameters = inspect.signature(reference.function or launcher).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return names + [f"x{k or ''}" for k in range(len(names), count)]
