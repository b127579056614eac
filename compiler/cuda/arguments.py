"""The arguments of a call on a GPU. The host checks their shapes, and sees no entry unless something goes wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from opsem.compiler.bodies import word_size
from opsem.compiler.cuda import is_on_gpu
from opsem.compiler.cuda.devices import Allocation, Device
from opsem.compiler.cuda.launches import Memory
from opsem.compiler.nests import View, temporary
from opsem.compiler.steps import NotCompiled, reads_data
from opsem.reference.calls import Call
from opsem.reference.dtypes import INT64, Array, DType, is_values
from opsem.reference.patterns import conjuncts
from opsem.reference.plans import Programs
from opsem.reference.program import Program
from opsem.reference.quantifiers import hastened, surely
from opsem.reference.quantifiers import miniscoped as split
from opsem.spec import Operator
from opsem.spec.conditions import definedness
from opsem.spec.simplify import op
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import FALSE, TRUE, Kind, Term, substitute


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return type(value)([mapped(function, each) for each in value]) if type(value) in (list, tuple) else function(value)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for each in value:
            yield from leaves(each)
    else:
        yield value


@cache
def _static_truths(plan: Programs, functions: tuple[tuple[Term, Term], ...]) -> list[Program]:
    """The requirements on sizes; a quick reason why the results are defined; and the whole of that question."""
    required = [part for _, term in plan.requirements for part in conjuncts(split(term))]

    def static(parts: Iterable[Term]) -> Term:
        return op(Kind.AND, TRUE, *[part for part in parts if not reads_data(part)])

    needed, defined = static(required), TRUE
    if needed is not FALSE and not plan.is_proved:
        stated = *[each.condition for each in plan.trace.requirements], *plan.trace.results
        claim = definedness(tuple(substitute(term, dict(functions)) for term in stated))
        defined = static(conjuncts(split(plan.ranked.fix(claim), frozenset(required))))
    return [Program(plan.trace.variables, [truth]) for truth in (needed, surely(defined), hastened(defined))]


class _Outlined(Call):
    """A call whose tensors have shapes and no entries. The kernels check what depends on those."""

    def _check_valid(self) -> None:
        functions = [pair for pair in zip(self.trace.variables, self.layout, strict=True) if isinstance(pair[1], Term)]
        required, is_sure, is_defined = _static_truths(self.plan, tuple(functions))
        if not (self.run(required)[0] and (self.run(is_sure)[0] or self.run(is_defined)[0])):
            raise NotCompiled("the sizes break a requirement")


def _is_plain(value: Any) -> bool:
    """Whether its repr says all of it. A tuple here is of another class, such as the shape of a PyTorch tensor."""
    if isinstance(value, tuple):
        return all(type(each) is int for each in value)
    return value is None or type(value) in (int, float, bool, str) or isinstance(value, np.number | np.bool_)


def _outline(view: View, dtype: DType | None = None) -> Array:
    return np.broadcast_to(np.zeros((), view.dtype if dtype is None else dtype), view.shape)


class Arguments:
    """With a view in place of each array on the device."""

    def __init__(self, device: Device, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.memory = Memory(device, {})
        self.uploads: dict[View, Allocation] = {}
        """The tensors that were passed from the host."""
        self._parts: list[Any] = [device, *options]
        self.can_repeat = True
        """Whether `key` says all that a plan for them depends on."""
        self.args = self._opened(args)
        self.options = {name: self._opened(value) for name, value in options.items()}
        self.key = tuple(self._parts)

    def _opened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            self._parts.append((type(value), len(value)))
            return type(value)([self._opened(each) for each in value])
        if _is_plain(value):
            self._parts.append(repr(value))  # 0, 0.0, -0.0 and False are equal, and are not alike
        elif is_on_gpu(value):
            value, memory = self.memory.device.opened(value)
            self.memory[value] = memory
            self._parts.append((value.shape, value.strides, value.dtype, memory.address % 8))
        else:
            self._parts.append(None)
            self.can_repeat = False
        return value

    def _downloaded(self, value: Any) -> Any:
        if type(value) is not View:
            return value
        self.can_repeat = False
        return self.memory.device.downloaded(value, self.memory[value])

    def on_host(self, function: Callable[..., Any], operator: Operator) -> Any:
        options = {name: mapped(self._downloaded, value) for name, value in self.options.items()}
        return function(operator, *mapped(self._downloaded, self.args), **options)

    def outlined(self, operator: Operator) -> tuple[Call, dict[Term, Any]]:
        """The call, and the view of each tensor. One that was passed from the host is copied to the device."""
        for view, memory in self.memory.items():
            if view.dtype.hasobject or any(n % word_size(view.dtype) for n in (memory.address, *view.strides)):
                raise NotCompiled("an array is not aligned")
        named = dict(zip(operator.signature.parameters, self.args, strict=False)) | self.options
        if len(named) < len(self.args) + len(self.options):
            raise NotCompiled("the arguments do not match the parameters")
        values = [self._outlined(operator, name, value) for name, value in named.items()]
        count = len(self.args)
        call = _Outlined(operator, *values[:count], **dict(zip(self.options, values[count:], strict=True)))
        views: dict[Term, Any] = {}
        for variable, value in zip(call.trace.variables, call.values, strict=True):
            if type(value) is list:
                views[variable] = [*map(self._placed, named[variable.payload], value)]
            elif variable.sort.is_tensor or is_values(variable):
                views[variable] = self._placed(named.get(variable.payload) if variable.sort.is_tensor else None, value)
        return call, views

    def _outlined(self, operator: Operator, name: str, value: Any) -> Any:
        """What is no tensor, such as a shape or an axis, is needed on the host."""
        sort = next((each.type.sort for each in operator.parameters if each.name == name and each.type), None)
        if sort and sort.is_seq and sort.element.is_tensor and type(value) in (list, tuple):
            return [_outline(each) if type(each) is View else mapped(self._downloaded, each) for each in value]
        if sort and sort.is_tensor and type(value) is View:
            return _outline(value, INT64 if sort is tensor_of(INT) and value.dtype.kind in "iu" else None)
        return mapped(self._downloaded, value)

    def _placed(self, passed: Any, array: Array) -> View:
        if array.dtype.hasobject or not array.itemsize:
            raise NotCompiled("the entries are Python objects")
        if type(passed) is View and array.size:
            if array.dtype not in (passed.dtype, INT64):
                raise NotCompiled("an argument must be converted")
            return passed
        view = temporary(array.shape, array.dtype)
        self.uploads[view] = self.memory.device.uploaded(array)
        return view
