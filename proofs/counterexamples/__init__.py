"""The search for small inputs that meet hypotheses and break claims. Nothing here is trusted."""
