"""Every path of a launcher: Z3 proposes sizes that no path so far is for, until the prover shows that none are left."""

import contextlib
import linecache
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import z3
from triton.compiler.errors import CompilationError

from opsem.differential.running.blame import described
from opsem.frontends.triton.device import OnCpu
from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.launches import Launches, Variant
from opsem.frontends.triton.proving.domain import CallDomain, Sizes
from opsem.frontends.triton.proving.events import Launched, Path
from opsem.frontends.triton.proving.proving import LONG, Prover
from opsem.frontends.triton.proving.tracing import Tracer, Unknowns
from opsem.proofs.core.facts import conjunction
from opsem.proofs.counterexamples.models import Models, exactly
from opsem.spec.simplify import op
from opsem.spec.terms import FALSE, Kind, Term
from opsem.spec.work import spend

_MOST_PATHS = 150
_MOST_VALUES = 6
"""A size for which the launcher has a path of its own at more values than this is held at the example's."""
_TRACING_WORK = 40_000
_MOST_COMPARED = 1 << 22
"""Elements, in a call on real tensors that a path is compared with."""


class TakenApart(Exception):
    """The launcher needs the very value of these sizes."""

    def __init__(self, sizes: Sequence[Term], is_compiled: bool) -> None:
        """It `is_compiled` if they are `constexpr`s, such as the width of a head."""
        self.sizes, self.is_compiled = sizes, is_compiled


@dataclass
class Paths:
    unknowns: Unknowns = field(default_factory=Unknowns)
    taken: list[Path] = field(default_factory=list)
    refused: list[Path] = field(default_factory=list)
    has_all_combinations: bool = True
    configs: int = 1


def explored(launcher: Callable[..., Any], domain: CallDomain, raises: Callable[[Sizes], str | None]) -> Paths:
    """`raises` names the type of error that a real run has at some sizes: "" for none, and None if it cannot tell."""
    paths, config = Paths(), 0
    while config < paths.configs:
        for path in _of_one_configuration(launcher, domain, paths, Variant(config)):
            if path.error is None:
                _require_same_launches(launcher, domain, path, paths.unknowns)
                paths.taken.append(path)
            else:
                _require_refusal(path, paths.unknowns, raises)
                paths.refused.append(path)
        config += 1
    if not paths.taken:
        raise Unsupported(f"a launcher that refuses every input: {described(paths.refused[0].error or Exception())}")
    return paths


def _of_one_configuration(
    launcher: Callable[..., Any], domain: CallDomain, paths: Paths, variant: Variant
) -> Iterator[Path]:
    hints: Sizes | None = {**domain.sizes, **domain.strides}
    known: list[Term] = []
    values: defaultdict[frozenset[Term], set[Term]] = defaultdict(set)
    while hints is not None:
        spend(_TRACING_WORK)
        tracer = Tracer(domain, paths.unknowns, hints, variant)
        path = tracer.path(launcher)
        if path.error is not None and not known and not paths.unknowns.read:  # what is read out is a guess
            raise Unsupported(f"the example cannot be traced: {described(path.error)}")
        paths.configs = max(paths.configs, tracer.configs)
        paths.has_all_combinations &= tracer.has_all_combinations
        if conjunction(path.guards) in known or len(known) >= _MOST_PATHS:
            raise Unsupported(f"a launcher with more paths than can be followed, such as {conjunction(path.guards)}")
        known.append(conjunction(path.guards))
        for guard in path.guards:
            if guard.kind is Kind.EQ and any(side.kind is Kind.CONST for side in guard.args):
                values[guard.free].add(guard)
                if len(values[guard.free]) > _MOST_VALUES and (sizes := [k for k in domain.sizes if k in guard.free]):
                    raise TakenApart(sizes, paths.unknowns.compiled.issuperset(sizes))
        yield path
        hints = _other_sizes(domain, paths.unknowns, known)
    facts = [*domain.facts, *paths.unknowns.facts(), *paths.unknowns.further_facts()]
    if not Prover(facts, ()).shows((), op(Kind.OR, FALSE, *known), LONG):
        raise Unsupported("a launcher of which it could not be shown that every path has been followed")


def _other_sizes(domain: CallDomain, unknowns: Unknowns, known: Iterable[Term]) -> Sizes | None:
    """Small ones that differ from each other, so that the path is as general as can be."""
    facts = [*domain.facts, *unknowns.facts(), *unknowns.further_facts(), *[op(Kind.NOT, path) for path in known]]
    free = [*domain.sizes, *domain.strides, *unknowns.spare, *unknowns.read]
    wanted = {unknown: 2 + k for k, unknown in enumerate([*domain.sizes, *domain.strides])}
    modest = [[(size, 2, most) for size in domain.sizes] for most in (1 << 22, 1 << 12, 64)]
    return Models(facts, free, z3.Context()).near(exactly(dict.fromkeys(unknowns.spare, 0)), *modest, exactly(wanted))


class _Names(Launches):
    """Notes each launch, and runs none."""

    def __init__(self, config: int) -> None:
        super().__init__(Variant(config))
        self.launched: list[str] = []

    def launch(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> None:
        self.launched.append(function.__name__)


def _require_same_launches(launcher: Callable[..., Any], domain: CallDomain, path: Path, unknowns: Unknowns) -> None:
    """On symbols a launcher may go another way than on numbers, as when it catches an error of tracing."""
    is_made_up = unknowns.read or any(path.hints.get(unknown) for unknown in unknowns.spare)
    if is_made_up or sum(map(math.prod, domain.shapes_at(path.hints).values())) > _MOST_COMPARED:
        return
    real = _Names(path.config)
    with contextlib.suppress(Exception), real.caught(), OnCpu(lambda *_: None):
        launcher(*domain.blanks_at(path.hints, is_filled=True))
    traced = {event.function.__name__ for event in path.events if isinstance(event, Launched)}
    if not traced.issuperset(real.launched):
        missing = next(name for name in real.launched if name not in traced)
        raise Unsupported(f"a launcher that launches {missing} on tensors, but not on symbols")


def _require_refusal(path: Path, unknowns: Unknowns, raises: Callable[[Sizes], str | None]) -> None:
    """An error of tracing may look like a launcher that refuses an input, so a real run has to raise it too."""
    error = path.error
    assert error is not None
    if isinstance(error, Unsupported):
        raise error
    is_made_up = any(path.hints.get(unknown) for unknown in unknowns.spare) or bool(unknowns.read)
    real = raises(path.hints)
    if real != type(error).__name__ and not ((real is None or is_made_up) and _is_deliberate(error)):
        raise Unsupported(f"a launcher that cannot be traced where {conjunction(path.guards)}: {described(error)}")


def _is_deliberate(error: Exception) -> bool:
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_own = "/torch/" not in last.filename.replace("\\", "/") and not isinstance(error, CompilationError)
    return is_own and (
        isinstance(error, AssertionError) or "raise " in linecache.getline(last.filename, last.lineno or 0)
    )
