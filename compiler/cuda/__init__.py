"""Steps on a CUDA device, through numba-cuda. This file imports neither that nor a framework."""

from typing import Any


def is_on_gpu(value: Any) -> bool:
    """Whether an argument is, or lists, an array in a GPU's memory."""
    if isinstance(value, list | tuple):
        return any(is_on_gpu(each) for each in value if type(each) not in (int, float))
    if hasattr(value, "is_cuda"):  # PyTorch's interface raises for a tensor that needs a gradient
        return bool(value.is_cuda)
    return hasattr(value, "__cuda_ndarray__") or hasattr(value, "__cuda_array_interface__")
