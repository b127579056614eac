"""Runs a claim's source text on long floats, with IEEE's infinities and NaN. It shares no code with opsem."""

import ast
import itertools
import operator
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

import mpmath

from fuzzing.claims import Claim
from fuzzing.formulas import SIZES

mp = mpmath.mp.clone()
mp.prec = 500
_NOISE = mp.mpf(2) ** -400
"""What is this small beside its operands is rounding, and counts as 0."""
_STEP, _AGREEMENT = mp.mpf(2) ** -200, mp.mpf(2) ** -80
_LARGEST_ARGUMENT = {"exp": 60, "tanh": 30, "erf": 8, "sin": 2**60, "cos": 2**60}
"""Past these, a difference would be lost in the rounding."""
_MOST_STEPS, _MOST_BITS = 100_000, 150
_RELATIONS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq}

Values = Mapping[str, Any]


class Stray(Exception):
    """A read out of bounds, an integer divided by 0, a negative count, or a maximum of nothing."""


class Unsure(Exception):
    """Too many steps, or too few digits."""


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    elements: dict[tuple[int, ...], Any]

    @staticmethod
    def of(shape: tuple[int, ...], element: Callable[[tuple[int, ...]], Any]) -> Array:
        return Array(shape, {index: element(index) for index in _points(shape)})

    @property
    def len(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        try:
            return self.elements[index if isinstance(index, tuple) else (index,)]
        except KeyError:
            raise Stray from None


def _points(domain: Any) -> Iterator[Any]:
    return itertools.product(*map(range, domain)) if isinstance(domain, tuple) else iter(range(domain))


def _sum(a: Any, b: Any) -> Any:
    total = a + b
    is_noise = not isinstance(total, int) and mp.isfinite(total) and abs(total) < _NOISE * abs(a)
    return mp.zero if is_noise else total


def _holds(relation: Callable[[Any, Any], bool], a: Any, b: Any) -> bool:
    if isinstance(a, tuple):
        return all(map(relation, a, b if isinstance(b, tuple) else itertools.repeat(b), strict=False))
    if mp.isnan(a) or mp.isnan(b):
        return False
    return bool(relation(_sum(a, -b), 0) if mp.isfinite(a) and mp.isfinite(b) else relation(a, b))


@lru_cache(maxsize=64)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class Run:
    def __init__(self) -> None:
        self.steps = 0
        self.left_the_reals = False
        """Whether something was divided by 0, or a NaN or a logarithm of 0 arose."""

    def __call__(self, text: str, values: Values) -> Any:
        sizes = dict(zip(SIZES, values["x"].shape, strict=False))
        return self._value(_parsed(text), {"inf": mp.inf, "pi": +mp.pi, **sizes, **values})

    def _value(self, node: ast.expr, names: Values) -> Any:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise Unsure
        value = partial(self._value, names=names)
        match node:
            case ast.Constant(number):
                return mp.mpf(repr(number)) if isinstance(number, float) else number
            case ast.Name(name):
                return names[name]
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(value, items))
            case ast.Attribute(whole, name):
                return getattr(value(whole), name)
            case ast.Subscript(whole, index):
                return value(whole)[value(index)]
            case ast.Lambda(ast.arguments(args=bound), body):
                return lambda *given: self._value(body, {**names, **dict(zip([a.arg for a in bound], given))})  # noqa: B905
            case ast.UnaryOp(sign, part):
                return not value(part) if isinstance(sign, ast.Invert) else -value(part)
            case ast.BinOp(a, ast.BitAnd(), b):
                return value(a) and value(b)
            case ast.BinOp(a, ast.BitOr(), b):
                return value(a) or value(b)
            case ast.BinOp(ast.Constant(base), ast.Pow(), b):
                return mp.mpf(base) ** value(b)
            case ast.BinOp(a, ast.Pow(), b) if value(b) == 0:  # a product of no factors, so none is computed
                return 1
            case ast.BinOp(a, sign, b):
                return self._arithmetic(sign, value(a), value(b))
            case ast.Compare(a, [ast.NotEq()], [b]):
                return not _holds(operator.eq, value(a), value(b))
            case ast.Compare(a, [relation], [b]):
                return _holds(_RELATIONS[type(relation)], value(a), value(b))
            case ast.Call(ast.Name("where"), [test, a, b]):
                return value(a if value(test) else b)
            case ast.Call(ast.Attribute(_, name), [tensor]):
                whole = value(tensor)
                return Array.of(whole.shape, lambda i: self._function(name, whole[i]))
            case ast.Call(ast.Name(name), arguments):
                return names.get(name, partial(self._word, name))(*map(value, arguments))
        raise ValueError(f"the oracle has no rule for {ast.unparse(node)}")

    def _checked(self, value: Any) -> Any:
        self.left_the_reals |= bool(mp.isnan(value))
        if value and mp.isfinite(value) and abs(mp.mag(value)) > (_MOST_BITS if abs(value) > 1 else 1_000):
            raise Unsure
        return value

    def _arithmetic(self, sign: ast.operator, a: Any, b: Any) -> Any:
        match sign:
            case ast.Add() | ast.Sub():
                return self._checked(_sum(a, b if isinstance(sign, ast.Add) else -b))
            case ast.Mult():
                return self._checked(a * b)
            case ast.Div():
                self.left_the_reals |= b == 0
                return self._checked(a * mp.inf if b == 0 else mp.mpf(a) / b)
            case ast.Pow() if b >= 0:
                return self._word("product_over", b, lambda _: a)
            case ast.FloorDiv() | ast.Mod() if b != 0:
                return a // b if isinstance(sign, ast.FloorDiv) else a % b
        raise Stray

    def _word(self, name: str, *given: Any) -> Any:
        match name, given:
            case "tensor", (shape, element):
                return Array.of(shape, element)
            case "recurse", (steps, start, step):
                if steps < 0:
                    raise Stray
                return reduce(lambda state, k: step(k, state), range(steps), start)
            case "cast", (value, dtype):
                return mp.mpf(value) if dtype.startswith("float") else self._integer(value, dtype)
            case "maximum" | "minimum", (a, b):
                return mp.nan if mp.isnan(a) or mp.isnan(b) else (max if name == "maximum" else min)(a, b)
            case _, (value,):
                return self._function(name, value)
        domain, body = given
        terms = [body(point) for point in _points(domain)]
        if name == "max_over" and not terms:
            raise Stray
        return {
            "sum_over": lambda: reduce(partial(self._arithmetic, ast.Add()), terms, 0),
            "product_over": lambda: reduce(partial(self._arithmetic, ast.Mult()), terms, 1),
            "max_over": lambda: reduce(partial(self._word, "maximum"), terms),
            "count": lambda: sum(terms),
            "for_all": lambda: all(terms),
            "exists": lambda: any(terms),
        }[name]()

    def _integer(self, value: Any, dtype: str) -> int:
        if not mp.isfinite(value):
            self.left_the_reals = True
            raise Unsure  # machines differ
        whole = int(mp.nint(value) if _holds(operator.eq, value, mp.nint(value)) else value)
        span = 2 ** int(dtype.lstrip("uint"))
        return whole % span if dtype.startswith("u") else (whole + span // 2) % span - span // 2

    def _function(self, name: str, a: Any) -> Any:
        if name in ("abs", "rounded", "finite_or_zero"):
            return abs(a) if name == "abs" else a if name == "rounded" or mp.isfinite(a) else mp.zero
        if mp.isfinite(a) and abs(a) > _LARGEST_ARGUMENT.get(name, mp.inf):
            raise Unsure
        if mp.isnan(a) or (name in ("log", "sqrt") and a < 0) or (name in ("sin", "cos") and mp.isinf(a)):
            return self._checked(mp.nan)
        self.left_the_reals |= name == "log" and a == 0
        return mp.zero if name == "log" and _holds(operator.eq, a, 1) else self._checked(getattr(mp, name)(a))


def meets(claim: Claim, values: Values, run: Run) -> bool:
    """A requirement may be undefined where another is false."""
    if any(values[name].shape != values["x"].shape for name in "mp" if name in values):
        return False
    is_stray = False
    for requirement in claim.requirements:
        try:
            if not run(requirement, values):
                return False
        except Stray:
            is_stray = True
    if is_stray:
        raise Stray
    return True


def judged(claim: Claim, values: Values) -> str:
    """One of "right", "wrong", "outside" its requirements, "kink" where a gradient claims nothing, and "unsure"."""
    run = Run()
    try:
        if not meets(claim, values, run):
            return "unsure" if run.left_the_reals else "outside"
        is_steered_by_nan = run.left_the_reals
        result = run(claim.body, values)
        if claim.kind == "theorem":
            return "right" if result and not run.left_the_reals else "wrong"
        if claim.kind == "operator":
            return "unsure" if run.left_the_reals else "right"  # the prover allows for a NaN taking either branch
        found = _gradient_judged(claim, values, result, run)
        return "unsure" if is_steered_by_nan or (run.left_the_reals and found != "wrong") else found
    except Stray:
        return "wrong"
    except Unsure:
        return "unsure"


def _gradient_judged(claim: Claim, values: Values, result: Array, run: Run) -> str:
    x, dy = values["x"], values["dy"]
    gradient = run(claim.gradient, values) if claim.gradient else None
    if gradient is None or not all(map(mp.isfinite, result.elements.values())):
        return "unsure"

    def quotients(direction: Mapping[Any, int], step: Any) -> list[Any]:
        moved = Array.of(x.shape, lambda i: x[i] + step * direction.get(i, 0))
        there = Run()(claim.body, {**values, "x": moved})
        return [(there[i] - value) / step for i, value in result.elements.items()]

    def agree(a: Any, b: Any) -> bool:
        return bool(mp.isfinite(a) and mp.isfinite(b) and abs(a - b) <= _AGREEMENT * (1 + abs(b)))

    slopes = {j: quotients({j: 1}, _STEP) for j in x.elements}
    draw = random.Random(0)
    scattered = [{j: draw.randint(-9, 9) for j in x.elements} for _ in range(3)]
    for direction in (*[{j: 1} for j in x.elements], *scattered):
        linear = [sum(by * slopes[j][k] for j, by in direction.items()) for k in range(len(result.elements))]
        if not all(all(map(agree, quotients(direction, step), linear, strict=True)) for step in (_STEP, -_STEP)):
            return "kink"
    derivative = {j: mp.fdot(dy.elements.values(), slopes[j]) for j in x.elements}
    return "right" if all(agree(gradient[j], derivative[j]) for j in x.elements) else "wrong"


def drawn(claim: Claim, draw: random.Random) -> Values:
    generic = [mp.mpf(k) / 32 for k in range(-99, 100, 2)]
    pools = [generic, generic, generic[50:], [-1, 0, 1], [0], [0, 0.125, 2], [100.25, 101.5, 127.75, 300.5]]
    pool, rank = draw.choice(pools), claim.rank or draw.randrange(3)
    shape = tuple(draw.choice([0, 1, 2, 2, 3, 3, 4, 5] if rank == 1 else [0, 1, 2, 2, 3]) for _ in range(rank))
    values = {
        "x": Array.of(shape, lambda _: mp.mpf(draw.choice(pool))),
        "m": Array.of(shape, lambda _: draw.random() < 0.6),
        "p": Array.of(shape, lambda _: draw.randint(-1, 4)),
        "row": Array.of((draw.randrange(4),), lambda _: mp.mpf(draw.choice(pool))),
        "c": mp.mpf(draw.choice([draw.choice(generic), draw.choice(generic[50:]), 0, 1, 0.125])),
        "a": draw.choice([-3, -1, 0, 1, 2, 3, 5]),
        "b": draw.choice([0, 1, 1, 2, 3, 6]),
        "g": draw.choice([lambda u: u * u - 1, lambda u: mp.zero, lambda u: 3 - u]),
        "dy": Array.of(shape, lambda _: draw.choice(generic)),
    }
    return {name: values[name] for name in (*claim.parameters, "dy")}


def nudged(values: Values, draw: random.Random) -> Values:
    """The same input with its reals moved a little, off any set of measure zero."""

    def moved(value: Any) -> Any:
        if isinstance(value, Array):
            return Array.of(value.shape, lambda i: moved(value[i]))
        return value + mp.mpf(draw.uniform(-1, 1)) / 1024 if isinstance(value, mp.mpf) else value

    return {name: moved(value) for name, value in values.items()}
