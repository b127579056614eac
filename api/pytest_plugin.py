"""pytest: a table from operator to kernel, as generated tests. Loading the plugin imports nothing heavy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opsem", "checks of kernels")
    group.addoption("--opsem-effort", choices=["quick", "standard", "thorough"], help="the effort of every check")
    group.addoption("--opsem-seed", type=int, metavar="N", help="the seed of every check")


def kernel_tests(
    table: Mapping[Any, Any],
    dtypes: Sequence[Any] | None = None,
    known_failures: Mapping[Any, str] | None = None,
    **options: Any,
) -> Callable[..., None]:
    """One test for each operator and each dtype that it takes. Assign the result to a name that starts with `test`.

    A key is an operator, a built-in one's name, or a PyTorch function or module. A value is a kernel, or a kernel and a
    dict of its own options for `check`, among which a reference needs `example`. Without `dtypes` there is float32, or
    the example's dtype. `known_failures` gives the reason for a key, or for a (key, dtype) pair: such a test is
    expected to fail, and is reported once it passes.
    """
    from opsem import check, ops
    from opsem.differential import UsageError
    from opsem.differential.reporting.snippets import name_of as function_name
    from opsem.differential.settings import settings_from
    from opsem.reference.dtypes import accepted_dtypes
    from opsem.spec import Operator

    def name_of(key: Any) -> Any:
        if type(key) is tuple:
            return name_of(key[0]), settings_from({"dtypes": key[1]}).dtypes[0]
        return key if isinstance(key, str) else key.name if isinstance(key, Operator) else key

    def dtypes_for(op: Any, given: Mapping[str, Any]) -> Sequence[str | None]:
        """A reference is not run until its test is, so that collecting stays quick."""
        settings = settings_from({name: value for name, value in given.items() if name not in ("example", "also")})
        if isinstance(op, Operator):
            return [name for name in settings.dtypes if name in accepted_dtypes(op.trace())] or settings.dtypes
        if "example" not in given:
            raise UsageError(f'{function_name(op)} needs an example, as in (kernel, {{"example": (x, weight)}})')
        return settings.dtypes if "dtypes" in given else [None]

    reasons = {name_of(key): reason for key, reason in (known_failures or {}).items()}
    tests, names = [], set()
    for key, entry in table.items():
        op = getattr(ops, key) if isinstance(key, str) else key
        kernel, own = entry if isinstance(entry, tuple) else (entry, {})
        given = {**({"dtypes": dtypes} if dtypes else {}), **options, **own}
        name, label = name_of(op), op.name if isinstance(op, Operator) else function_name(op)
        for dtype in dtypes_for(op, given if isinstance(op, Operator) else {"library": "torch", **given}):
            names |= {name, (name, dtype)}
            reason = reasons.get((name, dtype), reasons.get(name))
            marks = [] if reason is None else [pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)]
            chosen = {**given, **({"dtypes": [dtype]} if dtype else {}), **({"save": None} if marks else {})}
            tests.append(pytest.param((op, kernel, chosen), marks=marks, id=f"{label}-{dtype}" if dtype else label))
    if strays := reasons.keys() - names:
        raise UsageError(f"known_failures: {strays.pop()} is not among the tests")

    @pytest.mark.parametrize("kernel_check", tests)
    def test_kernel(kernel_check: Any, request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        op, kernel, chosen = kernel_check
        flags = {name: request.config.getoption(f"opsem_{name}", None) for name in ("effort", "seed")}
        print(check(op, kernel, **{**chosen, **{name: flag for name, flag in flags.items() if flag is not None}}))

    made: Callable[..., None] = test_kernel
    return made


def kernel_proofs(table: Mapping[Callable[..., Any], Any], **options: Any) -> Callable[..., None]:
    """One test for each launcher of Triton kernels, which passes if `verify` proves it. See `kernel_tests`.

    A key is a launcher. A value is a dict of its `reference`, its `example` and its own options for `verify`.
    """
    tests = [pytest.param((kernel, own), id=getattr(kernel, "__name__", None)) for kernel, own in table.items()]

    @pytest.mark.parametrize("kernel_proof", tests)
    def test_proof(kernel_proof: Any, request: pytest.FixtureRequest) -> None:
        from opsem import verify

        __tracebackhide__ = True
        kernel, own = kernel_proof
        chosen = {**options, **own}
        if effort := request.config.getoption("opsem_effort", None):
            chosen["effort"] = effort
        print(verify(chosen.pop("reference", None), kernel, **chosen))

    made: Callable[..., None] = test_proof
    return made
