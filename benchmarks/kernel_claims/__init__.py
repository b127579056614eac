"""What the authors of kernels claim, with no hints. Those whose names begin with `wrong_` are false."""

from kernel_claims import layers, layouts, loops, mistakes, reshapes, rotations, splits
from opsem.spec import Claim
from opsem.spec.operators import defined_in

CLAIMS = {
    name: claim
    for module in (layers, reshapes, layouts, loops, splits, rotations, mistakes)
    for name, claim in defined_in(module, Claim).items()
}


def truth_of(name: str) -> str:
    return "refuted" if name.startswith("wrong_") else "proved"
