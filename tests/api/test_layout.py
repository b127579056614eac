"""The names that users import stay where the manual says they are."""

import pkgutil

import pytest

DOCUMENTED = [
    "opsem.reference:Call",
    "opsem.reference:Program",
    "opsem.reference:TooLarge",
    "opsem.reference:accepted_dtypes",
    "opsem.reference:result_dtypes",
]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_documented_name_can_be_imported(name):
    assert callable(pkgutil.resolve_name(name))
