"""From ranked terms to the Python source of a program. `planner` holds the state, and `rules` has the way in."""
