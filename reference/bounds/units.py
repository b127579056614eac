"""What a right kernel may lose to rounding, by dtype and by precision. Bounds and simulations both read it here."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes

from opsem.spec.primitives import FLOAT_DTYPES
from opsem.spec.sorts import REAL
from opsem.spec.terms import Term, variable

finfo: Callable[[Any], Any] = ml_dtypes.finfo

PRECISIONS = ("standard", "fused", "tf32", "fast", *FLOAT_DTYPES)
"""A dtype's name says that sums are accumulated in it."""


class Allowance(NamedTuple):
    """The error of a function, in the unit roundoff that it is computed in."""

    relative: float = 0.0
    absolute: float = 0.0
    argument: float = 0.0
    """The relative error that it first makes in its argument."""


FUNCTIONS = {
    "exp": Allowance(relative=4, argument=2),  # as 2 ** (x · log₂e)
    "log": Allowance(relative=4, absolute=2),
    "sqrt": Allowance(relative=4),
    "sin": Allowance(absolute=4),
    "cos": Allowance(absolute=4),
    "tanh": Allowance(absolute=8),  # as 2σ(2x) - 1
    "erf": Allowance(absolute=16),  # as a polynomial
}

FAST_FUNCTIONS = FUNCTIONS | {
    "log": Allowance(relative=8, absolute=8),
    "sin": Allowance(absolute=32, argument=4),
    "cos": Allowance(absolute=32, argument=4),
    "tanh": Allowance(relative=2**13, absolute=8),
}
"""The intrinsics of a GPU: lg2.approx and sin.approx are off by about 2⁻²¹, and tanh.approx by 2⁻¹¹ of its value."""

FAST_TRANSFORM = 64
"""What a product by FFT or by Winograd's method loses, in the same unit, of its operands' typical magnitude."""

TRUNCATION = 1 / 2
"""Tensor cores truncate their accumulator every 8 or 16 products. This is the share of its unit lost for each."""


class Units[T](NamedTuple):
    operation: T
    """The relative error of rounding one operation's result."""
    function: T
    """The unit roundoff in which functions such as exp are computed."""
    accumulator: T
    """The unit roundoff of the accumulator."""
    operand: T
    """The further relative error of each computed operand of a product."""
    summand: T
    """The further relative error of each product that goes into a sum."""
    result: T
    """The relative error of rounding the result to its dtype, where `operation` does not cover that."""
    underflow: T
    """The absolute error of an operation that underflows."""
    least_divisor: T
    """Below this a reciprocal overflows."""
    sum_limit: T
    """Above this an intermediate value may overflow."""
    product_limit: T
    """The same for a product, a quotient or an exp, and for a sum of products."""
    result_limit: T
    """The same for the last operation, whose overflow is otherwise part of the right result."""


UNITS: Units[Term] = Units(*[variable(name, REAL) for name in Units._fields])
"""The variables that a bound has beside those of its term."""


def unit_roundoff(dtype: str) -> float:
    return float(finfo(dtype).eps) / 2


@cache
def units(dtype: str, precision: str) -> Units[float]:
    summed = precision if precision in FLOAT_DTYPES else "float64" if dtype == "float64" else "float32"
    inner = "float64" if dtype == summed == "float64" else "float32"
    own, fine = unit_roundoff(dtype), unit_roundoff(inner)
    fused = precision == "fused" and own > fine
    reference = unit_roundoff("float64")
    # A result that is computed in one format and kept in another is rounded twice.
    step = fine if fused or dtype == inner else own + fine
    formats = [finfo(name) for name in (dtype, inner, summed)]
    # Arithmetic may flush subnormals, except in float16, which is converted and not computed in.
    tiny = max(float(f.smallest_subnormal if f.dtype == "float16" else f.tiny) for f in formats)
    big = min(float(f.max) ** 0.95 for f in formats[1:])  # room for the order of a product's factors
    return Units(
        operation=step + reference,
        function=fine + reference,
        accumulator=unit_roundoff(summed) + reference,
        operand=own if fused else 0.0,
        summand=2.0**-9 if precision == "tf32" else 0.0,  # two operands, each cut to 11 bits
        result=own if fused else 0.0,
        underflow=max(tiny, 2.0**-14 if summed == "float16" != dtype else 0.0),
        least_divisor=1 / float(formats[0].max),
        sum_limit=big,
        product_limit=big,
        result_limit=math.inf,
    )


@cache
def on_integers(usual: Units[float]) -> list[Units[float]]:
    """For sums and products of whole numbers, tightest first. Each gives NaN where the numbers outgrow it."""
    coarsest = 1 / max(usual.operation, usual.accumulator, usual.operand, usual.summand)
    whole = 1 / usual.accumulator
    exact = Units(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, coarsest, coarsest, coarsest)
    return [
        exact,
        usual._replace(accumulator=0.0, underflow=0.0, sum_limit=whole, product_limit=whole, result_limit=whole),
    ]
