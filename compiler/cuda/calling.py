"""A compiled operator on arrays that live on a GPU. The host sees their shapes, and no element unless it declines."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opsem.compiler.calling import DECLINED, Args, Options, Unchecked, host, in_order, reason_of
from opsem.compiler.cuda import is_on_gpu
from opsem.compiler.cuda.devices import Buffer, Device, device_of
from opsem.compiler.cuda.segments import target
from opsem.compiler.host import leaves
from opsem.compiler.statics import word_size
from opsem.compiler.steps import NotCompiled
from opsem.reference.calls import Call
from opsem.reference.dtypes import INT64
from opsem.spec import Operator, SpecError
from opsem.spec.sorts import INT, tensor_of


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {name: mapped(function, each) for name, each in value.items()}
    return type(value)([mapped(function, each) for each in value]) if type(value) in (list, tuple) else function(value)


def _device(*values: Any) -> Device:
    return device_of([each for each in leaves(values) if is_on_gpu(each)])


def _downloaded(device: Device, value: Any) -> Any:
    return mapped(lambda each: device.downloaded(device.opened(each)) if is_on_gpu(each) else each, value)


def _placed(device: Device, passed: Any, value: Any) -> Any:
    """An argument on the device, given what the call has made of it. A tensor from the host is copied over."""
    if type(value) is list:
        return [_placed(device, *pair) for pair in zip(passed, value, strict=True)]
    if type(value) is not np.ndarray:
        return value
    if value.dtype.hasobject:
        raise NotCompiled("the elements are Python objects")
    if isinstance(passed, list | tuple) or not (is_on_gpu(passed) and value.size):
        return device.uploaded(value)
    buffer = device.opened(passed)
    if value.dtype not in (buffer.dtype, INT64) or buffer.address % word_size(buffer.dtype):
        raise NotCompiled("an argument must be converted, or is not aligned")
    return buffer


@dataclass
class Caller:
    op: Operator

    def call(self, args: Args, options: Options, out: Any) -> Any:
        device = _device(*args, *options.values(), out)
        with device.entered():
            try:
                result = self._run(device, args, options)
            except DECLINED:
                result = None
            if result is None:
                result = mapped(device.uploaded, self._on_host(device, args, options).evaluate())
            return mapped(device.array, result) if out is None else self._copied(device, result, out)

    def why_not(self, /, *args: Any, **options: Any) -> str | None:
        device = _device(*args, *options.values())
        with device.entered():
            try:
                self._run(device, args, options)
            except DECLINED as error:
                self._on_host(device, args, options)  # bad arguments raise, as they do in a call
                return reason_of(error)
        return None

    def _on_host(self, device: Device, args: Args, options: Options) -> Call:
        return Call(self.op, *_downloaded(device, args), **_downloaded(device, options))

    def _run(self, device: Device, args: Args, options: Options) -> Any:
        named = dict(zip(self.op.signature.parameters, args, strict=False)) | options
        if len(named) < len(args) + len(options):
            raise NotCompiled("the arguments do not match the parameters")
        outlines = [self._outlined(device, name, value) for name, value in named.items()]
        call = Unchecked(self.op, *outlines[: len(args)], **dict(zip(options, outlines[len(args) :], strict=True)))
        pairs = zip(call.trace.variables, call.values, strict=True)
        values = [_placed(device, named.get(given.payload, value), value) for given, value in pairs]
        return host(call, values, target(device))(*in_order(call, values))

    def _outlined(self, device: Device, name: str, value: Any) -> Any:
        """A tensor as its shape alone. What is no tensor, such as a shape or an axis, is needed on the host."""
        sort = next((each.type.sort for each in self.op.parameters if each.name == name and each.type), None)

        def outline(tensor: Any) -> Any:
            if isinstance(tensor, list | tuple) or not is_on_gpu(tensor):
                return _downloaded(device, tensor)
            buffer = device.opened(tensor)
            dtype = INT64 if sort is tensor_of(INT) and buffer.dtype.kind in "iu" else buffer.dtype
            return np.broadcast_to(np.zeros((), dtype), buffer.shape)

        if sort and sort.is_seq and sort.element.is_tensor and type(value) in (list, tuple):
            return [*map(outline, value)]
        return outline(value) if sort and sort.is_tensor else _downloaded(device, value)

    def _copied(self, device: Device, result: Any, out: Any) -> Any:
        """Nothing is written unless all of it fits."""
        made: list[Buffer] = [*leaves(result)]
        given = [device.opened(each) for each in leaves(out) if is_on_gpu(each)]
        wanted, found = [[f"{each.dtype} with shape {each.shape}" for each in side] for side in (made, given)]
        if found != wanted or len(given) < len([*leaves(out)]):
            raise SpecError(f"{self.op.name}: out must be on the GPU, and hold {', and '.join(wanted)}")
        if not all(map(device.can_receive, given)):
            raise SpecError(f"{self.op.name}: out must be contiguous, or a PyTorch tensor that repeats no element")
        for source, place in zip(made, given, strict=True):
            device.copy(source, place)
        return out
