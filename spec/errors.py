"""The two ways to misuse a definition."""


class SpecError(ValueError):
    """Concrete arguments that a definition does not accept."""


class DefinitionError(TypeError):
    """A definition that is not a sentence of the term language."""
