"""ONNX's nodes as functions, each a model of one node that ONNX Runtime runs on the CPU."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import defs, helper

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


def _input(value: Any) -> Any:
    """Python's integers become int64, and its floats float32."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray):
        return value
    return array.astype(np.float32 if array.size and array.dtype.kind == "f" else np.int64)


def _run(node: str, *inputs: Any, **attributes: Any) -> Any:
    arrays = [*map(_input, inputs)]
    session = _session(node, tuple(array.dtype for array in arrays), tuple(attributes.items()))
    return session.run(None, {f"input{k}": array for k, array in enumerate(arrays)})[0]


NODES = {schema.name: partial(_run, schema.name) for schema in defs.get_all_schemas()}
