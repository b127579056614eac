"""A domain in plain words, for a report."""

import itertools
import string
from collections.abc import Iterator, Mapping

from opsem.differential.probing.description import Description
from opsem.differential.probing.probes import RAGGED, Among, Axis, Formula
from opsem.differential.probing.relations import POWERS
from opsem.spec import Expr
from opsem.spec.expr import lift
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INT
from opsem.spec.terms import variable


class Wording:
    """Sizes that have to agree have one letter."""

    def __init__(self, domain: Description, taken: Mapping[str, object]) -> None:
        self.domain = domain
        spare = itertools.chain(string.ascii_letters, map("n{}".format, itertools.count()))
        letters = (letter for letter in spare if letter not in taken)
        self.free = [axis for axis, least in domain.least.items() if least != domain.most.get(axis)]
        self.free.sort(key=[*domain.leader].index)
        leads = {axis: Expr(variable(axis.name if axis.position is None else next(letters), INT)) for axis in self.free}
        self.sizes = {axis: leads.get(lead, domain.example[axis]) for axis, lead in domain.leader.items()}

    def _text(self, formula: Formula, more: int = 0) -> str:
        found = formula.at(self.sizes)
        return str(simplify(lift(found + more if more else found)))

    def shape(self, name: str) -> str:
        domain = self.domain
        sizes = [str(self.sizes[Axis(name, k)]) for k in range(domain.ranks[name])]
        for axis, other in domain.broadcasts.items():
            if axis.name == name and axis.position is not None:
                sizes[axis.position] = f"1 or {self.sizes[other]}"
        if name in domain.structures and domain.structures[name].kind == "offsets":
            sizes[0] += " + 1"
        if name in domain.batched:
            sizes[0] += "..."
        return f"{name}[{', '.join(sizes)}]"

    def claims(self) -> Iterator[str]:
        listed = [
            each.axes[0]
            for each in self.domain.relations
            if isinstance(each.function, Among) and each.function is not POWERS
        ]
        for axis in [axis for axis in self.free if axis not in listed]:
            if self.domain.least[axis] > 1:
                yield f"{self.sizes[axis]} >= {self.domain.least[axis]}"
            if axis in self.domain.most:
                yield f"{self.sizes[axis]} <= {self.domain.most[axis]}"
        for relation in self.domain.relations:
            if isinstance(among := relation.function, Among):
                yield f"{self.sizes[relation.axes[0]]} " + (
                    "a power of two" if among is POWERS else f"in {among.sizes}"
                )
            else:
                yield self._text(relation)

    def varied(self) -> Iterator[str]:
        domain = self.domain
        if domain.batch:
            ranks = [domain.ranks[domain.batch.name] - 1 + count for count in domain.batch_ranks]
            yield f"the rank of {domain.batch.name}, from {min(ranks)} to {max(ranks)}"
        if empty := [str(self.sizes[axis]) for axis in self.free if domain.least[axis] == 0]:
            yield f"{', '.join(empty)}, down to 0"
        yield from (f"{name}: {self._structure(name)}" for name in domain.structures)
        for name, (low, high) in domain.ranges.items():
            start = "up" if low is None else f"from {low:g}"
            yield f"{name}: only {start} " + ("up" if high is None else f"to {high:g}")
        yield from (f"{name}: in ascending order" for name in domain.ascending)

    def _structure(self, name: str) -> str:
        structure = self.domain.structures[name]
        kind, follows = structure.kind, structure.follows
        if kind == "longest":
            return f"the longest in {follows}"
        longer = f", no shorter than those of {follows}" if structure.is_longer else f", as in {follows}"
        if kind in RAGGED:
            empty = "some of them empty" if self.domain.has_empty else "none of them empty"
            text = f"the {kind} of sequences that add up to {self.sizes[Axis(name)]}, {empty}"
        elif kind == "indices" and structure.most and not structure.least:
            text = {"all": "distinct slots", "rows": "indices, distinct in each row,"}.get(structure.distinct, kind)
            text = "sorted " * structure.is_sorted + f"{text} below {self._text(structure.most, 1)}"
            text += f", or {structure.sentinel}" * (structure.sentinel is not None and not structure.is_sorted)
        else:
            ends = zip(("from", "to"), (structure.least, structure.most), strict=True)
            text = " ".join([kind, *[f"{word} {self._text(end)}" for word, end in ends if end]])
        return text + longer * bool(follows)

    def fixed(self) -> Iterator[str]:
        domain = self.domain
        axes = [axis for axis in domain.least if axis not in self.free and axis not in domain.broadcasts]
        yield from (f"{axis} = {domain.example[axis]}" for axis in axes)
        if not domain.batch:
            yield "the ranks"
        if domain.kept:
            yield f"the values of {', '.join(domain.kept)}, whose meaning was not found: name it in requires="
