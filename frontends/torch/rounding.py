"""Where a kernel may round in each ATen operation. One that is not listed here rounds its operands and its result."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from opsem.frontends.torch.widening import mapped, tensors_in
from opsem.reference.bounds.simulation import Simulation, by_chunks
from opsem.reference.dtypes import Array


class Family(Enum):
    EXACT = auto()
    CAST = auto()
    ADDITION = auto()
    SCALING = auto()
    FUNCTION = auto()
    ACTIVATION = auto()
    """It has a usual formula that subtracts from 1, or adds to it."""
    PRODUCT = auto()
    SOFTMAX = auto()
    OTHER = auto()


STEPS = (
    *("floor", "ceil", "round", "trunc", "sign", "sgn", "frac", "remainder", "fmod", "floor_divide"),
    *("threshold", "hardshrink", "heaviside"),
)
"""These jump, though their results are floats."""
_NAMES = {
    Family.EXACT: """
        abs amax amin aminmax argmax argmin cat clamp clamp_max clamp_min clone constant_pad_nd copysign cummax cummin
        diag_embed diagonal_backward diagonal_scatter embedding empty empty_like empty_strided eye fill flip fmax fmin
        full full_like gather hardtanh hardtanh_backward index index_copy index_fill index_select kthvalue
        lift_fresh_copy masked_fill masked_scatter max maximum median min minimum nan_to_num neg new_empty
        new_empty_strided new_full new_ones new_zeros ones ones_like pixel_shuffle pixel_unshuffle relu repeat roll
        scalar_tensor select_backward select_scatter slice_backward slice_scatter sort stack threshold
        threshold_backward topk tril triu _unsafe_index _unsafe_view unsafe_split where zero zeros zeros_like floor ceil
        round trunc sign sgn im2col max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
        adaptive_max_pool3d reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d _local_scalar_dense
        masked_select take repeat_interleave _unique2 unique_consecutive unbind_copy split_with_sizes_copy
    """,
    Family.CAST: "_to_copy copy",
    Family.ADDITION: "add sub rsub lerp addcmul addcdiv remainder fmod tanh_backward sigmoid_backward",
    Family.SCALING: "mul div reciprocal floor_divide leaky_relu leaky_relu_backward",
    Family.ACTIVATION: """
        celu elu gelu glu hardsigmoid hardswish log_sigmoid log_sigmoid_forward mish sigmoid silu softplus
    """,
    Family.PRODUCT: "mm bmm mv dot addmm baddbmm addbmm addmv convolution convolution_backward _trilinear",
    Family.SOFTMAX: "_softmax _safe_softmax _log_softmax logsumexp",
}
_FAMILIES = {name: family for family, names in _NAMES.items() for name in names.split()}
_MERGING = (Family.FUNCTION, Family.ACTIVATION, Family.SOFTMAX)
"""These are flat in places, where float64 gives one result for arguments that differ."""
_TIMES_INPUT = ("gelu", "glu", "hardswish", "mish", "silu")
"""Activations that multiply such a formula by their input."""
_LOPSIDED, _COSTLY_FACTOR = 16, 1 << 18
"""A factor with so many times the other's elements, and so many in all, costs far more to change than to multiply."""
_LONGEST_CHAIN, _FEWEST_PARTS = 1 << 20, 256
"""A longer sum in one float32 accumulator may be off by percents, so a right kernel splits it, as among a block's
threads."""
_IN_TURN = ("cum", "index", "scatter", "embedding", "_backward")
"""Operations in which PyTorch itself may add one term after another."""
_IN_STEPS = ("layer_norm", "group_norm", "_norm_backward", "softmax_backward_data")
_SPREADS = ("var", "var_mean", "std", "std_mean")
_LIKE = {"exp2": "exp", "pow": "exp", "sinh": "exp", "cosh": "exp", "log2": "log", "log10": "log", "erfc": "erf"}
"""Functions that have the allowance of another."""
_LOGARITHMS = ("logaddexp", "logaddexp2", "logit", "xlogy", "lgamma", "digamma")
"""Their usual formulas take the logarithm of a rounded value, and so have only absolute accuracy near their zeros."""


def name_of(function: Any) -> str:
    return str(function.overloadpacket.__name__).removesuffix("_")


def by_name(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Each argument of an ATen call, with the defaults of those that are left out."""
    defaults = {each.name: each.default_value for each in function._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@cache
def family_of(function: Any) -> Family:
    name = name_of(function)
    if (
        function.is_view
        or torch.Tag.inplace_view in function.tags
        or str(function) in ("aten.scatter.src", "aten.scatter.value")
    ):
        return Family.EXACT
    if _FAMILIES.get(name.removesuffix("_backward")) is Family.ACTIVATION:
        return _FAMILIES.get(name, Family.ACTIVATION)
    return _FAMILIES.get(name, Family.FUNCTION if torch.Tag.pointwise in function.tags else Family.OTHER)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _changed(change: Callable[[Array], Array], value: Any) -> Any:
    """A float tensor with a change to each element. Anything else stays as it is."""

    def changed(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.is_complex():
            return torch.view_as_complex(changed(torch.view_as_real(x.resolve_conj())).contiguous())
        return torch.asarray(by_chunks(change, x.numpy())) if _is_float(x) else x

    return mapped(changed, value)


def change_floats(change: Callable[[Array], Array], result: Any) -> Any:
    """The same in place."""
    parts = [torch.view_as_real(x) if x.is_complex() else x for x in tensors_in([result])]
    for x in filter(_is_float, parts):
        by_chunks(change, x.numpy(), x.numpy())
    return result


def simulated(simulation: Simulation, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The operation in float64, with the errors of one simulated kernel."""
    family, name = family_of(function), name_of(function)
    if family is Family.EXACT:
        return function(*args, **kwargs)
    if name != "pow":  # an exponent is not data
        args = [float(simulation.constant(value)) if type(value) is float else value for value in args]
    # Taken whole, these cancel exactly where a kernel's steps do not. The first run stays cheap.
    if simulation.number and name.endswith(_IN_STEPS) and function in decomposition_table:
        with _Steps(simulation):
            return decomposition_table[function](*args, **kwargs)
    if simulation.number and name in _SPREADS:
        with _Steps(simulation):
            return _in_two_passes(name, by_name(function, args, kwargs))
    may_merge = family in _MERGING and simulation.gain > 1 and _is_float(args[0])
    source = args[0].abs() if may_merge else None
    result = _RULES[family](_Call(simulation, function, name, args, kwargs))
    if source is not None and _is_float(result) and result.shape == source.shape:
        result *= torch.asarray(simulation.apart(source.numpy()))
    return result


def _in_two_passes(name: str, given: Mapping[str, Any]) -> Any:
    """PyTorch's own way gives equal elements no variance at all, and never underflows."""
    x, axes = given["self"], given.get("dim")
    correction = given.get("correction", given.get("unbiased"))  # each overload has one of them
    mean = x.mean(axes, keepdim=True)
    squares = ((x - mean) ** 2).sum(axes, keepdim=given.get("keepdim", False))
    count = x.numel() // max(squares.numel(), 1)
    variance = squares / max(count - (1 if correction is None else correction), 0)
    spread = variance.sqrt() if "std" in name else variance
    return (spread, mean.reshape(spread.shape)) if "mean" in name else spread


class _Steps(TorchDispatchMode):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.simulation = simulation

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return simulated(self.simulation, function, [*args], kwargs or {})


class _Call:
    def __init__(self, run: Simulation, function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.run, self.function, self.name, self.args, self.kwargs = run, function, name, args, kwargs

    def _with(self, change: Callable[[Array, int], Array], places: Sequence[int] | None = None) -> Any:
        """The result, after a change to the arguments at these places. What it writes to is changed in place."""
        args = [*self.args]
        for k in range(len(args)) if places is None else places:
            is_written = k == 0 and self.function._schema.is_mutable
            args[k] = (change_floats if is_written else _changed)(lambda x, k=k: change(x, k), args[k])  # type: ignore[misc]
        return self.function(*args, **self.kwargs)

    def cast(self) -> Any:
        source = self.args[self.name == "copy"]
        target = self.args[0].dtype if self.name == "copy" else self.kwargs.get("dtype") or source.dtype
        if _is_float(source) and not target.is_floating_point and target is not torch.bool:
            self.run.truncated(source.numpy())
        if not (target.is_floating_point and isinstance(source, torch.Tensor)):
            return self.function(*self.args, **self.kwargs)
        if self.name == "copy":  # other elements of what it writes to may have been rounded already
            return self._with(lambda x, _: self.run.stored(x), [1])
        return change_floats(self.run.stored, self.function(*self.args, **self.kwargs))

    def addition(self) -> Any:
        return change_floats(
            self.run.step, self._whole(self.run.adjoint) if self.run.is_backward else self._with(self.run.addend)
        )

    def _whole(self, change: Callable[[Array, int], Array]) -> Any:
        """As `_with`, for a change that has to see all of a tensor at once."""
        args = [torch.asarray(change(x.numpy(), k)) if _is_float(x) else x for k, x in enumerate(self.args)]
        if self.function._schema.is_mutable:
            args[0] = self.args[0].copy_(args[0])
        return self.function(*args, **self.kwargs)

    def scaling(self) -> Any:
        run = self.run
        result = self._with(lambda x, _: run.factor(x), None if run.rounds_factors else ())
        return change_floats(run.step, result)

    def function_of_one(self) -> Any:
        run, name = self.run, _LIKE.get(self.name, self.name)
        is_square = self.name == "pow" and not isinstance(self.args[1], torch.Tensor) and self.args[1] == 2
        if is_square:
            return self.scaling()
        if self.name in _LOGARITHMS:
            return change_floats(lambda x: run.function(x, "log"), self._with(run.addend))
        places = [k for k, value in enumerate(self.args) if self.name != "pow" or k == 0]
        return change_floats(lambda x: run.function(x, name), self._with(lambda x, _: run.argument(x, name), places))

    def activation(self) -> Any:
        run, (first, *others) = self.run, [x for x in self.args if _is_float(x)]
        is_backward = self.name.endswith("_backward")
        x, scale = others[0] if is_backward else first, first.abs() if is_backward else 1.0
        if self.name.removesuffix("_backward") in _TIMES_INPUT and not self.name.startswith("glu"):
            scale = scale * x.abs().clamp(min=float(is_backward))
        gate = torch.sigmoid(x)
        error = (_changed(run.logistic, gate) - gate) * scale
        result = self._with(lambda value, _: run.step(value))
        out = tensors_in([result])[0]
        if out.shape == error.shape:
            out += torch.where(error.isfinite(), error, 0)
        return change_floats(lambda value: run.function(value, "exp"), result)

    def product(self) -> Any:
        """The first run errs only in the smaller factor. That is cheap, and as good unless its elements are equal."""
        run, first = self.run, int(self.name.startswith(("add", "badd")))
        a, b = self.args[first : first + 2]
        count = (
            _convolved(self.args, self.name)
            if "convolution" in self.name
            else max(a.shape[-1], b.shape[0] * (b.ndim < 3))
        )
        noisy = first + (b.numel() < a.numel() and not self.name.endswith("backward"))

        def operand(x: Array, k: int) -> Array:
            return np.asarray(run.summand(run.factor(x), count, True) if k == noisy or run.number else run.factor(x))

        def for_both(x: Array, k: int) -> Array:
            """The second errors depend on the place, so they differ between equal elements too."""
            scales = np.random.default_rng(run.number).uniform(0.5, 1, x.shape)
            return np.asarray(operand(operand(x, k) * scales, k) / scales)

        small, large = sorted([a.numel(), b.numel()])
        is_lopsided = large > max(_LOPSIDED * small, _COSTLY_FACTOR) and not self.name.endswith("backward")
        if run.rounds_factors or (run.number and not is_lopsided):
            result = self._with(operand, range(first, first + 2))
        else:
            result = self._with(for_both if run.number else operand, [noisy])
        return change_floats(lambda x: run.total(x, count, True), result)

    def softmax(self) -> Any:
        """A kernel may keep the logarithm of its sum, whose error a whole row then shares, or each split of a row."""
        x, axes = self.args[:2]
        result = self.other()
        if self.run.number and self.name != "logsumexp" and x.numel():
            shift = torch.logsumexp(x, axes, keepdim=True).nan_to_num(0, 0, 0)
            error = _changed(lambda value: self.run.addend(value, 2), shift) - shift
            if not self.run.is_ordinary and self.run.is_odd and x.ndim:
                is_late = torch.ones_like(x).cumsum(axes) > x.shape[axes] / 2
                error = torch.where(is_late, -error, error)
            result = result + error if self.name == "_log_softmax" else result * error.exp()
        return result

    def other(self) -> Any:
        """Several steps, and perhaps a sum."""
        run, count = self.run, _terms(self.function, self.args, self.kwargs)
        if count > _LONGEST_CHAIN and not any(word in self.name for word in _IN_TURN):
            count //= _FEWEST_PARTS
        # A reference may spell a product of matrices as a broadcast product and its sum.
        is_product = "attention" in self.name or (self.name == "sum" and run.precision == "tf32")
        is_plain_sum = self.name in ("sum", "mean", "cumsum", "index_add", "scatter_add", "embedding_dense_backward")

        def operand(x: Array, k: int) -> Array:
            return np.asarray(run.summand(x if is_plain_sum else run.addend(x, k), count, is_product))

        result = self._with(operand)
        if "cum" in self.name:
            change_floats(lambda x: run.running(x, count), result)
        if is_plain_sum:
            return change_floats(lambda x: run.total(x, count, is_product), result)
        if "log" in self.name or "entropy" in self.name:
            change_floats(lambda x: run.function(x, "log"), result)
        return change_floats(lambda x: run.total(run.function(x, "exp"), count, is_product), result)


def _convolved(args: Sequence[Any], name: str) -> int:
    """The terms of the longest sum. The gradient of a filter sums over a whole batch of images."""
    weight = args[1 + name.endswith("backward")]
    count = weight.numel() // max(1, min(weight.shape[:2]))
    return int(max(count, args[0].numel() // max(1, args[0].shape[1])) if name.endswith("backward") else count)


def _terms(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """The terms of a sum: along the axes that the operation names, or else as many as there could be."""
    given = by_name(function, args, kwargs)
    tensors = [x for x in tensors_in(args) if x.ndim]
    if not tensors:
        return 1
    largest, name = max(tensors, key=torch.Tensor.numel), name_of(function)
    axes = given.get("dim")
    if axes is not None and axes != [] and not name.endswith("_norm_backward"):
        return math.prod(largest.shape[axis % largest.ndim] for axis in ([axes] if type(axes) is int else axes))
    if "attention" in name:
        return max(size for x in tensors for size in x.shape[-2:])
    if "normalized_shape" in given and not name.endswith("backward"):
        return math.prod(given["normalized_shape"])
    if "kernel_size" in given or name.startswith("upsample"):
        window = given.get("kernel_size", [2, 2])
        return int(math.prod(window) if len(window) > 1 else window[0] ** 2)
    if name.endswith("_norm") and largest.ndim > 1:  # over a sample, or over a channel
        return largest.numel() // max(1, min(largest.shape[:2]))
    return largest.numel()


_RULES: dict[Family, Callable[[_Call], Any]] = {
    Family.CAST: _Call.cast,
    Family.ADDITION: _Call.addition,
    Family.SCALING: _Call.scaling,
    Family.FUNCTION: _Call.function_of_one,
    Family.ACTIVATION: _Call.activation,
    Family.PRODUCT: _Call.product,
    Family.SOFTMAX: _Call.softmax,
    Family.OTHER: _Call.other,
}
