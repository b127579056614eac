"""A compiled operator on arrays that live on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from opsem.compiler.cuda import is_on_gpu
from opsem.compiler.cuda.arguments import Arguments, leaves, mapped
from opsem.compiler.cuda.devices import Device, device_of
from opsem.compiler.cuda.launches import Memory
from opsem.compiler.cuda.planner import OtherSizes, Plan, Planner, check
from opsem.compiler.cuda.updates import without_updates
from opsem.compiler.lowering import lower
from opsem.compiler.planning import Compiled
from opsem.compiler.steps import NotCompiled
from opsem.reference.calls import Call, evaluate
from opsem.spec import Operator, SpecError
from opsem.spec.traces import Trace

_MOST_PLANS = _LONGEST_KEY = 1 << 10
_DECLINED = NotCompiled, SpecError, OverflowError, RecursionError
"""The reference then knows the error, or else the result."""


def _device(*values: Any) -> Device:
    return device_of([each for each in leaves(values) if is_on_gpu(each)])


class Caller:
    def __init__(self, op: Operator, is_proved: Callable[[Trace], bool]) -> None:
        self.op, self.is_proved = op, is_proved
        self._takes_out = "out" not in op.signature.parameters
        self._compiled: dict[Hashable, Compiled] = {}
        self._plans: dict[Hashable, Plan] = {}

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        out = options.pop("out", None) if self._takes_out else None
        device = _device(*args, *options.values(), out)
        with device.entered():
            given = Arguments(device, args, options)
            try:
                result = self._run(given)
            except _DECLINED:
                found = given.on_host(evaluate, self.op)
                result = mapped(lambda x: device.array(device.uploaded(x), 0, x.shape, x.dtype), found)
            return result if out is None else self._copied(device, result, out)

    def why_not(self, /, *args: Any, **options: Any) -> str | None:
        device = _device(*args, *options.values())
        with device.entered():
            given = Arguments(device, args, options)
            try:
                self._run(given)
            except _DECLINED as reason:
                given.on_host(Call, self.op)  # bad arguments raise, as they do in a call
                return str(reason)
        return None

    def _run(self, given: Arguments) -> Any:
        if plan := self._plans.get(given.key):
            memory = Memory(given.memory.device, plan.constants)
            memory.update(zip(plan.inputs, given.memory.values(), strict=True))
            try:
                for action in plan.actions:
                    action(memory)
                check(memory)
                return plan.results(memory)
            except OtherSizes:
                del memory
            except NotCompiled:
                self._plans.pop(given.key, None)
                raise
        return self._planned(given)

    @np.errstate(all="ignore")
    def _planned(self, given: Arguments) -> Any:
        call, views = given.outlined(self.op)
        dtypes = {
            variable: (view[0].dtype if view else call.dtype) if type(view) is list else view.dtype
            for variable, view in views.items()
        }
        if (kind := (call.trace, call.layout, call.dtype, *dtypes.values())) not in self._compiled:
            self._compiled[kind] = Compiled(without_updates(lower(call, dtypes, lambda: self.is_proved(call.trace))))
        planner = Planner(self._compiled[kind], call, views, given)
        plan = planner.run()
        check(planner.memory)
        if given.can_repeat and len(given.key) <= _LONGEST_KEY:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[given.key] = plan
        return plan.results(planner.memory)

    def _copied(self, device: Device, result: Any, out: Any) -> Any:
        """Nothing is written unless all of it fits."""
        wanted = [device.opened(each)[0] for each in leaves(result)]
        views = [device.opened(each)[0] for each in leaves(out) if is_on_gpu(each)]
        forms, found = [[f"{view.dtype} with shape {view.shape}" for view in side] for side in (wanted, views)]
        if found != forms or len(views) < len([*leaves(out)]):
            raise SpecError(f"{self.op.name}: out must be on the GPU, and hold {', and '.join(forms)}")
        if not all(map(device.can_receive, views)):
            raise SpecError(f"{self.op.name}: out must be contiguous, or a PyTorch tensor that repeats no entry")
        for source, target in zip(leaves(result), leaves(out), strict=True):
            device.copy(source, target)
        return out
