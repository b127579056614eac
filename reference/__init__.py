"""Terms on NumPy values."""

from opsem.reference.calls import Call
from opsem.reference.dtypes import Takes, accepted_dtypes, result_dtypes
from opsem.reference.program import Program
from opsem.reference.replays import evaluate
from opsem.reference.runtime.tensors import TooLarge

__all__ = ["Call", "Program", "Takes", "TooLarge", "accepted_dtypes", "evaluate", "result_dtypes"]
