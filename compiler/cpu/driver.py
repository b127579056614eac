"""The machine code that runs a group of launches: the outer loops, and a pool of threads that share the tasks.

Tasks depend on sizes alone, so results do not depend on who runs them. The caller always works too. If the pool is
busy with another caller, or its threads were lost in a fork, it does every task itself.

Each thread begins with its own run of neighbouring tasks, and so meets the data that its caches hold from the last
group or call. When that is done it helps with the others' runs.
"""

from __future__ import annotations

import platform
from enum import IntEnum

from opsem.compiler.cpu.ir import I1, I32, I64, PTR, Code, Value
from opsem.compiler.cpu.records import MOST_THREADS, Form, Group, Launch, Pool

_Job = IntEnum("_Job", "GROUP SLOTS THREADS FAILED WORDS", start=0)
_Run = IntEnum("_Run", "NEXT END", start=0)
_SPINS = 1 << 12
"""How often a thread with no work looks for some before it sleeps: about a tenth of a millisecond."""
_PAUSES = {"x86_64": "pause", "aarch64": "isb", "arm64": "isb"}


def define(code: Code) -> None:
    _launch(code)
    _work(code)
    _worker(code)
    _group(code)


def _launch(code: Code) -> None:
    with code.define("run_launch", I1, PTR, PTR, I64, I64, I64) as (launch, slots, outer, task, seat):
        forms, levels, cut, chunk = (launch.word(k) for k in (Launch.FORMS, Launch.LEVELS, Launch.CUT, Launch.CHUNK))
        bases, starts, extents, counters = (code.words(count) for count in (forms, forms, levels, levels))
        first = launch.at(launch.word(Launch.FORMS_AT) * 8)

        def level(k: Value) -> Value:
            return first.at((forms * Form.WORDS + k * (forms + 1)) * 8)

        def advance(k: Value, count: Value | int) -> None:
            with code.count(0, forms) as f:
                starts.set_word(f, starts.word(f) + level(k).word(f + 1) * count)

        with code.count(0, forms) as f:
            form = first.at(f * (8 * Form.WORDS))
            own = form.word(Form.BASE) + seat * form.word(Form.THREAD_STEP)
            bases.set_word(f, slots.word(form.word(Form.SLOT)) + own)
            moved = outer * form.word(Form.SLICE_STEP) + task * form.word(Form.TASK_STEP)
            starts.set_word(f, form.word(Form.START) + moved)
        with code.count(0, levels) as k:
            extents.set_word(k, level(k).word(0))
            counters.set_word(k, 0)
        with code.when(cut >= 0):
            begin = task * chunk - launch.word(Launch.SHIFT)
            own = code.function("smax", begin, 0)
            extents.set_word(cut, count := code.function("smin", begin + chunk, extents.word(cut)) - own)
            with code.when(count <= 0):
                code.give(code.number(0, I1))
            advance(cut, own - task * chunk)
        with code.forever():
            with code.when(code.call(launch.word(Launch.KERNEL, PTR), I1, launch, extents, bases, starts)):
                code.give(code.number(1, I1))
            carry = code.variable(3)
            with code.forever() as leave_if:
                with code.when((k := carry.get()) >= levels):
                    code.give(code.number(0, I1))
                following = counters.word(k) + 1
                goes_on = following < extents.word(k)
                counters.set_word(k, code.select(goes_on, following, 0))
                advance(k, code.select(goes_on, 1, 1 - following))
                leave_if(goes_on)
                carry.set(k + 1)


def _work(code: Code) -> None:
    with code.define("run_task", I1, PTR, PTR, I64, I64) as (group, slots, task, seat):
        launch, each = code.variable(group.at(8 * Group.WORDS)), group.word(Group.TASKS_OF_SLICE)
        outer = task / each
        with code.count(0, group.word(Group.LAUNCHES)):
            with code.when(code.call("run_launch", I1, launch.get(), slots, outer, task - outer * each, seat)):
                code.give(code.number(1, I1))
            launch.set(launch.get().at(launch.get().word(Launch.SIZE) * 8))
        code.give(code.number(0, I1))
    with code.define("work", "void", PTR, I64) as (job, seat):
        group, slots, threads = job.word(_Job.GROUP, PTR), job.word(_Job.SLOTS, PTR), job.word(_Job.THREADS)
        with code.count(seat, seat + threads) as owner, code.forever() as leave_if:
            run = _run_of(job, code.select(owner < threads, owner, owner - threads))
            leave_if((task := run.at(8 * _Run.NEXT).exchange(1, "add")) >= run.word(_Run.END))
            with code.when(code.call("run_task", I1, group, slots, task, seat)):
                job.at(8 * _Job.FAILED).exchange(1)
        code.give()


def _run_of(job: Value, seat: Value) -> Value:
    return job.at((seat + 1) * 64)  # a cache line each


def _pool(code: Code, word: Value | int) -> Value:
    return code.symbol("opsem_pool").at(word * 64)  # a cache line each


def _pause(code: Code) -> None:
    code.write(f'call void asm sideeffect "{_PAUSES.get(platform.machine(), "")}", ""()')


def _worker(code: Code) -> None:
    with code.define("worker", PTR, PTR) as (argument,):
        number, seen, idle = argument.bits, code.variable(0), code.variable(0)
        own = _pool(code, number + Pool.WORDS)  # whether it sleeps, and the lock that it sleeps on
        with code.forever(), code.cases() as end:
            with code.when((epoch := _pool(code, Pool.EPOCH).shared()).differs(seen.get()), end):
                seen.set(epoch)
                with code.when(number + 1 < _pool(code, Pool.WANTED).shared()):
                    _pool(code, Pool.INSIDE).exchange(1, "add")
                    with code.when((job := _pool(code, Pool.JOB).shared()).differs(0)):
                        job = job.cast("inttoptr", PTR)
                        with code.when(number + 1 < job.word(_Job.THREADS)):
                            code.call("work", "void", job, number + 1)
                    _pool(code, Pool.INSIDE).exchange(1, "sub")
                    idle.set(0)
            with code.when(idle.get() < _SPINS, end):
                idle.set(idle.get() + 1)
                _pause(code)
            own.exchange(1)
            with (
                code.when(_pool(code, Pool.EPOCH).shared().differs(seen.get())),
                code.when(own.exchange(0).equals(1), end),
            ):
                pass  # work came just now, and nobody has seen this thread asleep
            code.call("PyThread_acquire_lock", I32, own.word(1, PTR), code.number(1, I32))


def _wake(code: Code, wanted: Value) -> None:
    """Start the threads that are missing, and rouse those that sleep."""
    with code.count(0, wanted) as number, code.cases() as end:
        own = _pool(code, number + Pool.WORDS)
        with code.when(own.word(1).equals(0), end):
            own.set_word(1, lock := code.call("PyThread_allocate_lock", PTR))
            with code.when(lock.bits.differs(0)):
                code.call("PyThread_acquire_lock", I32, lock, code.number(1, I32))
                code.call("pthread_attr_init", I32, attributes := code.slot("[16 x i64]"))
                code.call("pthread_attr_setstacksize", I32, attributes, 1 << 23)
                arguments = code.slot(I64), attributes, code.symbol("worker"), number.cast("inttoptr", PTR)
                code.call("pthread_create", I32, *arguments)
        with code.when(own.exchange(0).equals(1)):
            code.call("PyThread_release_lock", "void", own.word(1, PTR))


def _group(code: Code) -> None:
    with code.define("run_group", I1, PTR, PTR) as (group, slots):
        tasks = group.word(Group.TASKS)
        with code.when(tasks > 1):
            threads = code.function("smin", _pool(code, Pool.WANTED).shared(), tasks)
            with code.when(threads > 1), code.when(_pool(code, Pool.BUSY).exchange(1).equals(0)):
                job = code.slot(f"[{64 * (MOST_THREADS + 1)} x i8]")
                with code.count(0, threads) as seat:
                    _run_of(job, seat).set_word(_Run.NEXT, tasks * seat / threads)
                    _run_of(job, seat).set_word(_Run.END, tasks * (seat + 1) / threads)
                job.set_word(_Job.FAILED, 0)
                job.set_word(_Job.THREADS, threads)
                job.set_word(_Job.GROUP, group)
                job.set_word(_Job.SLOTS, slots)
                _pool(code, Pool.JOB).exchange(job.bits)
                _pool(code, Pool.EPOCH).exchange(1, "add")
                _wake(code, threads - 1)
                code.call("work", "void", job, 0)
                _pool(code, Pool.JOB).exchange(0)
                waited = code.variable(0)
                with code.forever() as leave_if:
                    leave_if(_pool(code, Pool.INSIDE).shared().equals(0))
                    waited.set(waited.get() + 1)
                    _pause(code)
                    with code.when(waited.get() > 4 * _SPINS):  # the helper may be waiting for this very core
                        code.call("sched_yield", I32)
                _pool(code, Pool.BUSY).exchange(0)
                code.give(job.word(_Job.FAILED).differs(0))
        with code.count(0, tasks) as task, code.when(code.call("run_task", I1, group, slots, task, 0)):
            code.give(code.number(1, I1))
        code.give(code.number(0, I1))
