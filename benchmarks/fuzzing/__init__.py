"""Random claims for the prover, and a plain interpreter that judges its verdicts. See `fuzz_prover.py`."""
