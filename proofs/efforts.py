"""How much work `prove` may do, and how it shares that out. A unit is about a microsecond: see `spec.work`."""

EFFORTS = {"quick": 3_000_000, "standard": 12_000_000, "thorough": 300_000_000}
"""For one call, over all choices of options. With the library's lemmas on top, the standard one stays under 20 s."""
STANDARD = EFFORTS["standard"]
TESTING_BUILT_IN, TESTING_OTHERS = 20_000, 1_800_000
"""The most for the first tests on numbers. The built-in definitions never change, so they get few."""

# Each is a share of the work that is left when its turn comes.
TESTING = 0.03
"""The tests on numbers that come first. They go on, up to `TESTING_AT_MOST`, until some have run to their end."""
TESTING_AT_MOST = 0.12
PROVING = 0.7
SHRINKING = 0.08
REPORTING = 0.1
"""Of the whole effort, on top of it."""


def work_for(effort: str) -> int:
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
    return EFFORTS[effort]
