"""The parameters and results of an operator, from the dtypes of a reference's tensors."""

from typing import Any

from opsem.frontends.torch.rules.values import Value, sort_of
from opsem.frontends.torch.widening import name_of_dtype
from opsem.reference.dtypes import VALUES, dtype_name
from opsem.spec import Expr, Indices, Mask, Tensor, cast
from opsem.spec.parameters import Parameter, type_of
from opsem.spec.primitives import FLOAT_DTYPES
from opsem.spec.simplify import simplify
from opsem.spec.sorts import BOOL, INT, REAL


def parameter_for(name: str, example: Any, **more: Any) -> Parameter:
    return Parameter(name, type_of({REAL: Tensor, INT: Indices, BOOL: Mask}[sort_of(example.dtype)]), **more)


def typed(value: Value, dtype: Any, fixed: str | None) -> Expr:
    wanted = VALUES if sort_of(dtype) is REAL and fixed not in FLOAT_DTYPES else name_of_dtype(fixed or dtype)
    if wanted == VALUES or dtype_name(simplify(value.tensor.term)) == wanted:
        return value.tensor
    return value.map(lambda element: cast(element, wanted)).tensor
