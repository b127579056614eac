"""Simplified terms as quantifier-free SMT-LIB, and the one question that the core asks of Z3.

Whatever is not arithmetic or logic (a read, a sum, a ∀) becomes an uninterpreted function of the closed scalars
inside it. That forgets its meaning, so `unsat` holds of the real thing. Facts put back what is needed.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from fractions import Fraction
from functools import lru_cache, reduce
from itertools import permutations
from threading import Thread

import z3

from opsem.proofs.core.numbers import real
from opsem.spec.primitives import IDENTITIES, integer_range
from opsem.spec.simplify import minus, op
from opsem.spec.sorts import BOOL, INT, REAL, Sort
from opsem.spec.terms import Kind, Term, make
from opsem.spec.work import spend

# The limit on a query is a count of Z3's steps. This clock only stops the few loops that Z3 does not count.
_BACKSTOP_MS = 3_000
_OVERDUE_SECONDS = 6
"""Z3's algebraic numbers heed neither limit, and have taken minutes."""
_SOLVER_WORK, _LINE_WORK, _CHECK_WORK = 1_000, 25, 300
"""Of making a solver, of writing and parsing a line of a script, and of a check that takes no step."""
_LINEAR_STEP_WORK, _NONLINEAR_STEP_WORK = 0.4, 1.5
_MOST_ORDERED = 4
_LOW_BITS = 6
"""Enough for a swizzle within a row of 64."""


def remainder(a: Term, b: Term) -> Term:
    """a % b as a polynomial in a // b."""
    return minus(a, op(Kind.MUL, b, op(Kind.FLOORDIV, a, b)))


def _number(value: int | Fraction, sort: Sort) -> str:
    size = str(abs(value)) if sort is INT else f"(/ {abs(value.numerator)}.0 {value.denominator}.0)"
    return f"(- {size})" if value < 0 else size


@lru_cache(maxsize=1 << 16)
def skeleton(root: Term) -> tuple[tuple[object, ...], tuple[Term, ...]]:
    """A term with its closed scalar parts cut out, and those parts. It is a function of them."""
    shape: list[object] = []
    holes: list[Term] = []
    seen: dict[Term, int] = {}

    def visit(term: Term, bound: bool) -> None:
        if bound and term in seen:
            shape.append(seen[term])
            return
        if bound:
            seen[term] = len(shape)
        if term is not root and term.sort.is_scalar and not term.level:
            shape.append(term.sort)
            holes.append(term)
        elif not term.args:
            shape.append(term)
        else:
            shape.append((term.kind, term.sort, term.payload, len(term.args)))
            for arg in term.args:
                visit(arg, bound or term.kind is Kind.LAMBDA)

    visit(root, False)
    return tuple(shape), tuple(holes)


class Script:
    """With `linear`, all that is known of a product of unknowns is when it is 0 and that its factors commute."""

    def __init__(self, claims: Iterable[Term], linear: bool) -> None:
        self.linear = linear
        self.is_curved = False
        """Whether Z3 is shown a product of unknowns."""
        self.lines: list[str] = []
        self.names: dict[Term, str] = {}
        self.functions: dict[object, str] = {}
        for claim in claims:
            self.assume(self.name(claim))

    def assume(self, formula: str) -> None:
        self.lines.append(f"(assert {formula})")

    def name(self, term: Term) -> str:
        name = self.names.get(term)
        if name is None:
            if term.level or not term.sort.is_scalar:
                raise ValueError(f"only a closed scalar can be translated, not {term}")
            name = _RULES.get(term.kind, _opaque)(self, term)
            if name[0] == "(":
                name, body = f"t{len(self.lines)}", name
                self.lines.append(f"(define-fun {name} () {term.sort} {body})")
            self.names[term] = name
            if term.kind in _KNOWN:
                _KNOWN[term.kind](self, term, name)
        return name

    def function(self, key: object, arguments: list[str], *sorts: Sort) -> str:
        if key not in self.functions:
            self.functions[key] = f"f{len(self.functions)}"
            self.lines.append(f"(declare-fun {self.functions[key]} ({' '.join(map(str, sorts[:-1]))}) {sorts[-1]})")
        return f"({self.functions[key]} {' '.join(arguments)})" if arguments else self.functions[key]

    def product(self, factors: list[str], sort: Sort) -> str:
        if len(factors) == 1 or not self.linear:
            self.is_curved |= len(factors) > 1
            return f"(* {' '.join(factors)})" if factors[1:] else factors[0]
        orders = dict.fromkeys(permutations(factors) if len(factors) <= _MOST_ORDERED else [tuple(factors)])
        spellings = [reduce(lambda a, b: self.function(sort, [a, b], sort, sort, sort), order) for order in orders]
        if spellings[1:]:
            self.assume(f"(= {' '.join(spellings)})")
        zero = _number(0, sort)
        self.assume(f"(= (= {spellings[0]} {zero}) (or {' '.join(f'(= {factor} {zero})' for factor in factors)}))")
        return spellings[0]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


class Overdue(Exception):
    """Z3 did not stop when told to. It has been left to finish, so its context may not be used again."""


class Solver:
    """Z3 on one script, by default in a context of its own, so that the answer does not depend on earlier ones."""

    def __init__(self, script: Script, steps: int, context: z3.Context | None = None) -> None:
        spend(_SOLVER_WORK * (1 if context else 3) + _LINE_WORK * len(script.lines))
        self.steps, self.step_work = steps, _LINEAR_STEP_WORK if script.linear else _NONLINEAR_STEP_WORK
        self.is_curved = script.is_curved
        self.z3 = z3.SimpleSolver(ctx=context or z3.Context())
        self.z3.set("rlimit", steps, "timeout", _BACKSTOP_MS)
        self.z3.from_string(script.text)

    def _steps_so_far(self) -> int:
        """Those of the whole context."""
        try:
            return int(self.z3.statistics().get_key_value("rlimit count"))
        except z3.Z3Exception:
            return 0  # it has taken none

    def _check_aside(self, assumptions: Sequence[z3.BoolRef]) -> z3.CheckSatResult:
        """In a thread, which can be left behind."""
        answer: Future[z3.CheckSatResult] = Future()

        def run() -> None:
            try:
                answer.set_result(self.z3.check(*assumptions))
            except Exception as error:
                answer.set_exception(error)

        z3.Z3_enable_concurrent_dec_ref(self.z3.ctx.ref())  # this thread may then free what it has of the context
        thread = Thread(target=run, daemon=True)
        thread.start()
        thread.join(_OVERDUE_SECONDS)
        if thread.is_alive():
            raise Overdue
        return answer.result()

    def check(self, *assumptions: z3.BoolRef) -> z3.CheckSatResult:
        before = self._steps_so_far()
        answer = self._check_aside(assumptions) if self.is_curved else self.z3.check(*assumptions)
        steps = self._steps_so_far() - before
        is_late = answer == z3.unknown and steps < self.steps and self.z3.reason_unknown() in ("canceled", "timeout")
        spend(_CHECK_WORK + _LINE_WORK * len(assumptions))
        spend(1_000 * _BACKSTOP_MS if is_late else steps * self.step_work)
        return answer


def _opaque(script: Script, term: Term) -> str:
    key, holes = skeleton(term)
    return script.function(key, [script.name(hole) for hole in holes], *[hole.sort for hole in holes], term.sort)


def _spelt(symbol: str) -> Callable[[Script, Term], str]:
    return lambda script, term: f"({symbol} {' '.join([script.name(arg) for arg in term.args])})"


def _constant(script: Script, term: Term) -> str:
    if term.sort is BOOL:
        return str(term.payload).lower()
    if term.sort is INT:
        return _number(term.payload, INT)
    return _number(real(term.payload), REAL)


def _factors(term: Term) -> list[tuple[Term, bool]]:
    """Each with whether it divides."""
    if term.kind is Kind.MUL:
        return [factor for arg in term.args for factor in _factors(arg)]
    return [*_factors(term.args[0]), (term.args[1], True)] if term.kind is Kind.DIV else [(term, False)]


def _inverse(script: Script, divisor: str) -> str:
    inverse = script.function("inverse", [divisor], REAL, REAL)
    script.assume(f"(ite (= {divisor} 0.0) (= {inverse} 0.0) (= {script.product([divisor, inverse], REAL)} 1.0))")
    return inverse


def _multiply(script: Script, term: Term) -> str:
    if any(arg.kind is Kind.MOD for arg in term.args):
        return script.name(op(Kind.MUL, *[remainder(*arg.args) if arg.kind is Kind.MOD else arg for arg in term.args]))
    numbers, unknowns = [], []
    for factor, divides in _factors(term):
        name = script.name(factor)
        if factor.kind is Kind.CONST and (factor.payload or not divides):
            numbers.append(f"(/ 1.0 {name})" if divides else name)
        else:
            unknowns.append(_inverse(script, name) if divides else name)
    parts = [*numbers, script.product(unknowns, term.sort)] if unknowns else numbers
    return f"(* {' '.join(parts)})" if parts[1:] else parts[0]


def _cast(script: Script, term: Term) -> str:
    value, source = script.name(term.args[0]), term.args[0].sort
    if term.sort is REAL:
        return value if source is REAL else f"(to_real {value})"
    whole = value if source is INT else f"(ite (< {value} 0.0) (- (to_int (- {value}))) (to_int {value}))"
    least, most = integer_range(term.payload)
    return f"(+ (mod (+ {whole} {-least}) {most - least + 1}) {_number(least, INT)})"


_PIECEWISE = {
    "abs": "(ite (< {0} 0.0) (- {0}) {0})",
    "maximum": "(ite (< {0} {1}) {1} {0})",
    "minimum": "(ite (< {0} {1}) {0} {1})",
    **dict.fromkeys(IDENTITIES, "{0}"),
}

# What Z3 is told of y = f(x).
_RANGES = {
    "exp": "(and (> {y} 0.0) (>= {y} (+ 1.0 {x})) (= (<= {x} 0.0) (<= {y} 1.0)))",
    "log": "(=> (> {x} 0.0) (and (<= {y} (- {x} 1.0)) (= (>= {x} 1.0) (>= {y} 0.0)) (=> (> {x} 1.0) (> {y} 0.0))))",
    "sqrt": "(=> (>= {x} 0.0) (and (>= {y} 0.0) (= {square} {x}) (= (> {x} 0.0) (> {y} 0.0))))",
    **dict.fromkeys(("sin", "cos"), "(<= (- 1.0) {y} 1.0)"),
    **dict.fromkeys(("tanh", "erf"), "(< (- 1.0) {y} 1.0)"),
    "pi": "(< 3.141592 {y} 3.141593)",
}


def _math(script: Script, term: Term) -> str:
    if term.payload in _PIECEWISE:
        return _PIECEWISE[term.payload].format(*map(script.name, term.args))
    return _opaque(script, term)


def _range(script: Script, term: Term, y: str) -> None:
    if term.payload in _RANGES:
        x = script.name(term.args[0]) if term.args else None
        script.assume(_RANGES[term.payload].format(x=x, y=y, square=script.product([y, y], REAL)))
    if term.payload == "bit_and":
        _bit_by_bit(script, script.name(term.args[0]), script.name(term.args[1]), y)
    if term.payload == "sin":
        cos = script.name(make(Kind.MATH, REAL, term.args, "cos"))
        script.assume(f"(= (+ {script.product([y, y], REAL)} {script.product([cos, cos], REAL)}) 1.0)")


def _bit_by_bit(script: Script, a: str, b: str, y: str) -> None:
    """The low bits of y = a & b exactly. Of the others, what follows from the signs."""

    def bit(x: str, k: int) -> str:
        return f"(= 1 (mod (div {x} {1 << k}) 2))"

    low = " ".join(f"(ite (and {bit(a, k)} {bit(b, k)}) {1 << k} 0)" for k in range(_LOW_BITS))
    script.assume(f"(= (mod {y} {1 << _LOW_BITS}) (+ {low}))")
    a, b, y = (f"(div {x} {1 << _LOW_BITS})" for x in (a, b, y))
    for x in (a, b):
        script.assume(f"(=> (>= {x} 0) (<= 0 {y} {x}))")
    script.assume(f"(=> (and (< {a} 0) (< {b} 0)) (and (<= {y} {a}) (<= {y} {b})))")
    script.assume(f"(=> (or (< {a} 0) (< {b} 0)) (< (+ {a} {b}) {y}))")


def _rounds_down(script: Script, term: Term, quotient: str) -> None:
    # Z3's own division is Euclidean, which differs from Python's for a negative divisor.
    b, r = script.name(term.args[1]), script.name(remainder(*term.args))
    cases = f"(ite (< {b} 0) (and (< {b} {r}) (<= {r} 0)) (= {quotient} 0))"
    script.assume(f"(ite (> {b} 0) (and (<= 0 {r}) (< {r} {b})) {cases})")


_RULES: dict[Kind, Callable[[Script, Term], str]] = {
    Kind.CONST: _constant,
    Kind.ADD: _spelt("+"),
    Kind.NEG: _spelt("-"),
    Kind.MUL: _multiply,
    Kind.DIV: _multiply,
    Kind.MOD: lambda script, term: script.name(remainder(*term.args)),
    Kind.MATH: _math,
    Kind.CAST: _cast,
    Kind.EQ: _spelt("="),
    Kind.LT: _spelt("<"),
    Kind.LE: _spelt("<="),
    Kind.NOT: _spelt("not"),
    Kind.AND: _spelt("and"),
    Kind.OR: _spelt("or"),
    Kind.WHERE: _spelt("ite"),
}

_KNOWN: dict[Kind, Callable[[Script, Term, str], None]] = {Kind.MATH: _range, Kind.FLOORDIV: _rounds_down}


def is_contradictory(script: Script, steps: int) -> bool:
    try:
        return bool(Solver(script, steps).check() == z3.unsat)
    except Overdue:  # the context was this query's alone, so the proof can go on
        spend(1_000_000 * _OVERDUE_SECONDS)
        return False
