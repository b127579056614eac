"""Whether rounding, or a kink, could change a boolean, an integer or an index. The answer is a term too."""

from collections.abc import Callable

from opsem.reference.bounds.forms import is_peak, opened
from opsem.reference.bounds.terms import NONE, less, magnitude, minus, plus, times
from opsem.spec.simplify import call, op
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, FOLDS, ONE, ZERO, Kind, Term, bind, make, node, variable


class Instability:
    def __init__(self, error: Callable[[Term], Term], at_kinks: bool, parameters: frozenset[Term]) -> None:
        """`error` gives the bound of a real. With `at_kinks`, an exact tie is in doubt as well."""
        self.error, self.at_kinks, self.parameters = error, at_kinks, parameters
        self._known: dict[Term, Term] = {}

    def __call__(self, term: Term) -> Term:
        if term not in self._known:
            self._known[term] = self._is_unstable(opened(term))
        return self._known[term]

    def _is_unstable(self, term: Term) -> Term:
        kind, args = term.kind, term.args
        if kind in (Kind.SHAPE, Kind.LEN) or not args:
            return FALSE
        if args[0].sort is REAL and NONE in args and not self.parameters.isdisjoint(args):
            return FALSE  # the sign of a parameter switches a feature on or off
        if args[0].sort is REAL:
            return self._close(term, *args)
        if kind is Kind.WHERE:
            return op(Kind.OR, self(args[0]), op(kind, args[0], self(args[1]), self(args[2])))
        if kind in FOLDS:
            inside = self(args[1].body)
            sure = node(Kind.ALL, args[0], bind(args[1].variables, op(Kind.NOT, inside)))
            return op(Kind.OR, self(args[0]), FALSE if inside is FALSE else op(Kind.NOT, sure))
        any_part = op(Kind.OR, FALSE, *[self(arg) for arg in args if not arg.sort.is_function])
        if kind in (Kind.AND, Kind.OR) and any_part is not FALSE:
            # One part that surely settles the whole leaves no doubt.
            open_ = [op(Kind.OR, arg if kind is Kind.AND else op(Kind.NOT, arg), self(arg)) for arg in args]
            return op(Kind.AND, *open_, any_part)
        return any_part

    def _close(self, term: Term, a: Term, b: Term = NONE) -> Term:
        """For a comparison of reals, or a real that is cast to an integer."""
        slack = plus(self.error(a), self.error(b))
        if slack is NONE and (not self.at_kinks or term.kind is Kind.CAST):
            return FALSE
        if term.kind is Kind.CAST:
            ends = [make(Kind.CAST, INT, (end,), term.payload) for end in (minus(a, slack), plus(a, slack))]
            return op(Kind.NOT, op(Kind.AND, node(Kind.LE, NONE, slack), node(Kind.EQ, *ends)))
        if a is b:  # a test for NaN, which only an overflow could change
            return op(Kind.NOT, node(Kind.LE, NONE, slack))
        close = op(Kind.NOT, less(slack, magnitude(minus(a, b))))
        peak = next((side for side in (b, a) if is_peak(side)), None)
        if peak is None:
            return close
        # The greatest value surely equals the maximum, unless another comes close.
        floor, folds, body = minus(peak, times(2, self.error(peak))), [], opened(peak)
        axes = []
        while body.kind is Kind.MAX:
            axes.append(variable("k", INT))
            folds.append(body.args[0])
            body = call(body.args[1], axes[-1])
        rivals = op(Kind.WHERE, less(body, floor), ZERO, ONE)
        for axis, domain in zip(reversed(axes), reversed(folds), strict=True):
            rivals = node(Kind.SUM, domain, bind([axis], rivals))
        return op(Kind.AND, close, op(Kind.OR, less(ONE, rivals), op(Kind.NOT, node(Kind.EQ, a, b))))
