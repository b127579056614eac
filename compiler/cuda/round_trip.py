"""A kernel for the GPU as one on NumPy's arrays, which the tester can check."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from opsem.compiler.cuda import is_on_gpu
from opsem.compiler.cuda.calling import mapped
from opsem.compiler.cuda.devices import Buffer, device_of
from opsem.compiler.cuda.jit import cuda


class ThroughDevice:
    """Each array goes to the GPU and back with all the memory that it is a view of, and so with its guard cells."""

    def __init__(self, kernel: Callable[..., Any], device: str) -> None:
        if not (named := re.fullmatch(r"cuda(?::(\d+))?", device)):
            raise ValueError(f"compiled kernels run on cpu or cuda, not {device!r}")
        self.kernel, self.number, self.__name__ = kernel, int(named[1] or 0), f"opsem on {device}"
        if not cuda.is_available() or self.number >= len(cuda.gpus):
            raise ValueError(f"this machine has no GPU {device!r}; with NUMBA_ENABLE_CUDASIM=1, Numba simulates one")

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        roots: dict[int, tuple[Any, Buffer]] = {}

        def there(array: Any) -> Any:
            if type(array) is not np.ndarray or array.dtype.hasobject:
                return array
            root = array.base
            if not (isinstance(root, np.ndarray) and root.flags.c_contiguous):
                root = array = array if array.flags.c_contiguous else array.copy()
            if id(root) not in roots:
                roots[id(root)] = root, device.uploaded(root)
            offset = array.ctypes.data - root.ctypes.data
            return device.array(roots[id(root)][1].view(offset, array.shape, array.strides, array.dtype))

        with cuda.gpus[self.number]:
            device = device_of([])
            result = self.kernel(*mapped(there, args), **{name: mapped(there, each) for name, each in options.items()})
            for root, memory in roots.values():
                if root.flags.writeable:
                    root[...] = device.downloaded(memory)
            return mapped(lambda each: device.downloaded(device.opened(each)) if is_on_gpu(each) else each, result)
