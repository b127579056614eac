"""Handing arrays to a kernel in its own library's type, with their layout kept, and taking its results back."""

import contextlib
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from opsem.differential.dtypes import FLOAT8, Array, DType, dtype_named
from opsem.differential.errors import UsageError
from opsem.differential.running.layouts import GUARD, LAYOUTS, Placed, poison
from opsem.spec.errors import not_installed

_ALWAYS_COMPILE = {
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "fail_on_recompile_limit_hit": True,
    "suppress_errors": False,
}


def imported(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise UsageError(not_installed(name, extra)) from None


class Library:
    """NumPy, and what the others share with it."""

    layouts: Sequence[str] = tuple(LAYOUTS)
    is_mutable = True
    emulates_triton = False

    def __init__(self, device: str | None) -> None:
        if device not in (None, "cpu"):
            raise UsageError(f'device: NumPy arrays cannot go on {device!r}; pass library="torch" or library="jax"')

    def prepare(self) -> None:
        """Before the first call of a kernel."""
        dynamo = sys.modules.get("torch._dynamo")
        frames = dynamo.utils.counters["frames"] if dynamo else {}
        if dynamo and frames["total"] != frames["ok"]:  # it remembers each function that it has given up on
            dynamo.reset()
            frames.clear()

    def is_alive(self) -> bool:
        """After an error on a GPU, every later call in the process may fail."""
        return True

    @contextlib.contextmanager
    def calling(self, placed: Sequence[Placed]) -> Iterator[None]:
        """`torch.compile` must not run the plain function in the kernel's place, after an error or a few shapes."""
        config: Any = sys.modules.get("torch._dynamo.config")
        usual = {name: getattr(config, name) for name in _ALWAYS_COMPILE} if config else {}
        for name in usual:
            setattr(config, name, _ALWAYS_COMPILE[name])
        try:
            yield
        finally:
            for name, value in usual.items():
                setattr(config, name, value)

    def handed(self, placed: Placed) -> Any:
        return placed.view

    def copy_back(self, placed: Placed, handed: Any) -> None:
        """Bring the buffer up to date, if the kernel had a copy of it."""

    def taken(self, value: Any) -> Array | None:
        """None for what is not an array."""
        return np.asarray(value) if hasattr(value, "__array__") or isinstance(value, int | float) else None

    def dirty(self, size: int, byte: int) -> None:
        """Leave poison in the memory that an allocation of this size is likely to get."""
        for block in (np.empty(size, np.uint8), np.empty(size, np.uint8)):
            block.fill(byte)

    def pulled_back(self, function: Callable[..., list[Any]], inputs: list[Any], cotangents: list[Any]) -> list[Any]:
        raise UsageError('gradients: NumPy has no autograd; pass library="torch" or library="jax"')


class Torch(Library):
    layouts = tuple(layout for layout in LAYOUTS if layout != "reversed")  # it has no negative strides

    def __init__(self, device: str | None) -> None:
        self.torch = imported("torch", "torch")
        try:
            self.device = self.torch.empty(0, device=device or "cpu").device
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"device: PyTorch cannot use {device!r}: {str(error).splitlines()[0]}") from None
        self.emulates_triton = self.device.type == "cpu" and not self.torch.cuda.is_available()
        if self.device.type == "meta":
            raise UsageError('device: tensors on "meta" have no values to check: name another, as in device="cpu"')

    def is_alive(self) -> bool:
        try:
            self.torch.full((1,), 0, device=self.device).item()
            if self.torch.cuda.is_initialized():  # the kernel may have moved its arguments there itself
                self.torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True

    def handed(self, placed: Placed) -> Any:
        view = placed.view
        if self.device.type == "cpu":  # the storage starts where the tensor's cells do
            cells, start = self.torch.from_numpy(placed.buffer[GUARD:]), placed.start
        else:
            cells, start = self.torch.from_numpy(placed.buffer).to(self.device), placed.start + GUARD // view.itemsize
        return cells.view(getattr(self.torch, _name(view.dtype))).as_strided(view.shape, placed.strides, start).detach()

    def copy_back(self, placed: Placed, handed: Any) -> None:
        if self.device.type != "cpu":
            whole = self.torch.empty(0, dtype=self.torch.uint8, device=self.device).set_(handed.untyped_storage())
            placed.buffer[:] = whole.cpu().numpy()

    def taken(self, value: Any) -> Array | None:
        if not isinstance(value, self.torch.Tensor):
            return super().taken(value)
        if (name := str(value.dtype).removeprefix("torch.")) in ("bfloat16", *FLOAT8):  # NumPy cannot read them
            raw = value.detach().resolve_neg().view(self.torch.int16 if name == "bfloat16" else self.torch.int8)
            return np.asarray(raw.cpu()).view(dtype_named(name))
        return np.asarray(value.numpy(force=True))

    def dirty(self, size: int, byte: int) -> None:
        blocks = [self.torch.full((size,), byte, dtype=self.torch.uint8, device=self.device) for _ in range(2)]
        del blocks  # both were held at once, so they are two places

    def pulled_back(self, function: Callable[..., list[Any]], inputs: list[Any], cotangents: list[Any]) -> list[Any]:
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        with self.torch.enable_grad():
            results = function(*inputs)
        if not results or not inputs:
            return [*map(self.torch.zeros_like, inputs)]
        return list(self.torch.autograd.grad(results, inputs, cotangents, materialize_grads=True))


class Jax(Library):
    layouts = ("contiguous",)  # its arrays have no strides
    is_mutable = False

    def __init__(self, device: str | None) -> None:
        self.jax = imported("jax", "jax")
        platform, _, number = (device or "cpu").partition(":")
        try:
            self.device = self.jax.devices(platform)[int(number or 0)]
        except (RuntimeError, ValueError, IndexError) as error:
            raise UsageError(f"device: JAX cannot use {device!r}: {str(error).splitlines()[0]}") from None

    @contextlib.contextmanager
    def calling(self, placed: Sequence[Placed]) -> Iterator[None]:
        # 64 bits change what jnp.zeros gives, so they are only switched on for values that need them.
        wide = [each.view for each in placed if each.view.itemsize == 8]
        needed = any(not each.is_index for each in placed if each.view.itemsize == 8)
        needed = needed or any((view != view.astype(np.int32)).any() for view in wide)
        with self.jax.enable_x64(needed or self.jax.config.jax_enable_x64):
            yield

    def is_alive(self) -> bool:
        try:
            np.asarray(self.jax.device_put(np.zeros(1, np.float32), self.device))
        except RuntimeError:
            return False
        return True

    def handed(self, placed: Placed) -> Any:
        return self.jax.device_put(placed.view, self.device)

    def pulled_back(self, function: Callable[..., list[Any]], inputs: list[Any], cotangents: list[Any]) -> list[Any]:
        return list(self.jax.vjp(function, *inputs)[1](cotangents))


@cache
def _name(dtype: DType) -> str:
    """NumPy works a dtype's name out anew each time."""
    return dtype.name


LIBRARIES = {"numpy": Library, "torch": Torch, "jax": Jax}


@cache
def library_named(name: str, device: str | None = None) -> Library:
    return LIBRARIES[name](device)


def laid_out(array: Any, layout: str = "contiguous", library: str = "numpy", device: str | None = None) -> Any:
    """A NumPy array as the tester hands it to a kernel."""
    placed, home = Placed(np.asarray(array), layout, poison(np.asarray(array).dtype)), library_named(library, device)
    with home.calling([placed]):
        return home.handed(placed)


def flattened(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in flattened(part)] if isinstance(value, list | tuple) else [value]


def collected(returned: Any, receivers: Sequence[Any], count: int | None) -> Any:
    """The results, each read from its receiver if it has one. The kernel returns the others, or all of them.

    `count` is None for one result that is not in a tuple.
    """
    if count is None:
        return returned if receivers[0] is None else receivers[0]
    receivers = [*receivers, *[None] * count][:count]
    parts = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(parts) == count:
        parts = [part for part, receiver in zip(parts, receivers, strict=True) if receiver is None]
    rest = iter(parts)
    return tuple(next(rest, None) if receiver is None else receiver for receiver in receivers)


class Adapter(ABC):
    """A user's kernel, called in another way."""

    kernel: Callable[..., Any]

    @abstractmethod
    def __call__(self, *args: Any, **options: Any) -> Any: ...

    @abstractmethod
    def source(self, kernel: str) -> str:
        """Python that makes such a thing of this function."""


@dataclass(frozen=True)
class Autograd(Adapter):
    """The kernel of a gradient: what a library's autograd makes of the operator's kernel."""

    kernel: Callable[..., Any]
    library: str
    inputs: tuple[int | str, ...]
    """The differentiable arguments, by position or by keyword."""
    results: tuple[int, ...] | None
    """Which of several results are floats."""
    written: tuple[int | str, ...] = ()
    """The arguments that the kernel writes to."""
    receivers: tuple[int | str | None, ...] = ()
    """For each result, the argument that it is left in."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        count = 1 if self.results is None else len(self.results)
        given: dict[Any, Any] = {**dict(enumerate(args[count:])), **options}
        varied = [key for key in self.inputs if given.get(key) is not None]

        def regrouped(flat: Sequence[Any]) -> dict[Any, Any]:
            rest = iter(flat)
            return {k: [next(rest) for _ in given[k]] if isinstance(given[k], list) else next(rest) for k in varied}

        def forward(*flat: Any) -> list[Any]:
            values = given | regrouped(flat)
            # PyTorch lets nothing write to a leaf of its graph.
            values |= {key: values[key].clone() for key in self.written if hasattr(values.get(key), "clone")}
            found = self.kernel(*[values[k] for k in range(len(args) - count)], **{k: values[k] for k in options})
            if self.receivers:
                total = None if self.results is None else len(self.receivers)
                found = collected(found, [*map(values.get, self.receivers)], total)
            return flattened(found if self.results is None else [found[k] for k in self.results])

        inputs, cotangents = flattened([given[key] for key in varied]), flattened(args[:count])
        gradients = tuple(regrouped(library_named(self.library).pulled_back(forward, inputs, cotangents)).values())
        return gradients[0] if len(gradients) == 1 else gradients

    def source(self, kernel: str) -> str:
        how: list[Any] = [self.library, self.inputs, self.results]
        how += [self.written, self.receivers] if self.written or self.receivers else []
        return f"Autograd({kernel}, {', '.join(map(repr, how))})"


def unwrapped(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The function that the user gave."""
    return unwrapped(kernel.kernel) if isinstance(kernel, Adapter) else kernel
