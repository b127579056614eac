"""A ranked term with a call of a `Simulation` round each operation.

A call goes round the factors of a sum of products and inside its guards, so that the evaluator finds the same patterns.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

from opsem.reference.bounds import forms
from opsem.reference.bounds.simulation import Simulation
from opsem.reference.bounds.units import FUNCTIONS
from opsem.spec.simplify import op
from opsem.spec.sorts import INT, REAL, function_of
from opsem.spec.terms import ONE, Kind, Term, bind, const, make, node, substitute, subterms, variable, with_args

_ROLES = (
    *("constant", "step", "stored", "addend", "adjoint", "factor", "argument", "function", "logistic"),
    *("summand", "total", "running", "mass", "truncated", "ranked"),
)
"""The methods of a simulation."""
_NAMES = (*FUNCTIONS,)
"""A term has no strings, so it gives a function by its place here."""

PARAMETERS = (*[variable(role, function_of(REAL, REAL)) for role in _ROLES], variable("longest", INT))
"""The variables that a perturbed term has beside its own. The last stands in for a count that varies."""


def arguments(simulation: Simulation, longest: int) -> list[Any]:
    """The values of `PARAMETERS`."""

    def by_name(method: Callable[[Any, str], Any]) -> Callable[[Any, int], Any]:
        return lambda x, place: method(x, _NAMES[place])

    methods = {role: getattr(simulation, role) for role in _ROLES}
    methods |= {role: by_name(methods[role]) for role in ("argument", "function")}
    return [*methods.values(), longest]


def _as(role: str, value: Term, *details: Term) -> Term:
    """Signs, choices and constants stay outside, where the evaluator looks for them."""
    if value.kind is Kind.NEG:
        return node(Kind.NEG, _as(role, value.args[0], *details))
    if value.kind is Kind.WHERE and any(branch.kind is Kind.CONST for branch in value.args[1:]):
        return node(Kind.WHERE, value.args[0], *[_as(role, branch, *details) for branch in value.args[1:]])
    if value.kind is Kind.CONST and (role != "constant" or value.payload == 0 or not math.isfinite(value.payload)):
        return value
    return make(Kind.APPLY, REAL, (PARAMETERS[_ROLES.index(role)], value, *details))


def _rivals(term: Term) -> tuple[Term, Term] | None:
    """For an order between the values of one formula at two places, as in a ranking: those places."""
    if term.kind not in (Kind.LT, Kind.LE) or term.args[0].sort is not REAL:
        return None
    a, b = term.args
    own, other = a.free - b.free, b.free - a.free
    if len(own) != 1 or len(other) != 1:
        return None
    (here,), (there,) = own, other
    is_one_formula = here.sort is there.sort is INT and substitute(a, {here: there}) is b
    return (here, there) if is_one_formula else None


def ranks_rounded_values(terms: Iterable[Term]) -> bool:
    """Of perturbed terms."""
    return any(PARAMETERS[_ROLES.index("ranked")] in term.free for term in terms)


@lru_cache(maxsize=1 << 12)
def perturbed(result: Term, finer: frozenset[Term], cotangents: frozenset[Term]) -> Term:
    """`finer` has the tensors with more digits than the format that the kernel computes in."""
    return _Perturber(result, finer, cotangents).visit(result)


class _Perturber:
    def __init__(self, result: Term, finer: frozenset[Term], cotangents: frozenset[Term]) -> None:
        self.finer, self.cotangents = finer, cotangents
        self.has_logistic = any(map(forms.is_logistic, subterms([result])))
        self.visit = cache(self._visit)

    def _visit(self, term: Term) -> Term:
        kind = term.kind
        if term.sort is REAL and kind is Kind.SUM:
            return self._sum(term)
        args = tuple([self.visit(arg) for arg in term.args])
        if kind is Kind.CAST and term.sort is INT and args[0].sort is REAL:
            return with_args(term, (_as("truncated", args[0]),))
        if args != term.args and (places := _rivals(term)):
            return node(kind, *[_as("ranked", arg, place) for arg, place in zip(args, places, strict=True)])
        if term.sort is not REAL:
            return with_args(term, args)
        if kind in (Kind.CONST, Kind.VAR) or (kind is Kind.CAST and term.payload is None):
            return _as("constant", with_args(term, args))
        if kind is Kind.ADD:
            role = "addend" if self.cotangents.isdisjoint(term.free) else "adjoint"
            return _as("step", node(kind, *[_as(role, arg, const(k)) for k, arg in enumerate(args)]))
        if kind in (Kind.MUL, Kind.DIV):
            return _as("step", node(kind, *[_as("factor", arg) for arg in args]))
        if kind is Kind.PRODUCT:
            return node(kind, args[0], bind(args[1].variables, _as("step", args[1].body)))
        if kind is Kind.MATH and term.payload in FUNCTIONS:
            name = const(_NAMES.index(term.payload))
            value = _as("function", with_args(term, (_as("argument", args[0], name),)), name)
            return _as("logistic", value) if self.has_logistic and forms.is_exp(term) else value
        if kind is Kind.READ and term.args[0] in self.finer:
            return _as("stored", with_args(term, args))
        return with_args(term, args)

    def _sum(self, whole: Term) -> Term:
        domains, core = [], whole
        own: set[Term] = set()
        while core.kind is Kind.SUM or (core.kind is Kind.WHERE and core.args[2] is const(0.0)):
            if core.kind is Kind.SUM:
                domains.append(core.args[0])
                own.update(core.args[1].variables)
            core = core.args[1].body if core.kind is Kind.SUM else core.args[1]
        count = op(Kind.MUL, ONE, *[PARAMETERS[-1] if domain.level else domain for domain in domains])
        is_product = any(part.kind is Kind.MUL for part in forms.parts_of(core, Kind.ADD))
        is_rounded = const(is_product or len(domains) > 1)  # axis by axis, each partial sum may be rounded

        def inside(term: Term) -> Term:
            if term.kind is Kind.SUM:
                return node(Kind.SUM, self.visit(term.args[0]), bind(term.args[1].variables, inside(term.args[1].body)))
            if term.kind is Kind.WHERE:
                return node(Kind.WHERE, self.visit(term.args[0]), *map(inside, term.args[1:]))
            if term.kind is Kind.NEG or (term.kind is Kind.ADD and is_product):
                return node(term.kind, *map(inside, term.args))
            if term.kind is not Kind.MUL:
                return _as("summand", self.visit(term), count, is_rounded)
            factors = [_as("factor", self.visit(factor)) for factor in term.args]
            return node(Kind.MUL, *[_as("summand", factor, count, is_rounded) for factor in factors])

        total = _as("total", inside(whole), count, const(is_product))
        if domains[0].level:
            total = _as("running", total, count)
        if not forms.is_exp(opened := forms.opened(core)):
            return total
        peaks = [part for part in forms.parts_of(opened.args[0], Kind.ADD) if forms.is_peak(part)]
        return _as("mass", total, next((self.visit(peak) for peak in peaks if own.isdisjoint(peak.free)), const(0.0)))
