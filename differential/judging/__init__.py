"""What the definition says of a case, and whether a kernel's results agree with that."""
