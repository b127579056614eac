"""Kernels with one fault each, and correct kernels that compute in other orders. The labels are model-labelled."""

from corpus import attention, basics, elementwise, fusions, halves, indexing, norms, shards  # noqa: F401
from corpus.entries import CORRECT, FAULTY

__all__ = ["CORRECT", "FAULTY"]
