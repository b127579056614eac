"""Bitwise operations on integers mean what Python's do, in every reading of a term."""

import numpy as np
import pytest

import opsem
from opsem.spec import Bool, Indices, Int, Nat, operator, require, tensor, theorem


def mixed(a, b):
    return (a & b) + 3 * (a | b) + 7 * (a ^ b) + (a & 0b1101100) + (b | -6) + (5 ^ a) + ~a + (a >> 2) + (b << (a & 3))


@operator
def all_mixed(x: Indices, y: Indices) -> Indices:
    require(x.shape == y.shape)
    return tensor(x.shape, lambda i: mixed(x[i], y[i]))


X, Y = np.random.default_rng(0).integers(-(2**40), 2**40, (2, 200)) >> np.arange(200) % 40


def test_the_reference():
    assert opsem.evaluate(all_mixed, X, Y).tolist() == [*map(mixed, X.tolist(), Y.tolist(), strict=True)]


def test_a_compiled_kernel():
    pytest.importorskip("numba")
    assert opsem.compile(all_mixed).why_not(X, Y) is None
    assert (opsem.compile(all_mixed)(X, Y) == mixed(X, Y)).all()


@theorem
def a_swizzle_stays_in_its_row_and_undoes_itself(row: Nat, column: Nat) -> Bool:
    require(column < 8)
    swizzled = column ^ (row & 7)
    return (0 <= swizzled) & (swizzled < 8) & (swizzled ^ (row & 7) == column)


@theorem
def nibbles_come_back(low: Nat, high: Nat) -> Bool:
    require((low < 16) & (high < 16))
    byte = low | high << 4
    return (byte & 15 == low) & (byte >> 4 == high)


@theorem
def xor_is_addition(a: Int, b: Int) -> Bool:
    return a ^ b == a + b


@theorem
def high_bits_are_never_shared(a: Nat, b: Nat) -> Bool:
    return a & b < 64


def test_claims():
    assert opsem.prove(a_swizzle_stays_in_its_row_and_undoes_itself)
    assert opsem.prove(nibbles_come_back)
    assert opsem.prove(xor_is_addition, raise_exception=False).status == "refuted"
    assert opsem.prove(high_bits_are_never_shared, effort="quick", raise_exception=False).status != "proved"


def test_what_z3_is_told_holds_of_python():
    z3 = pytest.importorskip("z3")
    from opsem.proofs.core.smt import Script, Solver
    from opsem.spec import Expr
    from opsem.spec.simplify import simplify
    from opsem.spec.sorts import INT
    from opsem.spec.terms import variable

    a, b = Expr(variable("a", INT)), Expr(variable("b", INT))
    for x, y in [*zip(X[::4].tolist(), Y[::4].tolist(), strict=True), (-1, -1), (-64, -64), (-1, 64), (-65, -129)]:
        claims = [simplify(claim.term) for claim in (a == x, b == y, a & b == x & y)]
        assert Solver(Script(claims, linear=True), 10**6).check() == z3.sat
