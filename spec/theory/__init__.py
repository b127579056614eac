"""The definitions that operators are built from and that the laws speak of."""
