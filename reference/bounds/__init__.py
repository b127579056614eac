"""How far a correct kernel may be from a term's value. docs/rounding.md derives each rule."""
