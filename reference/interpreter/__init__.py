"""Ranked terms to NumPy values, by one rule for each kind of term and one for each form of reduction."""
