"""The domain of a reference that can only be run: its example is changed, and what it still takes is kept.

`describe` finds which axes are equal, what each integer tensor means, how the sizes relate, and the other ranks.
"""
