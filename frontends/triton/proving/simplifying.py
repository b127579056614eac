"""A claim about values made plainer before the prover gets it. Each step rests on a theorem of its own."""

import math
from collections.abc import Iterator, Sequence

from opsem.frontends.triton.proving.proving import BRIEF, USUAL, Prover
from opsem.frontends.triton.proving.symbols import applied, at_least, below, function_named, symbol, total
from opsem.proofs.core.facts import equal
from opsem.proofs.core.infinities import has_infinity
from opsem.spec.simplify import build, call, inside, op
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, FOLDS, ONE, TRUE, ZERO, Kind, Term, bind, conjuncts, const, contains, with_args

_LOWEST, _HIGHEST = const(-math.inf), const(math.inf)


def tidied(whole: Term, known: Sequence[Term], prover: Prover) -> Term:
    """Without the tests and remainders of integers that the ranges and guards round them decide."""
    done: dict[tuple[Term, tuple[Term, ...]], Term] = {}

    def visit(term: Term, facts: tuple[Term, ...], depth: int) -> Term:
        if term.args and (term, facts) not in done:
            new = rebuilt(term, facts, depth)
            shown = (other for other in _plainer(new) if prover.shows_in_general(facts, equal(new, other), BRIEF))
            done[term, facts] = next(shown, new)
        return done.get((term, facts), term)

    def rebuilt(term: Term, facts: tuple[Term, ...], depth: int) -> Term:
        kind, args = term.kind, term.args
        if kind is Kind.WHERE:
            test = visit(args[0], facts, depth)
            guards = (test, op(Kind.NOT, test)) if not _has_reals(test) else (TRUE, TRUE)
            return op(
                kind,
                test,
                *[visit(arg, conjuncts(*facts, guard), depth) for arg, guard in zip(args[1:], guards, strict=True)],
            )
        if kind in (*FOLDS, Kind.RECURSE) and args[0].sort is INT and term.sort.is_scalar:
            outer = [visit(arg, facts, depth) for arg in args[:-1]]
            variables = [symbol(f"bound {depth}.{k}", own.sort) for k, own in enumerate(args[-1].variables)]
            inner = conjuncts(*facts, inside(variables[0], outer[0]))
            # A loop's state is named apart, but only the number of its turn is known.
            return op(kind, *outer, bind(variables, visit(call(args[-1], *variables), inner, depth + 1), build))
        if any(arg.kind is Kind.LAMBDA for arg in args):
            return term
        return with_args(term, tuple(visit(arg, facts, depth) for arg in args), build)

    return visit(whole, tuple(known), 0)


def _has_reals(term: Term) -> bool:
    return term.sort is REAL or any(map(_has_reals, term.args))


def _plainer(part: Term) -> Iterator[Term]:
    if part.sort is REAL or contains(part, Kind.LAMBDA) or _has_reals(part):
        return
    if part.kind is Kind.MOD:
        yield part.args[0]
    elif part.kind in (Kind.EQ, Kind.LT, Kind.LE) and part.args[0].sort is INT:
        yield from (TRUE, FALSE)
    elif part.kind is Kind.WHERE and part.sort is INT:
        yield from part.args[:0:-1]


def with_any_maxima(claim: Term, facts: Sequence[Term], prover: Prover) -> Term:
    """With an unknown real for each finite maximum. One that only keeps `exp` in range cancels, whatever it is."""
    unknowns: dict[Term, Term | None] = {}
    done: dict[Term, Term] = {}
    turn = symbol("any turn")

    def unknown_for(value: Term, count: int) -> Term | None:
        if value not in unknowns:
            is_finite = op(Kind.AND, below(_LOWEST, value), below(value, _HIGHEST))
            is_shown = not has_infinity(value) or prover.shows_in_general(
                [*facts, at_least(turn, ONE)], is_finite, 3 * USUAL
            )
            unknowns[value] = function_named(f"maximum {len(unknowns)}", REAL, count) if is_shown else None
        return unknowns[value]

    def running(loop: Term) -> Term | None:
        """A function of the number of turns, from 1."""
        is_running = loop.kind is Kind.RECURSE and loop.args[2].body.payload == "maximum"
        if not is_running or loop.sort is not REAL or loop.args[1].level or loop.args[2].level:
            return None
        return unknown_for(op(Kind.RECURSE, turn, *loop.args[1:]), 1)

    def visit(term: Term) -> Term:
        if term.args and term not in done:
            done[term] = replaced(term) or with_args(term, tuple(map(visit, term.args)), build)
        return done.get(term, term)

    def replaced(term: Term) -> Term | None:
        if term.kind is Kind.MAX and term.sort is REAL and not term.level:
            return unknown_for(term, 0)
        if function := running(term):
            count = visit(term.args[0])
            return op(Kind.WHERE, at_least(ZERO, count), visit(term.args[1]), applied(function, [count]))
        for loop in term.args if term.payload == "maximum" else ():
            # The step of a turn that a binder counts, which is not negative, gives the state after it.
            is_step = (
                loop.kind is Kind.RECURSE
                and loop.args[0].kind is Kind.BOUND
                and term is call(loop.args[2], loop.args[0], loop)
            )
            if is_step and (function := running(loop)):
                return applied(function, [total([loop.args[0], ONE])])
        return None

    return visit(claim)
