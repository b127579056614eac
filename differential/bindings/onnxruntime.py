"""ONNX Runtime's kernels on the CPU, each as a model of one node."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from opsem.differential.bindings import Kernels, Narrowed, ends

ARRAYS = "numpy"
UNSUPPORTED = r"NOT_IMPLEMENTED|Type Error: Type|data type is not supported|Numpy_type \d+ can't be converted"
_OPSET, _IR_VERSION = 23, 11


@lru_cache(maxsize=1 << 10)
def _session(node: str, dtypes: tuple[np.dtype[Any], ...], attributes: tuple[tuple[str, Any], ...]) -> Any:
    names = [f"input{k}" for k in range(len(dtypes))]
    types = map(helper.np_dtype_to_tensor_dtype, dtypes)
    graph = helper.make_graph(
        [helper.make_node(node, names, ["output"], **dict(attributes))],
        node,
        [helper.make_tensor_value_info(name, each, None) for name, each in zip(names, types, strict=True)],
        [helper.make_empty_tensor_value_info("output")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # each of the many sessions would keep threads of its own
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _run(node: str, *inputs: Any, **attributes: Any) -> Any:
    arrays = [each if isinstance(each, np.ndarray) else np.array(each, np.int64) for each in inputs]
    session = _session(node, tuple(array.dtype for array in arrays), tuple(attributes.items()))
    return session.run(None, {f"input{k}": array for k, array in enumerate(arrays)})[0]


def _node(name: str) -> Callable[..., Any]:
    return partial(_run, name)


def _reduction(name: str, keepdims: int = 0) -> Callable[..., Any]:
    return lambda x, axis: _run(name, x, [axis], keepdims=keepdims)


def _slice(x: Any, start: Any, stop: Any, step: Any) -> Any:
    return _run("Slice", x, start, stop, range(x.ndim), step)


def _pad(x: Any, before: Any, after: Any, between: Any, value: Any) -> Any:
    return _run("Pad", x, [*before, *after], np.array(value, x.dtype))


def _attention(q: Any, k: Any, v: Any, causal: bool, scale: float | None = None) -> Any:
    return _run("Attention", q, k, v, is_causal=int(causal), scale=scale)


def _pool(name: str) -> Callable[..., Any]:
    return lambda x, size, stride: _run(name, x, kernel_shape=size, strides=stride)


_ATTENTION = Narrowed(_attention, "Attention takes one batch axis and heads", {"requires": lambda q: q.rank == 4})

KERNELS: Kernels = {
    "broadcast_to": _node("Expand"),
    "add": _node("Add"),
    "sub": _node("Sub"),
    "mul": _node("Mul"),
    "div": _node("Div"),
    "where": _node("Where"),
    "sum_axis": _reduction("ReduceSum"),
    "sum_axis_keep": _reduction("ReduceSum", keepdims=1),
    "mean_axis": _reduction("ReduceMean"),
    "max_axis": _reduction("ReduceMax"),
    "reshape": lambda x, shape: _run("Reshape", x, shape, allowzero=1),
    "permute": lambda x, perm: _run("Transpose", x, **({"perm": perm} if perm else {})),
    "flip": lambda x, axis: _run("Slice", x, [-1], [-(2**63)], [axis], [-1]),
    "window": lambda x, start, size: _slice(x, start, ends(start, size), [1] * x.ndim),
    "strided_slice": _slice,
    "concat": lambda x, y, axis: _run("Concat", x, y, axis=axis),
    "pad": Narrowed(_pad, "Pad puts nothing between entries", {"requires": lambda between: between == 0}),
    "dot": _node("MatMul"),
    "mv": _node("MatMul"),
    "mtv": lambda w, g: _run("MatMul", g, w),
    "outer": lambda g, x: _run("Einsum", g, x, equation="i,j->ij"),
    "frob": lambda a, b: _run("Einsum", a, b, equation="ij,ij->"),
    "matmul": _node("MatMul"),
    "cross_entropy": _node("SoftmaxCrossEntropyLoss"),
    "tile": _node("Tile"),
    "gather_rows": _node("Gather"),
    "one_hot": lambda indices, depth: _run("OneHot", indices, depth, np.array([0, 1], np.float32)),
    "softmax": lambda x, axis: _run("Softmax", x, axis=axis),
    "log_softmax": lambda x, axis: _run("LogSoftmax", x, axis=axis),
    "logsumexp": _reduction("ReduceLogSumExp"),
    "identity": _node("Identity"),
    "split": lambda x, lengths, axis: _run("SplitToSequence", x, lengths, axis=axis),
    "split_every": lambda x, length, axis: _run("SplitToSequence", x, length, axis=axis),
    "layer_norm": lambda x, weight, bias, eps: _run("LayerNormalization", x, weight, bias, epsilon=eps),
    "rms_norm": lambda x, weight, eps: _run("RMSNormalization", x, weight, epsilon=eps),
    "attention": _ATTENTION,
    "grouped_attention": _ATTENTION,
    "cumsum": _node("CumSum"),
    "argmax": lambda x, axis: _run("ArgMax", x, axis=axis, keepdims=0),
    "gather": lambda x, indices, axis: _run("GatherElements", x, indices, axis=axis),
    "scatter_add": lambda x, at, updates, axis: _run("ScatterElements", x, at, updates, axis=axis, reduction="add"),
    "conv2d": lambda x, w, stride, padding: _run("Conv", x, w, strides=stride, pads=padding * 2),
    "max_pool2d": _pool("MaxPool"),
    "avg_pool2d": _pool("AveragePool"),
    "maximum": _node("Max"),
    **{name: _node(name.title()) for name in ("relu", "exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "gelu")},
}
