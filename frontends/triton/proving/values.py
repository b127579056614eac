"""The goal `value` on one path: each element that the launcher leaves is the reference's, over the reals."""

from collections.abc import Mapping

from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.proving.domain import CallDomain, shape_of, unified
from opsem.frontends.triton.proving.events import View
from opsem.frontends.triton.proving.execution import NO_OTHER
from opsem.frontends.triton.proving.obligations import Obligations
from opsem.frontends.triton.proving.proving import LONG, USUAL
from opsem.frontends.triton.proving.references import Specification
from opsem.frontends.triton.proving.runs import in_order
from opsem.frontends.triton.proving.simplifying import tidied, with_any_maxima
from opsem.frontends.triton.proving.storages import any_index, element_of
from opsem.proofs.core.domains import domain as where_defined
from opsem.proofs.core.facts import conjunction, equal, normal
from opsem.proofs.core.infinities import has_infinity
from opsem.spec.simplify import op, replace
from opsem.spec.sorts import INDEX
from opsem.spec.terms import FALSE, Kind, Term, make


def require_values(obligations: Obligations, domain: CallDomain, reference: Specification) -> None:
    path, wanted = obligations.path, reference.only_kept(domain.results(obligations.prover.general))
    pairs = in_order(path.results, path.inputs, reference.inplace, len(wanted))
    if pairs is None or not all(result.sort.is_tensor for result in wanted):
        raise Unsupported("a launcher that does not return one tensor for each result of the reference")
    changed = {obligations.original(storage) for storage in obligations.written}
    for name, view in path.inputs.items():
        if view.storage in changed and name not in (*reference.inplace, *reference.overwrites):
            raise Unsupported(f"a launcher that may write to {name}: if that is meant, name it in overwrites=")
    obligations.touch([view.storage for _, view in pairs], ())
    same = unified(obligations.prover.general, [*domain.sizes])
    for number, view in dict.fromkeys(pairs):
        _require_equal(
            obligations, view, wanted[number], "the result" if len(wanted) == 1 else f"result {number}", same
        )


def _require_equal(obligations: Obligations, view: View, wanted: Term, what: str, same: Mapping[Term, Term]) -> None:
    prover, shape = obligations.prover, shape_of(wanted)
    is_alike = conjunction(map(equal, view.sizes, shape, strict=True)) if len(shape) == len(view.sizes) else FALSE
    obligations.claim("value", (), is_alike, f"{what} has the reference's shape")
    if not obligations.progress.is_open("value"):
        return
    index, facts = any_index(view)
    facts = [replace(fact, same) for fact in facts]
    ours = obligations.definitions.resolved(element_of(view, obligations.storages, prover)(index))
    theirs = op(Kind.READ, wanted, make(Kind.LIST, INDEX, tuple(index)))
    if ours.sort is not theirs.sort:
        raise Unsupported(f"{what}, whose dtype is of another kind than the reference's")
    if not has_infinity(theirs):
        needs = [normal(found.claim) for found in where_defined(tidied(theirs, facts, prover))]
        facts += [claim for claim in needs if not prover.shows_in_general(facts, claim, USUAL)]
    claim = op(Kind.EQ, replace(ours, same), theirs)
    general = tidied(with_any_maxima(claim, facts, prover), facts, prover)
    # It need not be a real, so it may not be multiplied by 0.
    is_undefined = any(cause.startswith(NO_OTHER) for cause in obligations.definitions.unknowns_in([general]))
    if is_undefined or not (
        prover.shows_in_general(facts, general, LONG) or prover.shows(facts, tidied(claim, facts, prover), LONG)
    ):
        obligations.leave_open("value", facts, claim, f"{what} equals the reference's")
