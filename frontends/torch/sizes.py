"""Export's symbolic sizes, and what it assumed of them, as terms."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import sympy
import torch

from opsem.frontends.torch.rules.elementwise import floor, power
from opsem.frontends.torch.rules.values import Number, Unsupported, converted, tidy
from opsem.frontends.torch.tracing import is_users
from opsem.spec import Expr, maximum, minimum, sqrt
from opsem.spec.expr import lift
from opsem.spec.sorts import INT, REAL


def _all(combine: Callable[[Any, Any], Any]) -> Callable[..., Number]:
    return lambda *parts: reduce(combine, parts)


_FUNCTIONS: dict[str, Callable[..., Number]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), power),
    **{"Add": _all(operator.add), "Mul": _all(operator.mul), "Max": _all(maximum), "Min": _all(minimum)},
    **{"And": _all(operator.and_), "Or": _all(operator.or_), "Not": operator.invert},
    **{"Equality": operator.eq, "Unequality": operator.ne, "LessThan": operator.le, "GreaterThan": operator.ge},
    **{"StrictLessThan": operator.lt, "StrictGreaterThan": operator.gt},
    "OpaqueUnaryFn_sqrt": sqrt,
    "ToFloat": lambda a: converted(a, REAL),
    "TruncToInt": lambda a: converted(a, INT),
    "FloorToInt": lambda a: converted(floor(a), INT),
    "CeilToInt": lambda a: -converted(floor(-a), INT),
}


def term_of(given: Any, symbols: Mapping[Any, Expr]) -> Expr:
    """Of one of SymPy's expressions."""
    name = type(given).__name__
    if given in symbols:
        return symbols[given]
    if given.is_number or given in (sympy.true, sympy.false):
        return Expr(lift(int(given) if given.is_Integer else float(given) if given.is_number else bool(given)))
    if given.is_Symbol:
        raise Unsupported("with a size that depends on values")
    if name not in _FUNCTIONS:
        raise Unsupported(f"with the size {given}")
    if name in ("CeilToInt", "FloorToInt") and type(given.args[0]).__name__ == "IntTrueDiv":  # math.ceil(a / b)
        a, b = (term_of(part, symbols) for part in given.args[0].args)
        return a // b if name == "FloorToInt" else -(-a // b)
    return Expr(lift(_FUNCTIONS[name](*[term_of(part, symbols) for part in given.args])))


def _is_tangled(part: Any) -> bool:
    """An equation with such a part is seldom the agreement of two sizes, and often always true."""
    function = _FUNCTIONS.get(type(part).__name__)
    is_division = function in (operator.floordiv, operator.mod) and not part.args[1].is_number
    return is_division or type(part).__name__ in ("Max", "Min")


class Sizes:
    def __init__(self, axes: Mapping[Any, Any]) -> None:
        """`axes` has the size that tracing gave to each axis of an argument, by that axis' term."""
        given = {axis: size.node for axis, size in axes.items() if isinstance(size, torch.SymInt)}
        self.environment = next((node.shape_env for node in given.values()), None)
        self.symbols = {node.expr: Expr(axis) for axis, node in reversed(given.items()) if node.expr.is_Symbol}
        self.example: dict[Any, Any] = {node.expr: node.hint for node in given.values() if node.expr.is_Symbol}
        self.traced = {self.symbols[symbol].term: size for symbol, size in self.example.items()}

    def of(self, size: Any) -> Number:
        is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
        return tidy(term_of(size.node.expr, self.symbols)) if is_symbolic else size

    def least(self) -> dict[Any, int]:
        """The value below which tracing says nothing of each size."""
        ranges = self.environment.var_to_range if self.environment else {}
        return {axis.term: int(ranges[symbol].lower) for symbol, axis in reversed(self.symbols.items())}

    def guards(self) -> Iterator[tuple[Expr, bool]]:
        """Each with whether it is surely needed. Most are there only so that PyTorch can work out strides."""
        if self.environment:
            for guard in self.environment.guards:
                claim = self.environment.replace(guard.expr)
                is_equation = isinstance(claim, sympy.Eq) and not any(map(_is_tangled, sympy.preorder_traversal(claim)))
                is_needed = is_equation or is_users(getattr(guard.sloc.framework_loc, "filename", torch.__file__))
                yield from ((term_of(part, self.symbols), is_needed) for part in self._by_factors(claim))

    def _by_factors(self, claim: Any) -> list[Any]:
        """Two tensors that are flattened and then meet are meant to agree on each axis, if the examples do."""
        if not isinstance(claim, sympy.Eq):
            return [claim]
        order = [*reversed(self.symbols)]
        a, b = (
            sorted(sympy.Mul.make_args(sympy.factor(side)), key=lambda f: [*map(order.index, f.free_symbols)])
            for side in claim.args
        )
        is_alike = [factor.subs(self.example) for factor in a] == [factor.subs(self.example) for factor in b]
        return [*map(sympy.Eq, a, b, strict=True)] if is_alike else [claim]
