"""Searches for proofs. Nothing here is trusted: a wrong guess can only leave a goal unproved."""
