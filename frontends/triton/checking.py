"""A check's call of a launcher, emulated in every way that it may go: each configuration, and each order of atomics."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opsem.differential.cases import Flaw
from opsem.differential.running.libraries import flattened
from opsem.differential.running.outcomes import UNSUPPORTED, Emulated, Outcome
from opsem.differential.running.variants import Call
from opsem.frontends.triton.emulation import Emulation
from opsem.frontends.triton.findings import Finding, TooLong, Unsupported
from opsem.frontends.triton.launches import Variant

_WITHIN_A_PROGRAM = "races between the warps of one program, which is run as one thread"


def outcomes(call: Call) -> Outcome:
    first, *others = [outcome for _, outcome in ways(call)]
    return first._replace(others=tuple(others), seconds=first.seconds + sum(other.seconds for other in others))


def ways(call: Call) -> Iterator[tuple[Emulation, Outcome]]:
    """Up to the first that stops with a flaw."""
    first = Emulation(Variant())
    outcome = _outcome(call, first)
    yield first, outcome
    for variant in _variants(first):
        if outcome.flaw:
            return
        later = Emulation(variant)
        other = _outcome(call, later)
        first.configs = max(first.configs, later.configs)
        # A program may wait for those before it, as a GPU starts them in order.
        if not (variant.is_reversed and isinstance(later.stop, Unsupported)):
            outcome = other
            yield later, outcome


def _variants(first: Emulation) -> Iterator[Variant]:
    config = 1
    while config < first.configs:  # one configuration may lead to an autotuner with more
        yield Variant(config)
        config += 1
    if first.is_tuned:
        yield from (Variant(config, is_tuning=True) for config in sorted({0, first.configs - 1}))
    if any(kernel.has_atomics for kernel in first.kernels):
        yield Variant(is_reversed=True)


def _outcome(call: Call, emulation: Emulation) -> Outcome:
    reasons: list[str | None] = []

    def watched(kernel: Callable[[], Any]) -> Any:
        with emulation.running():
            returned = kernel()
        tensors = [part for part in flattened(returned) if isinstance(part, torch.Tensor)]
        reasons.extend(map(emulation.memory.why_undefined, tensors))
        return returned

    outcome, stop, variant = call(watched), emulation.stop, emulation.variant
    if stop is not None:
        kind = stop.kind if isinstance(stop, Finding) else UNSUPPORTED
        outcome = outcome._replace(flaw=Flaw(kind, str(stop), is_refusal=isinstance(stop, TooLong)))
    direct, stored = next(filter(None, reasons), None), emulation.memory.last_stored_undefined
    options = {"config": variant.config, "tuning": variant.is_tuning, "reverse": variant.is_reversed}
    emulated = Emulated(
        tuple(dict.fromkeys(kernel.name for kernel in emulation.kernels)),
        _way(emulation),
        ", ".join(f"{name}={value}" for name, value in options.items() if value),
        f"it comes from {direct}" if direct else stored and f"it may come from {stored}",
        emulation.wrap,
        tuple(_gaps(emulation)),
        emulation.compiling,
    )
    return outcome._replace(emulated=emulated, seconds=max(outcome.seconds - emulation.compiling, 0.0))


def _way(emulation: Emulation) -> str:
    ways = [f"with {config} for {name}" for name, config in emulation.chosen.items()]
    if emulation.variant.is_tuning:
        ways = ["in a first call, where the autotuner runs the kernel many times (see its restore_value)"]
    if emulation.variant.is_reversed:
        ways.append("with atomics in reverse order")
    return " and ".join(ways)


def _gaps(emulation: Emulation) -> Iterator[str]:
    if emulation.kernels:
        yield _WITHIN_A_PROGRAM
    if not emulation.has_all_combinations:
        yield "some combinations of the configurations of several autotuners"
    for kernel in emulation.kernels:
        if kernel.flow.signals:
            yield f"races in {kernel.name} after a program has acted on an atomic or a volatile load, as on a lock"
