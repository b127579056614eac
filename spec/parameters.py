"""The annotations of a definition's parameters, and what each one means."""

import inspect
import types
import typing
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAliasType

from opsem.spec.errors import DefinitionError
from opsem.spec.expr import Expr, binder
from opsem.spec.sorts import BOOL, INDEX, INT, REAL, Sort, function_of, seq_of, tensor_of
from opsem.spec.terms import Kind


@dataclass(frozen=True)
class Type:
    name: str
    sort: Sort
    natural: bool = False

    def facts(self, value: Expr) -> list[Expr]:
        """What holds of every value of this type, beyond its sort."""
        return [*well_formed(value), *([value >= 0] if self.natural else [])]


def well_formed(value: Expr) -> list[Expr]:
    sort = value.term.sort
    if sort.is_tensor:
        return [value.rank >= 0, value.shape >= 0]
    if sort.is_seq and sort.element.parts:
        return [value.len >= 0, binder(Kind.ALL, value.len, lambda k: _both(well_formed(value[k])))]
    return [value.len >= 0] if sort.is_seq else []


def _both(facts: list[Expr]) -> Expr:
    return facts[0] & facts[-1]


Bool = Annotated[Expr, Type("Bool", BOOL)]
Int = Annotated[Expr, Type("Int", INT)]
Nat = Annotated[Expr, Type("Nat", INT, natural=True)]
Real = Annotated[Expr, Type("Real", REAL)]
Index = Annotated[Expr, Type("Index", INDEX)]
Shape = Annotated[Expr, Type("Shape", INDEX, natural=True)]
Row = Annotated[Expr, Type("Row", seq_of(REAL))]
Tensor = Annotated[Expr, Type("Tensor", tensor_of(REAL))]
Indices = Annotated[Expr, Type("Indices", tensor_of(INT))]
Mask = Annotated[Expr, Type("Mask", tensor_of(BOOL))]
Tensors = Annotated[Expr, Type("Tensors", seq_of(tensor_of(REAL)))]

_PYTHON_TYPES: dict[Any, Any] = {int: Int, float: Real}


def _alternatives(annotation: Any) -> list[Any]:
    """The members of a union, or the annotation itself, with what each `type` statement's name stands for."""
    if isinstance(annotation, TypeAliasType):
        return _alternatives(annotation.__value__)
    if isinstance(annotation, types.UnionType):
        return [part for member in annotation.__args__ for part in _alternatives(member)]
    return [annotation]


def type_of(annotation: Any) -> Type | None:
    annotation, *others = _alternatives(annotation)
    if others:
        return None
    annotation = _PYTHON_TYPES.get(annotation, annotation) if isinstance(annotation, type) else annotation
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated and isinstance(parts[1], Type):
        return parts[1]
    if origin is Callable and isinstance(parts[0], list):
        *takes, gives = found = [type_of(part) for part in (*parts[0], parts[1])]
        plain = [part for part in found if part and not part.natural and not part.sort.is_tensor]
        if takes and gives and len(plain) == len(found):
            name = f"({', '.join(part.name for part in plain[:-1])}) → {gives.name}"
            return Type(name, function_of(*[part.sort for part in plain]))
    return None


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Type | None
    """None for a parameter that is always one of `choices`."""
    choices: tuple[Any, ...] = ()
    """The Python values for which the definition is run separately: None, both flags, a Literal's values."""
    default: Any = inspect.Parameter.empty
    keyword_only: bool = False

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty

    def is_choice(self, value: Any) -> bool:
        return any(type(value) is type(choice) and value == choice for choice in self.choices)


def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Of a user's function, whose annotations may use names that are imported only for a type checker."""
    return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)


def parameters_of(function: Callable[..., Any]) -> tuple[Parameter, ...]:
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError as error:
        raise DefinitionError(f"an annotation of {function.__name__} cannot be read: {error}") from None
    return tuple(_parameter(function.__name__, given) for given in signature.parameters.values())


def _parameter(owner: str, given: inspect.Parameter) -> Parameter:
    if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
        raise DefinitionError(f"{owner} takes *{given.name}: a definition names each of its parameters")
    choices: list[Any] = [None] if given.default is None else []
    symbolic = []
    for part in _alternatives(given.annotation):
        if part in (None, types.NoneType):
            choices.append(None)
        elif part is bool:
            choices += [False, True]
        elif typing.get_origin(part) is Literal:
            choices += typing.get_args(part)
        else:
            symbolic.append(type_of(part))
    if None in symbolic or len(symbolic) > 1:
        raise DefinitionError(
            f"parameter {given.name} of {owner} needs one annotation from opsem.spec (Tensor, Indices, Mask, "
            "Tensors, Shape, Index, Row, Int, Nat, Real, Bool), a Callable over Index, Row, Int, Real and "
            "Bool, bool, or a Literal"
        )
    keyword_only = given.kind is given.KEYWORD_ONLY
    found = symbolic[0] if symbolic else None
    return Parameter(given.name, found, tuple(dict.fromkeys(choices)), given.default, keyword_only)
