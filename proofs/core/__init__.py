"""The trusted part of the prover. Only code in this package can make a `Fact` or a `Theorem`."""
