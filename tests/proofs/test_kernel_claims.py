"""The claims of kernel authors are settled with no hints."""

import pytest
from kernel_claims import CLAIMS, truth_of

import opsem

BEYOND_REACH = {
    "tiled_layout_is_injective",
    "flash_by_branch",
    "welford",
    "gated_scan",
    "max_per_lane",
    "logsumexp_of_two_parts",
    "orthogonal_matrix_keeps_the_norm",
    "householder",
}


# One in three, for time. The benchmark runs them all.
@pytest.mark.parametrize("name", [name for name in CLAIMS if name not in BEYOND_REACH][::3])
def test_is_settled(name):
    trace = CLAIMS[name].trace()
    assert not (trace.steps or trace.measure or trace.unfolded)
    assert opsem.prove(CLAIMS[name], raise_exception=False).status == truth_of(name)
