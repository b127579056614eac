"""Proofs for every rank and size: a trusted core, tactics, and a library of theorems."""

from opsem.proofs.proving import exporting, prove
from opsem.proofs.report import Goal, Proof
from opsem.proofs.theorems import library

__all__ = ["Goal", "Proof", "exporting", "library", "prove"]
