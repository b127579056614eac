"""Shape inference: shapes.py infers, and reading.py reads sizes as users type them."""

from opsem.inference.shapes import Each, Inferred, Mismatch, shape, written

__all__ = ["Each", "Inferred", "Mismatch", "shape", "written"]
