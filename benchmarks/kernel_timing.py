"""Timing one case through each interface and each peer, for benchmarks/kernels.py."""

import importlib
import importlib.metadata
import math
import os
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
from kernel_cases import CONTRACTIONS, arrays_in, on_arrays

import opsem
from opsem.reference.dtypes import accepted_dtypes
from opsem.spec.simplify import simplify
from opsem.spec.terms import Kind, subterms

INTERFACES, PEERS = ("evaluate", "compile"), ("numpy", "torch", "jax")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
TOLERANCES = {"float64": 1e-9, "float32": 2e-3, "float16": 2e-2, "bfloat16": 1e-1}
"""As a share of the largest element. It shows that both compute the same thing; `opsem check` judges accuracy."""
SAMPLE = 20_000
MOST_DRAWS, ROTATED = 8, 3 * 10**6
"""Calls go round several draws of the data, until those have so many elements, and outgrow a core's caches."""
SHORT, LONG, HOPELESS = 0.008, 0.06, 30
"""Seconds: the least that is timed, after which no batch is started, and a call that is not worth starting."""


class Timer:
    def __init__(self, interfaces, peers, device, by_cpu_time, is_hasty):
        self.interfaces, self.device = [name for name in INTERFACES if name in interfaces], device
        self.peers = {name: importlib.import_module(f"peers_{name}") for name in peers}
        if device == "cuda" and not self.peers["torch"].torch.cuda.is_available():
            raise SystemExit("--device cuda: PyTorch finds no GPU")
        self.clock = time.process_time if by_cpu_time else time.perf_counter
        self.wait = self.peers["torch"].torch.cuda.synchronize if device == "cuda" else lambda: None
        self.seen, self.smaller, self.is_hasty = set(), {}, is_hasty

    def measured(self, case):
        """None for a case that has been timed already: turns may repeat."""
        args = case.arguments()
        row = {**asdict(case), "arguments": ", ".join(map(_described, args)), "seconds": {}, "faults": {}}
        if (key := (case.name, case.dtype, case.layout, row["arguments"])) in self.seen:
            return None
        self.seen.add(key)
        draws = 1 if self.is_hasty else min(ROTATED // case.size, MOST_DRAWS)
        stored, expected, timed = on_arrays(case.stored, args), None, {}
        others = [on_arrays(case.stored, case.arguments(draw)) for draw in range(1, draws)]
        for name in [*self.interfaces, *self.peers]:
            size, seconds = self.smaller.get(variant := (name, replace(case, size=0)), (0, 0))
            try:
                if size >= 10**4 and seconds * case.size / size > HOPELESS:
                    raise TimeoutError(f"not run, as {size:,} elements took {seconds:.2f} s")
                if (call := self._prepared(name, case, stored)) is None:
                    continue
                result, first = self._once([call])
                found = [self._taken(each) for each in arrays_in(result)]
                if any(np.may_share_memory(a, b) for a in found for b in arrays_in(stored)):
                    raise ValueError("a result is a view of an argument")
                row.setdefault("written", sum(each.nbytes for each in found))
                expected = expected or [*map(_sampled, found)]
                _compare([*map(_sampled, found)], expected)
                del result, found
                timed[name] = calls = [call, *[self._prepared(name, case, each) for each in others]]
                row["seconds"][name] = first if self.is_hasty else self.seconds(calls)
                self.smaller[variant] = case.size, row["seconds"][name]
            except Exception as error:
                row["faults"][name] = f"{type(error).__name__}: {error}".splitlines()[0][:160]
        # Whoever comes first meets memory that a virtual machine has not mapped yet.
        for name, calls in () if self.is_hasty else timed.items():
            row["seconds"][name] = min(row["seconds"][name], self.seconds(calls))
        row["read"] = _bytes_read(case, args, row.setdefault("written", 0))
        return {**row, "is_contraction": case.forward.name in CONTRACTIONS}

    def _prepared(self, name, case, stored):
        if self.device == "cuda":
            torch = self.peers["torch"]
            if name == "torch":
                return torch.prepared(case, stored, "cuda")
            return partial(opsem.compile(case.op), *torch.handed(case, stored, "cuda"))
        if name in self.peers:
            return self.peers[name].prepared(case, stored)
        kernel = partial(opsem.evaluate, case.op) if name == "evaluate" else opsem.compile(case.op)
        args = on_arrays(case.viewed, stored)
        return lambda: kernel(*args)

    def _taken(self, result):
        return self.peers["torch"].taken(result) if type(result).__module__ == "torch" else np.asarray(result)

    def _once(self, calls):
        start = self.clock()
        for call in calls:
            result = None  # freed first, as it would be in a loop of the user's
            result = call()
        self.wait()
        return result, (self.clock() - start) / len(calls)

    def seconds(self, calls):
        """The best of several batches, each of which goes through all of the calls."""
        _settle()
        found = [self._once(calls)[1]]
        spent = found[0] * len(calls)
        while len(found) < 2 or (spent < LONG and (len(found) < 4 or spent < SHORT)):
            batch = calls * math.ceil(1e-3 / max(min(found) * len(calls), 1e-7))
            found.append(self._once(batch)[1])
            spent += found[-1] * len(batch)
        return min(found)

    def machine(self):
        """Bytes a second: reading an array of the largest size, and filling a new one, with every core."""
        if self.device == "cuda":
            torch = self.peers["torch"].torch
            x = torch.ones(10**8, device="cuda")
            reading = writing = 2 * x.nbytes / self.seconds([x.clone])
            hardware = torch.cuda.get_device_name()
        else:
            x = np.ones(10**7, np.int32)
            with ThreadPoolExecutor(CORES) as pool:

                def speed(work, array):
                    call = lambda: list(pool.map(work, np.array_split(array(), CORES)))  # noqa: E731
                    return x.nbytes / min(self.seconds([call]) for _ in range(5))

                reading, writing = speed(np.max, lambda: x), speed(lambda part: part.fill(1), lambda: np.empty_like(x))
            hardware = f"{CORES} core{'s' * (CORES > 1)} of {_processor()}"
        libraries = [
            *self.peers,
            *["numba-cuda" if self.device == "cuda" else "numba"] * ("compile" in self.interfaces),
        ]
        versions = {name: importlib.metadata.version(name) for name in libraries}
        return {"hardware": hardware, "versions": versions, "reading": reading, "writing": writing}


def _settle():
    """Wait until the last library's threads stop spinning, which would slow the next one's."""
    for _ in range(50 * (CORES > 1)):
        start = time.process_time()
        time.sleep(0.004)
        if time.process_time() - start < 0.001:
            break


def _processor():
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return found[1] if found else platform.processor()


def _described(value):
    if isinstance(value, list):
        return f"{len(value)} parts"
    return "×".join(map(str, value.shape)) or "scalar" if hasattr(value, "shape") else str(value).replace(" ", "")


def _sampled(result):
    if result.size <= SAMPLE:
        return result.shape, result.dtype, result.astype(float)
    places = np.unravel_index(np.random.default_rng(0).integers(result.size, size=SAMPLE), result.shape)
    return result.shape, result.dtype, result[places].astype(float)


def _compare(found, expected):
    for (*form, values), (*expected_form, wanted) in zip(found, expected, strict=True):
        if form != expected_form:
            raise ValueError(f"a result is {form}, not {expected_form}")
        allowed = TOLERANCES.get(form[1].name, 0) * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        allowed += 2**-24 * (form[1] == np.float16)  # the spacing of its subnormal numbers
        if not np.allclose(values, wanted, 0, allowed, equal_nan=True):
            raise ValueError(f"an element is off by {np.abs(values - wanted).max():.2g}, with {allowed:.2g} allowed")


def _bytes_read(case, args, written):
    """At least this many: an argument of which only the shape matters is not read, and a copy may read only a part."""
    given = dict(zip([parameter.name for parameter in case.op.parameters], args, strict=False))
    trace = case.op.trace(case.op.variant({**{p.name: p.default for p in case.op.parameters}, **given}))
    reads = [term.args[0] for term in subterms(map(simplify, trace.results)) if term.kind is Kind.READ]
    names = {(each.args[0] if each.kind is Kind.AT else each).payload for each in reads}
    total = sum(array.nbytes for name in names & given.keys() for array in arrays_in(given[name]))
    return min(total, written) if bool in accepted_dtypes(trace) else total
