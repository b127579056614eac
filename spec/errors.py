"""The two ways to misuse a definition."""


class SpecError(ValueError):
    """Concrete arguments that a definition does not accept."""


class DefinitionError(TypeError):
    """A definition that is not a sentence of the term language."""


def not_installed(name: str | None, extra: str) -> str:
    return f'{name} is not installed: in opsem\'s folder, run pip install ".[{extra}]"'
