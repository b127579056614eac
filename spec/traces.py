"""What running a definition on symbols leaves behind, and the recorder that collects it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from opsem.spec.errors import DefinitionError
from opsem.spec.terms import Kind, Term, node, substitute


@dataclass(frozen=True)
class Requirement:
    condition: Term
    label: str
    implicit: bool = False
    """It comes from a parameter's annotation: that a Shape holds naturals, say."""
    inherent: bool = False
    """It holds of any value that is defined: that a tensor's sizes are naturals, say."""


@dataclass(frozen=True)
class Step:
    """A step of a theorem's proof: a claim to prove, or instances of theorems to use."""

    claim: Term
    cited: bool = False


@dataclass(eq=False, repr=False)
class Trace:
    """A definition as terms, for one choice of its options."""

    definition: Any
    """The `Definition` that made it."""
    options: Mapping[str, Any]
    """The parameters that are Python values while the definition runs: None, a flag, one of some strings."""
    variables: tuple[Term, ...]
    """The other parameters, in order. A variable's payload is the parameter's name."""
    requirements: list[Requirement] = field(default_factory=list)
    results: tuple[Term, ...] = ()
    is_tuple: bool = False
    depth: int = 0
    """Of its results: see `nesting`."""
    promises: list[Requirement] = field(default_factory=list)
    """What a gradient's own code requires. It may not narrow its operator's domain, so these are goals."""
    steps: list[Step] = field(default_factory=list)
    measure: Term | None = None
    """The natural number that goes down when a theorem's proof uses the theorem itself."""
    triggers: list[tuple[Term, ...]] = field(default_factory=list)
    """Groups of calls. The prover tries the theorem wherever it meets every call of one group."""
    unfolded: list[Any] = field(default_factory=list)
    """The abstractions whose bodies a theorem's proof needs."""

    @property
    def opaque(self) -> bool:
        return bool(self.definition.opaque)

    def meaning(self, which: int) -> Term:
        """What a call stands for."""
        found: Term = self.definition.meaning(self, which)
        return found

    def at(self, arguments: Iterable[Term]) -> dict[Term, Term]:
        """Each variable with its argument."""
        return dict(zip(self.variables, arguments, strict=True))

    def __repr__(self) -> str:
        return str(self.definition.name)


def body_of(call: Term) -> Term:
    """What a call stands for, at its own arguments."""
    trace, which = call.payload
    return substitute(trace.meaning(which), trace.at(call.args))


def implication(premises: list[Term], conclusion: Term) -> Term:
    return node(Kind.OR, node(Kind.NOT, node(Kind.AND, *premises)), conclusion) if premises else conclusion


@dataclass
class Recorder:
    trace: Trace
    requirements: list[Requirement]
    """Where `require` writes."""
    binders: int = 0


_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


def current_recorder() -> Recorder | None:
    return _recorder.get()


@contextmanager
def under_binder() -> Iterator[None]:
    outer = _recorder.get()
    if outer is None:
        yield
    else:
        with recording(Recorder(outer.trace, outer.requirements, outer.binders + 1)):
            yield


def top_recorder(word: str) -> Recorder:
    """The recorder, for a word that only makes sense directly in a definition's body."""
    recorder = _recorder.get()
    if recorder is None:
        raise DefinitionError(f"{word} only works inside a definition, such as an @operator or a @theorem")
    if recorder.binders:
        raise DefinitionError(
            f"{word} cannot be used under a binder (in the function given to tensor, sum_over or for_all): "
            f"move it to the top of the definition, with for_all(domain, lambda i: ...) if it speaks of i"
        )
    return recorder


def record(requirement: Requirement, recorder: Recorder) -> None:
    if all(known.condition is not requirement.condition for known in recorder.requirements):
        recorder.requirements.append(requirement)
