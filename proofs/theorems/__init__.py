"""The library of theorems. One may rest on those before it, in the order of `SUBJECTS`."""

import importlib
from functools import cache

from opsem.spec import Claim
from opsem.spec.operators import defined_in

SUBJECTS = (
    "arithmetic",
    "loops",
    "counting",
    "positions",
    "permutations",
    "segments",
    "broadcasting",
    "index_maps",
    "flat_kernels",
    "trees",
    "layers",
    "rewrites",
    "operators",
    "caffe2",
    "identities",
    "networks",
)


@cache
def library() -> dict[str, Claim]:
    """Every built-in theorem, by name."""
    modules = [importlib.import_module(f"{__name__}.{subject}") for subject in SUBJECTS]
    return {name: claim for module in modules for name, claim in defined_in(module, Claim).items()}
