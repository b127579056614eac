"""The five goals on one path of a launcher, as claims. A goal is proved when all of its claims are, on every path."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.proving import storages
from opsem.frontends.triton.proving.cells import Touch
from opsem.frontends.triton.proving.definitions import Definitions
from opsem.frontends.triton.proving.domain import CallDomain, Sizes
from opsem.frontends.triton.proving.elements import Constants
from opsem.frontends.triton.proving.events import Operation, Path, View, views_in
from opsem.frontends.triton.proving.goals import UPDATES, Obstacle, Progress
from opsem.frontends.triton.proving.proving import Prover
from opsem.frontends.triton.proving.storages import Contents, any_index
from opsem.frontends.triton.proving.symbols import applied
from opsem.spec.simplify import op
from opsem.spec.terms import FALSE, Kind, Term


class Obligations:
    """Of one path, at one value of each block size that a kernel is compiled for."""

    def __init__(
        self, path: Path, powers: Sizes, domain: CallDomain, prover: Prover, progress: Progress, constants: Constants
    ) -> None:
        self.path, self.powers, self.prover, self.progress, self.constants = path, powers, prover, progress, constants
        self.definitions = Definitions()
        self.storages = {
            view.storage: Contents(view, partial(applied, domain.inputs[name].function))
            for name, view in path.inputs.items()
        }
        self.written: set[int] = set()
        self.stores: dict[int, list[Callable[[], Touch]]] = {}
        """The kernels' stores to each storage."""
        self._replaced: set[int] = set()
        """The storages that PyTorch has written as a whole."""
        self._copies: dict[int, int] = {}
        """Each storage that a real run might not make, with the one that it would use."""

    def take_in(self, views: Sequence[View]) -> None:
        """Those that are new are tensors that the launcher holds."""
        unknown = partial(storages.unknown, "a tensor that is no argument")
        for view in views:
            self.storages.setdefault(view.storage, Contents(view, unknown))

    def finish(self, inplace: Sequence[str | None], overwrites: Sequence[str]) -> None:
        self.take_in(self.path.results)
        for view in self.path.results:
            self.require_written(view, "the result")
        self.touch([view.storage for view in self.path.results], ())
        returned = {self.original(view.storage) for view in self.path.results}
        for name, view in self.path.inputs.items():
            is_result = name in inplace or view.storage in returned or not self.path.results
            if is_result and name not in overwrites:
                self._require_updated(name, view.storage)

    def _require_updated(self, name: str, given: int) -> None:
        for storage in [own for own in self.stores if self.original(own) == given and own not in self._replaced]:
            with self.progress.modelling(UPDATES):
                index, facts = any_index(self.storages[storage].owner)
                claim = op(Kind.OR, FALSE, *[touch().reaches(index) for touch in self.stores[storage]])
                what = f"every element of {name} is written (if only some should be, name it in overwrites=)"
                self.claim(UPDATES, facts, claim, what)

    def operation(self, operation: Operation) -> None:
        self.take_in(views_in((operation.args, operation.options)))
        read = storages.reads_of(operation, self.storages)
        for view in read:
            self.require_written(view, f"what PyTorch's {operation.name} reads")
        self.touch([view.storage for view in read], [view.storage for view in operation.written()])
        self._replaced |= {view.storage for view in operation.written() if view == self.storages[view.storage].owner}
        self.storages |= storages.changes_of(operation, self.storages, self.prover)
        if operation.may_alias:
            self._copies[operation.result.storage] = self.original(operation.args[0].storage)

    def original(self, storage: int) -> int:
        return self._copies.get(storage, storage)

    def touch(self, read: Sequence[int], written: Sequence[int]) -> None:
        """A copy may be the original itself in a real run, so once either is written, the other may not be used."""
        self.written.update(written)
        for storage in (*read, *written):
            if any(other != storage and self.original(other) == self.original(storage) for other in self.written):
                raise Unsupported("a tensor that is used after a write to its `contiguous()`, or the other way round")

    def claim(self, goal: str, facts: Sequence[Term], claim: Term, what: str) -> None:
        if self.progress.is_open(goal) and not self.prover.shows(facts, claim):
            self.leave_open(goal, facts, claim, what)

    def leave_open(self, goal: str, facts: Sequence[Term], claim: Term, what: str, **more: Any) -> None:
        causes = "".join(f"; it depends on {cause}" for cause in self.definitions.unknowns_in([claim, *facts])[:1])
        configs = "".join(f", with {config}" for config in self.path.configs.values())
        reason = f"it could not be shown that {what}{configs}{causes}"
        self.progress.leave_open(goal, Obstacle(reason, [*self.prover.facts, *facts, op(Kind.NOT, claim)], **more))

    def require_written(self, view: View, what: str) -> None:
        contents = self.storages[view.storage]
        if not contents.is_whole and self.progress.is_open("coverage"):
            with self.progress.modelling("coverage"):
                index, facts = any_index(view)
                claim = contents.is_written(storages.owners_index(view, contents.owner, self.prover)(index))
                self.claim("coverage", facts, claim, f"every element of {what} is written")
