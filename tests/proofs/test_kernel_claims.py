"""The claims of kernel authors are settled with no hints."""

import kernel_claims
import pytest

import opsem
from opsem.spec import Claim
from opsem.spec.operators import defined_in

CLAIMS = defined_in(kernel_claims, Claim)
BEYOND_REACH = {"tiled_layout_is_injective", "kahan_sum", "logsumexp_of_two_parts", "orthogonal_matrix_keeps_the_norm"}


@pytest.mark.parametrize("name", [name for name in CLAIMS if name not in BEYOND_REACH])
def test_is_settled(name):
    trace = CLAIMS[name].trace()
    assert not (trace.steps or trace.measure or trace.unfolded)
    wanted = "refuted" if name.startswith("wrong_") else "proved"
    assert opsem.prove(CLAIMS[name], raise_exception=False).status == wanted
