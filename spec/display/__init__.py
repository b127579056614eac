"""Terms and definitions as readers see them: as text, and as LaTeX."""
