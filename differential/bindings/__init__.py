"""Other libraries' kernels under our operators' names: the functions that the table of spellings stands for."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from opsem.differential.bindings.spellings import SPELLINGS, Kernel
from opsem.differential.errors import UsageError
from opsem.spec.errors import not_installed
from opsem.spec.operators import catalogue


@dataclass(frozen=True)
class Library:
    title: str
    imports: str
    """What its spellings take for granted."""
    arrays: str
    """The library whose arrays its kernels take."""
    unsupported: str
    """Matches the error with which it declines a dtype."""
    without_tf32: str = ""
    """Code that stops it from using TF32 on a GPU."""


LIBRARIES = {
    "numpy": Library(
        "NumPy", "import numpy as np", "numpy", r"invalid data type for einsum|not supported for the input types"
    ),
    "torch": Library(
        "PyTorch",
        "import torch\nfrom torch.nn import functional",
        "torch",
        r"not implemented for '",
        "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False",
    ),
    "jax": Library(
        "JAX",
        "import jax.numpy as jnp\nfrom jax import lax, nn",
        "jax",
        r"does not accept dtype",
        "import jax\njax.config.update('jax_default_matmul_precision', 'highest')",
    ),
    "onnxruntime": Library(
        "ONNX",
        "import numpy as np\nfrom opsem.differential.bindings.onnx_nodes import NODES\nglobals().update(NODES)",
        "numpy",
        r"NOT_IMPLEMENTED|Type Error: Type|data type is not supported|Numpy_type \d+ can't be converted",
    ),
}


def own_kernels(library: str) -> dict[str, Kernel]:
    """The operators for which a library has a kernel. It need not be installed."""
    return {name: each for (name, owner), each in SPELLINGS.items() if owner == library and isinstance(each, Kernel)}


@cache
def imported(library: str) -> dict[str, Any]:
    """The names that a library's spellings use."""
    scope: dict[str, Any] = {}
    try:
        exec(LIBRARIES[library].imports, scope)
    except ModuleNotFoundError as error:
        raise UsageError(not_installed(error.name, library)) from None
    return scope


def function_for(name: str, library: str) -> Callable[..., Any]:
    """A spelling, as a function with the operator's parameters. TF32 is switched off."""
    spelling, parameters = SPELLINGS[name, library], catalogue()[name].parameters
    assert spelling is not None
    words = set(re.findall(r"\w+", spelling.code))
    options = [f"{p.name}={p.default!r}" for p in parameters if p.keyword_only and p.name in words]
    taken = [p.name for p in parameters if not p.keyword_only] + (["*", *options] if options else [])
    *steps, result = spelling.code.splitlines()
    scope = dict(imported(library))
    exec(LIBRARIES[library].without_tf32, scope)
    source = "\n    ".join([f"def kernel({', '.join(taken)}):", *steps, f"return {result}"])
    exec(compile(source, f"<{library}/{name}>", "exec"), scope)
    kernel: Callable[..., Any] = scope["kernel"]
    return kernel
