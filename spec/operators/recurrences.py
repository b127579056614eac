"""Recurrences along one axis."""

from opsem.spec import Index, Int, Real, Tensor, axis_of, operator, recurse, remove, require, setd, tensor


@operator
def gated_recurrence(gates: Tensor, x: Tensor, axis: Int, *, initial: Tensor | None = None) -> Tensor:
    """h[t] = gates[t] · h[t - 1] + x[t] along one axis.

    It is the scan of a state-space model or a linear RNN, such as Mamba or Griffin. The last h of one call is the
    initial state of the next.

    Args:
        gates: how much of the state each step keeps.
        x: what each step adds.
        axis: the axis of time.
        initial: the state before the first step. None means zeros.

    Returns:
        h: the state after each step.

    Example:
        gated_recurrence(gates=[0.5, 0.5, 0.25, 0.5], x=[8, 2, 1, 3], axis=0)
    """
    a = axis_of(x, axis)
    require(gates.shape == x.shape, "one gate for each element")
    if initial is not None:
        require(initial.shape == remove(x.shape, a), "the initial state is x without the axis")

    def state(i: Index) -> Real:
        start = 0.0 if initial is None else initial[remove(i, a)]
        return recurse(i[a] + 1, start, lambda t, h: gates[setd(i, a, t)] * h + x[setd(i, a, t)])

    return tensor(x.shape, state)
