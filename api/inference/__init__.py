"""Shape inference: shapes.py infers, reading.py reads sizes as users type them, and naturals.py reasons about them."""

from opsem.inference.shapes import Each, Inferred, Mismatch, shape, written

__all__ = ["Each", "Inferred", "Mismatch", "shape", "written"]
