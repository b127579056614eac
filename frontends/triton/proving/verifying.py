"""The order of work: follow the launcher's paths, run it on samples, prove what no run has refuted, and look again."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, product, takewhile
from pathlib import Path as Folder
from typing import Any

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure

from opsem.differential.running.blame import described, is_refusal
from opsem.frontends.triton.device import DESCRIPTION
from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.proving import saving
from opsem.frontends.triton.proving.domain import CallDomain, Sizes
from opsem.frontends.triton.proving.elements import Constants
from opsem.frontends.triton.proving.events import Launched, Path, lowered
from opsem.frontends.triton.proving.goals import UPDATES, Obstacle, Progress
from opsem.frontends.triton.proving.launching import LaunchClaims
from opsem.frontends.triton.proving.obligations import Obligations
from opsem.frontends.triton.proving.overflow import smallest_wrap
from opsem.frontends.triton.proving.paths import Paths, TakenApart, explored
from opsem.frontends.triton.proving.proving import BRIEF, Prover, Theorems, is_particular
from opsem.frontends.triton.proving.references import Specification
from opsem.frontends.triton.proving.report import GoalReport, Verification
from opsem.frontends.triton.proving.runs import SampleRun
from opsem.frontends.triton.proving.sampling import RunSampler
from opsem.frontends.triton.proving.symbols import at_least, below
from opsem.frontends.triton.proving.values import require_values
from opsem.frontends.triton.wraps import Wrap
from opsem.proofs.core.facts import conjunction, equal
from opsem.proofs.core.theorems import Theorem
from opsem.spec.simplify import op, replace
from opsem.spec.terms import FALSE, Kind, Term, const
from opsem.spec.work import at_most, spend

_POWERS = [1 << k for k in range(21)]
"""Triton compiles no tile of more elements."""
_MOST_BLOCK_CHOICES = 64
_PATHS_SHARE, _SAFETY_SHARE = 0.3, 0.2
"""Of the work: for following the paths, and for the other goals if the value has used up the rest."""
_ABOUT_CONSTANTS = re.compile(r"maximum tensor numel|power of 2|shapes should have|must be (greater|>=)")
"""How Triton refuses a block size."""
_CASE_WORK, _SEARCH_WORK = 30_000, 2_000_000
_ALWAYS_ASSUMED = (
    "no two arguments share memory, nor two elements of a tensor that is written",
    "the lanes of one program finish each operation before they start the next",
    "64-bit integers do not wrap, and the grid is one that CUDA launches",
    "what a kernel promises the compiler is true: tl.assume, tl.multiple_of, and the alignment of a descriptor",
    f"a launcher that asks about its GPU is told of {DESCRIPTION}",
)


@dataclass
class Verifier:
    launcher: Callable[..., Any]
    reference: Specification
    domain: CallDomain
    report: Verification
    goals: Sequence[str]
    save: Folder | None
    _theorems: Theorems = field(default_factory=dict)
    _is_through: bool = False
    """Whether the claims of every path have been put to the prover."""
    _held: dict[str, int] = field(default_factory=dict)
    """The block sizes that keep the example's value, as there would be too many kernels to compile."""
    _specialised: list[Term] = field(default_factory=list)
    """The sizes that the launcher's Python needs as numbers, as in `int(n)` or `range(n)`."""

    def run(self, work: float) -> None:
        progress, paths, whole = Progress({*self.goals, UPDATES}), Paths(), self.domain
        with self._within(_PATHS_SHARE * work, progress, self.goals), progress.modelling(*self.goals):
            paths = self._paths()
        taken = [*paths.unknowns.facts(), op(Kind.OR, FALSE, *[conjunction(path.guards) for path in paths.taken])]
        self._sampler = RunSampler(self.launcher, self.domain, self.reference, taken if paths.taken else ())
        if self.reference.why_no_formula:
            progress.leave_open("value", Obstacle(self.reference.why_no_formula))
        blocks, hints = set[int](), [path.hints for path in paths.taken]
        with progress.modelling(*self.goals):
            blocks = _blocks(paths)
        self._try(self._sampler, self._sampler.samples(blocks, hints), progress)
        if self.domain.pinned:  # what the proof leaves out is still tested
            wider = RunSampler(self.launcher, whole, self.reference)
            self._try(wider, chain(wider.around(self.domain.pinned), wider.samples(blocks, ())), progress)
        with self._within((1 - _PATHS_SHARE - _SAFETY_SHARE) * work, progress, ["value"]):
            self._prove(paths, progress)
        if not self._is_through:
            with self._within(_SAFETY_SHARE * work, progress, self.goals):
                self._prove(paths, progress)  # what has been proved is remembered
        if self._held:
            self._try(self._sampler, self._sampler.past_powers(), progress)
        self._look_again(progress)
        self._sum_up(paths, whole, progress)

    @contextmanager
    def _within(self, work: float, progress: Progress, goals: Sequence[str]) -> Iterator[None]:
        """None of these goals is proved by a block that does not run to its end."""
        with at_most(work):
            yield
            return
        for goal in goals:
            progress.leave_open(goal, Obstacle('the work that is allowed ran out: effort="thorough" allows more'))

    def _paths(self) -> Paths:
        while True:
            try:
                return explored(
                    self.launcher, self.domain, RunSampler(self.launcher, self.domain, self.reference).raises
                )
            except TakenApart as error:
                if not error.is_compiled:
                    self._specialised += error.sizes
                self.domain = self.domain.with_pinned(error.sizes)

    def _prove(self, paths: Paths, progress: Progress) -> None:
        for path in takewhile(lambda _: any(map(progress.is_open, self.goals)), paths.taken):
            with progress.modelling(*self.goals):
                for powers, prover in self._cases(path, paths, progress):
                    if not any(map(progress.is_open, self.goals)):
                        break
                    spend(_CASE_WORK)
                    constants = Constants(self.domain.results(prover.general) if progress.is_open("value") else ())
                    self._prove_case(Obligations(path, powers, self.domain, prover, progress, constants), progress)
        self._is_through = True

    def _prove_case(self, obligations: Obligations, progress: Progress) -> None:
        for event in obligations.path.events:
            if isinstance(event, Launched) and (refusal := _refusal(event, obligations.powers)):
                self._refused(refusal, conjunction(equal(k, const(v)) for k, v in obligations.powers.items()))
                return
        numbers = count()
        for event in obligations.path.events:
            if isinstance(event, Launched):
                LaunchClaims(obligations, event, next(numbers)).follow()
            else:
                obligations.operation(event)
        obligations.finish(self.reference.inplace, self.reference.overwrites)
        if progress.is_open("value"):
            with progress.modelling("value"):
                require_values(obligations, self.domain, self.reference)
                progress.assumptions |= obligations.constants.readings

    def _cases(self, path: Path, paths: Paths, progress: Progress) -> Iterator[tuple[Sizes, Prover]]:
        """A kernel is compiled for each block size, so each has its own IR."""
        guards = path.guards
        general = [*self.domain.facts, *paths.unknowns.facts(), *[g for g in guards if not is_particular(g)]]
        particular = [*filter(is_particular, guards), *paths.unknowns.further_facts(are_listed=False)]
        prover = Prover(general, particular, self._theorems)
        constants = [term for event in path.events if isinstance(event, Launched) for term in event.constants()]
        choices: dict[Term, list[int]] = {}
        for power in [power for power in paths.unknowns.powers if any(power in term.free for term in constants)]:
            possible = [value for value in _POWERS if replace(conjunction(guards), {power: const(value)}) is not FALSE]
            choices[power] = [*takewhile(partial(_may_reach, prover, power), possible)]
            if not prover.shows((), at_least(const(_POWERS[-1]), power), BRIEF):
                progress.assume(f"{power} is at most 2²⁰, as a tile is")
        for power in choices:
            if math.prod(map(len, choices.values())) > _MOST_BLOCK_CHOICES:
                value = paths.taken[0].hints.get(power, 1)
                choices[power] = [value]
                self._held[str(power)] = value
        for values in product(*[own[::-1] for own in choices.values()]):
            powers = dict(zip(choices, values, strict=True))
            own = Prover(general, [*particular, *[equal(k, const(v)) for k, v in powers.items()]], self._theorems)
            if not own.is_impossible():
                # A tile of one lane has no variable for it, so its claims only hold with this.
                ones = [equal(paths.unknowns.powers[power], const(1)) for power in powers if powers[power] == 1]
                own.general = [*general, *[claim for claim in ones if own.shows((), claim)]]
                yield powers, own

    def _try(self, sampler: RunSampler, inputs: Iterable[tuple[Sizes, str]], progress: Progress) -> None:
        for number, (sizes, layout) in enumerate(inputs):
            found = sampler.refutation(sizes, layout, 3 * number)
            if found is None or found.fault.goal in self.report.goals:
                continue
            if found.fault.goal in self.goals:
                fault, run = sampler.shrunk(found, sizes, layout, 3 * number)
                shapes = {name: run.arguments[name].shape for name in self.domain.inputs}
                layouts = {name: own for name, own in run.layouts.items() if own != "contiguous"}
                self._refuted(GoalReport(fault.goal, "refuted", fault.message, shapes, layouts), run, progress)
            elif found.fault.goal in ("exception", "launch"):
                self._refused(found.fault.message, sampler.domain.shapes_at(sizes))

    def _refuted(self, goal: GoalReport, case: SampleRun | Wrap, progress: Progress) -> None:
        self.report.goals[goal.name] = goal
        progress.wanted.discard(goal.name)
        if goal.name != "overflow" and "value" in progress.wanted:  # it rests on the others
            progress.leave_open("value", Obstacle(f"{goal.name} is refuted"))
        if self.save is not None:
            try:
                goal.saved = saving.save(self.save, self.launcher, goal.name, goal.reason, case)
            except OSError as error:
                goal.reason += f" (not saved: {error})"

    def _refused(self, message: str, where: Any) -> None:
        """One line for each place that raises."""
        first = " ".join(message.split())
        place = first.rpartition(" (at ")[2] if " (at " in first else first[-40:]
        if not any(place in known for known in self.report.refusals):
            self.report.refusals.append(f"{first}, as for {where}")

    def _look_again(self, progress: Progress) -> None:
        """Where a claim was stuck."""
        for goal in [goal for goal in self.goals if goal != "overflow" and goal in progress.wanted]:
            for obstacle in progress.obstacles.get(goal, [])[:2]:
                with at_most(_SEARCH_WORK / 2):
                    self._try(self._sampler, self._sampler.suspects(obstacle.facts), progress)
        obstacles = [obstacle for obstacle in progress.obstacles.get("overflow", []) if obstacle.facts]
        if "overflow" in progress.wanted and (found := smallest_wrap(self.launcher, self.domain, obstacles)):
            wrap, message = found
            tensors = {k: x for k, x in zip(self.domain.example, wrap.arguments, strict=True) if isinstance(x, dict)}
            layouts = {k: f"strides {tuple(x['strides'])}" for k, x in tensors.items() if not _is_packed(x)}
            shapes = {name: tuple(x["shape"]) for name, x in tensors.items()}
            self._refuted(GoalReport("overflow", "refuted", message, shapes, layouts), wrap, progress)

    def _sum_up(self, paths: Paths, whole: CallDomain, progress: Progress) -> None:
        report, goals = self.report, self.report.goals
        for path in paths.refused:
            assert path.error is not None
            self._refused(described(path.error), self.domain.shapes_at(path.hints))
        if "value" not in progress.wanted or "value" in progress.obstacles:
            for obstacle in progress.obstacles.get(UPDATES, []):
                progress.leave_open("coverage", obstacle)
        for name in [name for name in self.goals if name not in goals]:
            for size in self._specialised:
                reason = f"it is proved only with {size} as in the example, which the launcher turns into a Python int"
                progress.leave_open(name, Obstacle(f"{reason}: if that is enough, state it with sizes="))
            obstacles = progress.obstacles.get(name)
            goals[name] = GoalReport(name, "unknown", obstacles[0].reason) if obstacles else GoalReport(name, "proved")
        for name in [name for name in goals if goals[name].status == "proved"]:
            if self._sampler.agreed or (self._sampler.has_run and name != "value"):
                continue
            goals[name] = GoalReport(name, "unknown", "no input could be run, to compare the proof with")
        report.goals = {name: goals[name] for name in self.goals}
        report.domain, report.paths, report.runs = self.domain.described(), len(paths.taken), self._sampler.agreed
        report.fixed = {str(size): whole.sizes[size] for size in self.domain.pinned} | self._held
        report.theorems = sum(isinstance(found, Theorem) for found in self._theorems.values())
        report.assumptions = [*_ALWAYS_ASSUMED, *progress.assumptions]
        if goals["overflow"].status != "proved":
            report.assumptions.append("for the other goals, that no index wraps")
        if "value" in goals:
            report.assumptions.append(
                "for value, that floats are reals, integers have no bounds, and the reference is defined"
            )
        if any(path.configs for path in paths.taken):
            report.assumptions.append("an autotuner's key holds all that its pruning depends on")
        if not paths.has_all_combinations:
            report.assumptions.append("several autotuners are independent: not every combination is followed")


def _may_reach(prover: Prover, power: Term, value: int) -> bool:
    return not prover.shows((), below(power, const(value)), 0)


def _is_packed(tensor: dict[str, Any]) -> bool:
    return all(stride == math.prod(tensor["shape"][k + 1 :]) for k, stride in enumerate(tensor["strides"]))


def _refusal(launch: Launched, powers: Sizes) -> str | None:
    """Why Triton does not compile it with these block sizes, if it does not."""
    try:
        lowered(launch, powers)
    except CompilationError as error:
        message = f"{launch.function.__name__} does not compile: {str(error).strip().splitlines()[-1]}"
        if not is_refusal(error) and not _ABOUT_CONSTANTS.search(str(error)):
            raise Unsupported(message) from None
        is_about_a_block = isinstance(error, CompileTimeAssertionFailure) or "maximum tensor numel" in str(error)
        if any(not term.free <= powers.keys() for term in launch.constants()) and not is_about_a_block:
            raise Unsupported(f"{launch.function.__name__} with a size for a constexpr") from None
        return message
    return None


def _blocks(paths: Paths) -> set[int]:
    """The lengths of tiles in the example's launches."""
    found: set[int] = set()
    for path in {path.config: path for path in reversed(paths.taken)}.values():
        for event in [event for event in path.events if isinstance(event, Launched)]:
            powers = {power: path.hints.get(power, 1) for power in paths.unknowns.powers}
            if not _refusal(event, powers):
                found |= {
                    size
                    for op in lowered(event, powers).function.walk()
                    for value in op.results
                    for size in value.type.shape
                }
    return found
