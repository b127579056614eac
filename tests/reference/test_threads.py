"""evaluate keeps no state that another call, or another thread, could meet."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opsem import evaluate, ops
from opsem.spec import Tensor, operator
from opsem.spec.terms import const


def test_the_error_state_is_neither_used_nor_changed():
    with np.errstate(all="raise"):
        assert evaluate(ops.log, np.zeros(1)).tolist() == [-np.inf]
        assert set(np.geterr().values()) == {"raise"}


def test_threads_share_a_program():
    def run(k):
        return evaluate(ops.one_hot, np.full(500, k % 7), 7).argmax(1).tolist() == [k % 7] * 500

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(40)))


def test_a_thread_never_runs_a_definition_that_another_has_half_traced():
    first, found = iter([True]), []

    @operator
    def doubled(x: Tensor):
        if next(first, False):
            with ThreadPoolExecutor(1) as pool:
                found.append(pool.submit(evaluate, doubled, [1.0]).result())
        return x * 2

    assert [evaluate(doubled, [3.0]), *found] == [6, 2]


def test_threads_that_plan_at_once_share_their_terms():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            made = list(pool.map(lambda _: [const(10**9 + k) for k in range(20_000)], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert len(set().union(*made)) == 20_000
