"""Random operators, gradients and theorems. Many are meant to be right, and many are then spoilt in one place.

Nothing relies on which is which: `oracle` judges each.
"""

import random
import re
from dataclasses import dataclass, replace

from fuzzing.formulas import SIZES, ZERO, Writer

PARAMETERS = {
    "x": "Tensor",
    "m": "Mask",
    "p": "Indices",
    "row": "Row",
    "c": "Real",
    "a": "Int",
    "b": "Nat",
    "g": "Callable[[Real], Real]",
}
_HEADER = (
    "from collections.abc import Callable\nfrom math import inf\nfrom opsem import ops\nfrom opsem.spec import *\n"
)
_CHANGES = [
    *[(" + ", " - "), (" - ", " + "), (" * ", " + "), (" / ", " * "), (" // ", " % "), (" % ", " // ")],
    *[(" < ", " <= "), (" <= ", " < "), (" > ", " >= "), (" >= ", " > "), (" == ", " <= "), (" & ", " | ")],
    *[(" - 1)", ")"), (" + 1)", ")"), ("1.0", "2.0"), ("0.0", "1.0"), ("-inf", "-100.0"), ("-inf", "inf")],
    *[("maximum", "minimum"), ("sum_over", "product_over"), ("sin", "cos"), ("for_all", "exists"), ("m[", "~m[")],
]


@dataclass(frozen=True)
class Claim:
    kind: str
    """"operator", "gradient" or "theorem"."""
    rank: int | None
    requirements: tuple[str, ...]
    body: str
    gradient: str | None = None
    """None for the one that opsem derives."""

    @property
    def parameters(self) -> list[str]:
        words = set(re.findall(r"\w+", " ".join([*self.requirements, self.body, self.gradient or ""])))
        return [name for name in PARAMETERS if name in words or name == "x"]

    @property
    def source(self) -> str:
        """A module in which `claim` is the thing to prove."""
        listed = ", ".join(f"{name}: {PARAMETERS[name]}" for name in self.parameters)
        sizes = [f"({', '.join(SIZES[: self.rank])},) = x.dims({self.rank})"] if self.rank else []
        needs = [f"{name}.shape == x.shape" for name in "mp" if name in self.parameters] + [*self.requirements]
        lines = [*sizes, *[f"require({need})" for need in needs], f"return {self.body}"]
        if self.kind != "gradient":
            return _HEADER + _function(self.kind, f"claim({listed})", lines)
        forward = _HEADER + _function("operator", f"forward({listed})", lines)
        if self.gradient is None:
            return f"{forward}\nclaim = forward.gradient\n"
        lines = [*sizes, f"return {self.gradient}"]
        return forward + _function("gradient(forward)", f"claim(dy: Tensor, {listed})", lines)


def _function(decorator: str, signature: str, lines: list[str]) -> str:
    return f"\n@{decorator}\ndef {signature}:\n" + "".join(f"    {line}\n" for line in lines)


def _changed(draw: random.Random, text: str) -> str:
    places = [(found.start(), old, new) for old, new in _CHANGES for found in re.finditer(re.escape(old), text)]
    if not places:
        return text
    start, old, new = draw.choice(places)
    return text[:start] + new + text[start + len(old) :]


def _requirements(w: Writer) -> tuple[str, ...]:
    makers = [
        lambda: "x.shape >= 1",
        lambda: f"for_all(x.shape, lambda i: x[i] {w.draw.choice(['> 0', '>= 0', '!= 0', '> 100'])})",
        lambda: w.draw.choice(["c > 0", "b >= 1", "a != 0", "a / b >= 1", "1 / c > 0", "log(c) < 1"]),
        lambda: w.truth(w.top, 1),
    ]
    return tuple(w.one_of(*makers) for _ in range(w.draw.choice([0, 0, 1, 1, 2])))


def _operator(w: Writer) -> Claim:
    """Its reads are steered by integers, masks and reals."""
    scope = w.at_index(w.top, "i")
    k, test = w.integer(scope, 2), w.truth(scope, 1)
    divisor = w.draw.choice(["b", "a", "n", w.integer(scope, 1)])
    entry = w.one_of(
        lambda: w.real(scope, 3).value,
        lambda: f"where((0 <= {k}) & ({k} < n), x[({k},)], 0.0)",
        lambda: f"where({test}, x[({k} % n,)], where(~{test}, 0.0, x[(n,)]))",
        lambda: f"where(abs(n / {divisor}) >= 1, x[(i[0] // abs({divisor}),)], 0.0)",
        lambda: f"where({w.real(scope, 2).value} {w.draw.choice(['< inf', '>= -inf', '* 0.0 == 0.0'])}, 0.0, x[(n,)])",
    )
    body = f"tensor(x.shape, lambda i: {entry})"
    return Claim("operator", 1, _requirements(w), _changed(w.draw, body) if w.draw.random() < 0.5 else body)


def _gradient(w: Writer) -> Claim:
    found = w.real(w.at_index(w.top, "i"), w.draw.choice([1, 2, 2, 3]))
    while "x[" not in found.value:
        found = w.real(w.at_index(w.top, "i"), 2)
    right = f"sum_over(x.shape, lambda i: dy[i] * {found.slope})"
    claim = Claim("gradient", w.rank, _requirements(w), f"tensor(x.shape, lambda i: {found.value})")
    # The tests on numbers do not reach the last three places, so only a sound proof keeps those from passing.
    rare = ["x[j] == 0", "~m[j]", w.truth(w.at_index(w.top, "j"), 1), "x[j] * x[j] > 10000", "x[j] * 8 == 1", "b == 6"]
    entry = w.one_of(
        lambda: None,
        lambda: right,
        lambda: right,
        lambda: _changed(w.draw, right),
        lambda: w.draw.choice([ZERO, "dy[j]", f"{right} * (1 + 2**-24)"]),
        lambda: f"where({w.draw.choice(rare)}, 42.0, {right})",
    )
    return replace(claim, gradient=entry and f"tensor(x.shape, lambda j: {entry})")


def _law_of_reals(w: Writer) -> tuple[str, ...]:
    """A conclusion, and the hypotheses that it needs."""
    scope = w.at_index(w.top, "i")
    u, v, test = w.real(scope, w.draw.choice([0, 1, 2])).value, w.real(scope, 1).value, w.truth(scope, 0)
    law, *needs = w.draw.choice(
        [
            (f"{u} * {v} / {v} == {u}", f"{v} != 0"),
            (f"log(exp({u}) * {v}) == {u} + log({v})", f"{v} > 0"),
            (f"sqrt({u} * {u}) == abs({u})",),
            (f"sqrt({u}) * sqrt({u}) == {u}", f"{u} >= 0"),
            (f"{u} * 2**-24 * 2**24 == {u}",),
            (f"{u} * 0.1 * 10.0 >= {u}",),
            (f"{u} - {u} == 0.0",),
            (f"{u} * 0.0 <= 0.0",),
            (f"({u} < {v}) | ({u} >= {v})",),
            (f"exp(where({test}, {u}, -inf)) == where({test}, exp({u}), 0.0)",),
            (f"maximum({u}, -inf) == {u}",),
            (f"finite_or_zero({u}) == {u}",),
            (f"{u} < inf",),
            (f"sin({u} + {v}) == sin({u}) * cos({v}) + cos({u}) * sin({v})",),
            (f"cos({u} - {v}) * cos({u} - {v}) + sin({v} - {u}) * sin({v} - {u}) == 1.0",),
            (f"cast({u}, 'int32') <= {u}", f"{u} >= 0"),
            (f"g(log(exp({u}))) == g({u})",),
            (w.truth(scope, 2),),
        ]
    )
    return tuple(f"for_all(x.shape, lambda i: {part})" for part in (law, *needs))


def _law_of_reductions(w: Writer) -> tuple[str, ...]:
    size, k, inner = w.counted(w.top)
    terms = [w.real(inner, w.draw.choice([0, 0, 1, 2])).value for _ in range(2)]

    def at(position: str, which: int = 0) -> str:
        return re.sub(rf"\b{k}\b", f"({position})", terms[which])

    def over(word: str, term: str, domain: str = size) -> str:
        return f"{word}({domain}, lambda t: {term})"

    u, v, block = at("t"), at("t", 1), w.draw.choice(["2", "(b + 1)"])
    total, top = over("sum_over", u), over("max_over", u)
    lanes = f"sum_over({block}, lambda q: where(t * {block} + q < {size}, {at(f't * {block} + q')}, 0.0))"
    blocks, new_top = f"({size} + {block} - 1) // {block}", f"maximum(s[0], {u})"
    online = f"[{new_top}, s[1] * exp(s[0] - {new_top}) + exp({u} - {new_top}) * {v}]"
    start, natural, filled = w.draw.choice(["-inf", "c"]), f"{size} >= 0", f"{size} >= 1"
    loop = f"recurse({size}, [{start}, 0.0], lambda t, s: {online})"
    return w.draw.choice(
        [
            (f"{over('sum_over', f'{u} * c + {v}')} == c * {total} + {over('sum_over', v)}",),
            (f"{total} == {over('sum_over', at(f'{size} - 1 - t'))}",),
            (f"{over('sum_over', f'{u} / {total}')} == 1.0", f"{total} != 0"),
            (f"{over('sum_over', f'exp({u}) / ' + over('sum_over', f'exp({u})'))} == 1.0", filled),
            (f"{over('sum_over', 'c')} == {size} * c", natural),
            (f"{over('sum_over', f'{u} * {u}')} + 0.1 > 0.0",),
            (f"{over('product_over', f'exp({u})')} == exp({total})",),
            (over("for_all", f"{u} <= {top}"),),
            (f"recurse({size}, c, lambda t, s: s + {u}) == c + {total}", natural),
            (f"recurse({size}, {start}, lambda t, s: maximum(s, {u})) == maximum({start}, {top})", filled),
            (f"recurse({size}, 0.0, lambda t, s: s + ({u} - s) / (t + 1)) * {size} == {total}", filled),
            (f"{loop}[1] * exp({loop}[0]) == {over('sum_over', f'exp({u}) * {v}')}", filled),
            (f"{over('sum_over', lanes, blocks)} == {total}", natural),
            (f"tanh(recurse({blocks}, 0.0, lambda t, s: s + {lanes})) == tanh({total})", natural),
        ]
    )


def _law_of_integers(w: Writer) -> tuple[str, ...]:
    u, v, d, e = (w.integer(w.top, w.draw.choice([0, 0, 1])) for _ in range(4))
    sizes = f"{d} >= 1", f"{e} >= 1"
    return w.draw.choice(
        [
            (f"{u} // {d} // {e} == {u} // ({d} * {e})", *sizes),
            (f"{u} % ({d} * {e}) // {d} == {u} // {d} % {e}", *sizes),
            (f"({u} * {d} + {v}) // {d} == {u}", f"{v} >= 0", f"{v} < {d}"),
            (f"({u} * {e}) % ({d} * {e}) == {u} % {d} * {e}", *sizes),
            (f"{u} // {d} * {d} == {u}", sizes[0], f"{u} % {d} == 0"),
            (f"{u} / {d} * {d} == {u}", f"{d} != 0"),
            (f"cast({u}, 'int8') == {u}", f"abs({u}) <= 127"),
            (f"product_over({u}, lambda t: c) == 1.0", f"{u} <= 0"),
        ]
    )


def _theorem(w: Writer) -> Claim:
    parts = list(w.draw.choice([_law_of_reals, _law_of_reductions, _law_of_reductions, _law_of_integers])(w))
    which, luck = w.draw.randrange(len(parts)), w.draw.random()
    if luck < 0.35:
        parts[which] = _changed(w.draw, parts[which])
    elif luck < 0.5 and which:
        del parts[which]
    elif luck < 0.6:
        parts[0] = f"(c * 8 != 1) & ({parts[0]}) | (b != 6) & ({parts[0]})"  # false where no test looks
    return Claim("theorem", w.rank, (*parts[1:], *_requirements(w)[:1]), parts[0])


def claim_of(seed: int) -> Claim:
    draw = random.Random(seed)
    make = draw.choice([_operator, _gradient, _gradient, _gradient, _theorem, _theorem, _theorem])
    rank = 1 if make is _operator else draw.choice([1, 1, 1, 2, None])
    return make(Writer(draw, rank, forgets=draw.random() < 0.15))
