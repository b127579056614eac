"""Other people's code, as something that opsem can judge by or reason about."""
