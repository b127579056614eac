"""What a verdict rests on, so that it is never reused, or mixed with others, after any of that has changed."""

import hashlib
import importlib.util
import os
import platform
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from opsem.differential.running.isolation import Runner

_LAYERS = (
    "opsem",
    *[f"opsem.{name}" for name in ("spec", "reference", "proofs", "differential", "compiler", "frontends")],
)
_WITH = {"jax": ["jaxlib"], "onnxruntime": ["onnx"]}
_SWITCHES = (
    *("ATEN_", "CUBLAS_", "CUDA_", "CUDNN_", "DNNL_", "JAX_", "LD_", "MKL_", "NPY_", "NUMBA_", "NVIDIA_", "OMP_"),
    *("ONEDNN_", "OPENBLAS_", "ORT_", "PYTORCH_", "TORCH", "TRITON_", "XLA_"),
)
"""How the environment variables begin that can change what a library computes."""
THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
"""These go with the run, and not with the machine. Dask sets these to 1, which would hide a kernel's races."""
_STARTERS = ("__main__", "__mp_main__", "opsem", "sitecustomize", "usercustomize")
"""What a process has loaded before any kernel."""
_STDLIB = sysconfig.get_path("stdlib")


class Software(NamedTuple):
    versions: dict[str, str]
    """These have to agree among the machines of a run. opsem's is a digest of its source."""
    stamp: str
    """Of one installation: it also changes when a library is rebuilt, or a switch in the environment is set."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def users_files(modules: Iterable[str]) -> dict[str, str]:
    """By a digest of its contents, the file of each of these loaded modules that is neither installed nor ours."""
    files = [
        vars(sys.modules[name]).get("__file__")
        for name in modules
        if type(sys.modules[name]) is ModuleType and not name.startswith("opsem.")
    ]
    own = [file for file in files if file and not file.startswith(_STDLIB) and "-packages" not in file]
    return {digest(Path(file).read_bytes()): file for file in own if os.path.isfile(file)}


def kernels_files(runner: Runner) -> dict[str, str]:
    """The same for a worker that has loaded a kernel."""
    return runner.ask(_loaded_files) if runner.has_answered else {}


def _loaded_files() -> dict[str, str]:
    return users_files([name for name in [*sys.modules] if name.partition(".")[0] not in _STARTERS])


def software(libraries: Iterable[str]) -> Software:
    packages = sorted({"numpy", "ml_dtypes", *[each for name in libraries for each in (name, *_WITH.get(name, ()))]})
    packages = [name for name in packages if name not in _LAYERS]
    ours = {file for layer in _LAYERS for file in _files(layer) if file.endswith(".py")}
    versions = {
        "opsem": digest(sorted(Path(file).read_bytes() for file in ours)),
        "Python": "{}.{}".format(*sys.version_info),
    }
    versions |= {name: _version(name) for name in (*packages, "z3-solver")}
    stats = {file: os.lstat(file) for name in packages for file in _files(name)}
    built = sorted((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items())
    installed = sorted({each.name for folder in sys.path for each in Path(folder).glob("*.dist-info")})
    switches = sorted((k, v) for k, v in os.environ.items() if k.startswith(_SWITCHES) and k not in THREAD_COUNTS)
    return Software(versions, digest(versions, built, installed, switches, sys.version, platform.machine()))


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "unknown" if importlib.util.find_spec(name) else "missing"


def _files(package: str) -> Iterator[str]:
    found = importlib.util.find_spec(package)
    for root in (found and found.submodule_search_locations) or ():
        for folder, folders, names in os.walk(root):
            folders[:] = [name for name in folders if name != "__pycache__"]
            yield from (os.path.join(folder, name) for name in names)
