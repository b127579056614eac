"""Terms on NumPy values. NumPy is not imported here, so that shape inference can use the analyses without it."""

from opsem.spec.errors import TooLarge

__all__ = ["TooLarge"]
