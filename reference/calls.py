"""A definition applied to values."""

from collections.abc import Sequence
from typing import Any, NoReturn

from opsem.reference import arguments
from opsem.reference.blame import Blame
from opsem.reference.dtypes import FLOATS, Array
from opsem.reference.plans import plan
from opsem.reference.program import Program
from opsem.reference.runtime.numbers import NotFinite, integers
from opsem.reference.signatures import bound
from opsem.spec.definitions import Definition
from opsem.spec.errors import SpecError, TooLarge
from opsem.spec.nesting import recursing
from opsem.spec.simplify import MOST_AXES
from opsem.spec.sorts import INDEX


def evaluate(definition: Definition, /, *args: Any, **options: Any) -> Any:
    """Run an operator, a gradient, a theorem or any other definition on NumPy values.

    Raises SpecError if the arguments break a requirement or have the wrong type.
    """
    return Call(definition, *args, **options).evaluate()


class Call:
    """A definition with arguments that meet its requirements. Making one checks them, and computes nothing else.

    `values` has one value for each of `trace.variables`, and `dtype` is that of the value tensors.
    """

    @recursing
    def __init__(self, definition: Definition, /, *args: Any, **options: Any) -> None:
        if not isinstance(definition, Definition):
            raise SpecError(f"the first argument must be a definition, such as ops.tile, not {definition!r:.60}")
        try:
            signature, self.values = bound(definition, args, options)
            self.trace = signature.trace
            self.dtype = signature.convert(self.values)
            self.layout = signature.layout(self.values)
        except SpecError as error:
            raise SpecError(f"{definition.name}: {error}") from error.__cause__
        self.plan = plan(self.trace, self.layout)
        self._check_valid()

    def _check_valid(self) -> None:
        if self.plan.is_valid and not self.run(self.plan.is_valid)[0]:
            self._blame([(f"requirement not met: {r.label}", r.condition, term) for r, term in self.plan.requirements])

    def run(self, program: Program, *more: Any) -> tuple[Any, ...]:
        """A program over the trace's variables, and then over any others that have `more` for their values."""
        try:
            return program.run(self.dtype, [*self.values, *more])
        except (TooLarge, MemoryError, OverflowError) as error:
            raise TooLarge(f"{self.trace}: {error}") from None
        except ValueError as error:
            if "maximum supported dimension" not in str(error):
                raise
            raise TooLarge(f"{self.trace}: its result and its sums need over {MOST_AXES} axes: merge some") from None

    @recursing
    def evaluate(self) -> Any:
        program = self.plan.factored if self.dtype in FLOATS else self.plan.results
        try:
            results = self.run(program)
        except NotFinite, TooLarge:  # a rearranged term may need a table that the written one does not
            if program.terms == self.plan.results.terms:
                raise
            results = self.run(self.plan.results)
        self._check_defined()
        return results if self.trace.is_tuple else results[0]

    @recursing
    def shapes(self) -> tuple[Any, ...]:
        """For each result its shape, or a list of shapes. No element is computed."""
        self._check_defined()
        return self.run(self.plan.shapes)

    @recursing
    def entries(self, points: Any, which: int = 0, position: int = 0) -> Array:
        """Result number `which` at each index in `points`, without the rest. `position` picks from a list."""
        shape = self.shapes()[which]
        if isinstance(shape, list):
            if not 0 <= position < len(shape):
                raise SpecError(f"{self.trace}: there is no position {position} in a list of {len(shape)}")
            shape = shape[position]
        indices = [arguments.CONVERTERS[INDEX]("an index", point) for point in points]
        for index in indices:
            if len(index) != len(shape) or not all(0 <= k < size for k, size in zip(index, shape, strict=True)):
                raise SpecError(f"{self.trace}: the index {index} is outside the shape {shape}")
        table = integers(indices).reshape(len(indices), len(shape))
        found: Array = self.run(self.plan.entries(which), position, table)[0]
        return found

    def _check_defined(self) -> None:
        if not (self.plan.is_proved or self.run(self.plan.is_surely_defined)[0] or self.run(self.plan.is_defined)[0]):
            self._blame([(f"undefined, since it is false that {c.label}", c.claim, t) for c, t in self.plan.conditions])

    def _blame(self, claims: Sequence[tuple[str, Any, Any]]) -> NoReturn:
        blame = Blame(self.trace.variables, self.values, self.dtype)
        label, stated, term = next(claim for claim in claims if not blame.value(claim[2]))
        formula = "" if label.endswith(str(stated)) else f"\n  needs: {stated}"
        raise SpecError(f"{self.trace}: {label}{formula}\n  given: {blame.explain(stated, term)}")
