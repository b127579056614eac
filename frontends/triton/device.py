"""Stand-ins for a GPU, so that a launcher runs unmodified on CPU tensors. They answer as a small H100 would."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._triton
from torch.overrides import TorchFunctionMode, redispatch_function
from triton.runtime import driver

from opsem.frontends.triton.lowering import TARGET

_PROCESSORS = 4
"""So few that a persistent kernel's programs each take several turns, even at a small shape."""
_CAPABILITY = divmod(TARGET.arch, 10)
_SHARED_BYTES, _REGISTERS, _THREADS = 232448, 65536, 2048
_NAME = "NVIDIA H100"
DESCRIPTION = f"an {_NAME} with {_PROCESSORS} multiprocessors"
_PROPERTIES = SimpleNamespace(
    name=_NAME,
    major=_CAPABILITY[0],
    minor=_CAPABILITY[1],
    multi_processor_count=_PROCESSORS,
    max_threads_per_multi_processor=_THREADS,
    regs_per_multiprocessor=_REGISTERS,
    shared_memory_per_block_optin=_SHARED_BYTES,
    shared_memory_per_multiprocessor=_SHARED_BYTES,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    warp_size=TARGET.warp_size,
)
_STREAM = SimpleNamespace(cuda_stream=0, synchronize=lambda: None, wait_stream=lambda _: None)
_CUDA: dict[str, Any] = {
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "current_stream": _STREAM,
    "get_device_capability": _CAPABILITY,
    "get_device_name": _NAME,
    "get_device_properties": _PROPERTIES,
    **dict.fromkeys(["set_device", "synchronize", "empty_cache"]),
    **dict.fromkeys(["device", "device_of", "_DeviceGuard"], contextlib.nullcontext()),
}
"""What each function of `torch.cuda` returns."""
_TRITONS_PROPERTIES = {
    "multiprocessor_count": _PROCESSORS,
    "max_shared_mem": _SHARED_BYTES,
    "max_num_regs": _REGISTERS,
    "warpSize": TARGET.warp_size,
}
_DRIVER = SimpleNamespace(
    get_current_target=lambda: TARGET,
    get_current_device=lambda: 0,
    get_current_stream=lambda _=None: 0,
    get_active_torch_device=lambda: torch.device("cpu"),
    get_device_capability=lambda _=None: _CAPABILITY,
    utils=SimpleNamespace(get_device_properties=lambda _: _TRITONS_PROPERTIES),
)
_MISSING = object()


@contextlib.contextmanager
def replaced(owner: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    usual = {name: vars(owner).get(name, _MISSING) for name in attributes}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in usual.items():
            delattr(owner, name) if value is _MISSING else setattr(owner, name, value)


def is_called_by_torch() -> bool:
    """Of the function that calls this. PyTorch itself is never told that there is a GPU."""
    return bool(sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] == "torch")


def _answering(usual: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    return lambda *args, **options: usual(*args, **options) if is_called_by_torch() else answer


def _on_cpu(value: Any) -> Any:
    is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_gpu else value


class OnCpu(TorchFunctionMode):
    """Keeps on the CPU what is sent to "cuda". `observe` is given each function, its arguments and its result."""

    def __init__(self, observe: Callable[[Any, tuple[Any, ...], Any], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = dict(options or {})
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = tuple(map(_on_cpu, args))
        if options.get("device") is not None and function is not torch.device:
            options["device"] = "cpu" if type(options["device"]) is int else _on_cpu(options["device"])
        if function in _CALLING_BACK or isinstance(function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            with self:  # PyTorch has set the mode aside, and the user's code inside needs it
                return redispatch_function(function, types, args, options)  # type: ignore[no-untyped-call]
        result = function(*args, **options)
        self._observe(function, args, result)
        return result


_CALLING_BACK = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_STAND_INS = {name: _answering(getattr(torch.cuda, name), answer) for name, answer in _CUDA.items()}
_HAS_TRITON = _answering(torch.utils._triton.has_triton, True)
_IS_CUDA = property(lambda _: not is_called_by_torch())


@contextlib.contextmanager
def pretended_gpu() -> Iterator[None]:
    with (
        replaced(torch.cuda, _STAND_INS),
        replaced(torch.Tensor, {"is_cuda": _IS_CUDA}),
        replaced(torch.utils._triton, {"has_triton": _HAS_TRITON}),
        replaced(driver, {"_active": _DRIVER}),
    ):
        yield
