"""Tensors on an accelerator. PyTorch holds their bytes, so no dtype is converted and every bit is kept."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opsem.reference.dtypes import Array, DType
from opsem.spec import SpecError


@dataclass(frozen=True, eq=False)
class OnDevice:
    device: str
    raw: Any
    dtype: DType
    shape: tuple[int, ...]


type Blob = Array | OnDevice


def device_of(blob: Blob | str | bytes) -> str:
    return blob.device if isinstance(blob, OnDevice) else "cpu"


def gpu(name: str) -> str:
    """The full name of a GPU that is really there."""
    from opsem.differential.errors import UsageError
    from opsem.differential.running.libraries import Torch

    try:
        device = Torch(name).device
    except UsageError as error:
        raise SpecError(f"there is no GPU to copy to: {str(error).removeprefix('device: ')}") from None
    if device.type in ("cpu", "meta"):
        raise SpecError(f"{name!r} is not a GPU")
    return str(device)


def _sent(raw: Any, device: str) -> Any:
    try:
        return raw.to(device, copy=True)
    except RuntimeError as error:
        raise SpecError(f"the copy to {device} failed: {str(error).splitlines()[0]}") from None


def moved(blob: Blob, device: str) -> Blob:
    if isinstance(blob, OnDevice):
        raw = _sent(blob.raw, device)
        if device == "cpu":
            return np.ndarray(blob.shape, blob.dtype, raw.numpy())
        return OnDevice(device, raw, blob.dtype, blob.shape)
    if device == "cpu":
        return blob
    if blob.dtype.hasobject:
        raise SpecError(f"Python's strings cannot go on {device}: feed an array with a dtype of fixed width, as 'S8'")
    import torch

    raw = torch.from_numpy(np.ascontiguousarray(blob).reshape(-1).view(np.uint8).copy())
    return OnDevice(device, _sent(raw, device), blob.dtype, blob.shape)
