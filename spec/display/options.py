"""One formula for several choices of options, where these only change a number in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opsem.spec.sorts import BOOL
from opsem.spec.terms import Kind, Term, node, variable, with_args
from opsem.spec.traces import Requirement


@dataclass(frozen=True)
class Choice:
    options: Mapping[str, str]
    """For each option that is still told apart, its value as Python writes it, or "" if it is a symbol."""
    names: Sequence[str]
    """Of the results."""
    requirements: Sequence[Requirement]
    results: Sequence[Term]

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" if value else f"{name} given" for name, value in self.options.items())


def _test(option: str, value: str) -> Term:
    spellings = {"True": option, "False": f"not {option}", "None": f"{option} is None", "": f"{option} is given"}
    return variable(spellings.get(value, f"{option} == {value}"), BOOL)


def _either(test: Term, first: Choice, second: Choice) -> Choice | None:
    """None if the two differ in more than one number."""
    numbers: set[Term] = set()
    done: dict[tuple[Term, Term], Term] = {}

    def visit(a: Term, b: Term) -> Term:
        if a is not b and (a, b) not in done:
            if a.args and (a.kind, a.sort, a.payload, len(a.args)) == (b.kind, b.sort, b.payload, len(b.args)):
                done[a, b] = with_args(a, tuple(map(visit, a.args, b.args, strict=True)))
            elif a.sort is b.sort and a.sort.is_scalar and not (a.level or b.level):
                done[a, b] = node(Kind.WHERE, test, a, b)
                numbers.add(done[a, b])
            else:
                raise LookupError
        return done.get((a, b), a)

    if first.names != second.names or [r.label for r in first.requirements] != [r.label for r in second.requirements]:
        return None
    try:
        pairs = zip(first.requirements, second.requirements, strict=True)
        requirements = [replace(a, condition=visit(a.condition, b.condition)) for a, b in pairs]
        results = list(map(visit, first.results, second.results, strict=True))
    except LookupError:
        return None
    return replace(first, requirements=requirements, results=results) if len(numbers) <= 1 else None


def _without(option: str, choices: Sequence[Choice]) -> list[Choice] | None:
    tests = {choice.options[option]: _test(option, choice.options[option]) for choice in choices}
    groups: dict[str, list[Choice]] = {}
    for choice in choices:
        others = {name: value for name, value in choice.options.items() if name != option}
        groups.setdefault(repr(others), []).append(choice)
    found = []
    for group in groups.values():
        *earlier, last = sorted(group, key=lambda choice: list(tests).index(choice.options[option]))
        for choice in reversed(earlier):
            both = _either(tests[choice.options[option]], choice, last)
            if both is None:
                return None
            last = both
        found.append(replace(last, options={name: value for name, value in last.options.items() if name != option}))
    return found


def merged(choices: list[Choice]) -> list[Choice]:
    for option in list(choices[0].options):
        choices = _without(option, choices) or choices
    return choices
