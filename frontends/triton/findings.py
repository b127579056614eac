"""The two ways in which running a kernel stops early."""


class Finding(Exception):
    """Something that a kernel must not do, whatever its result."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Unsupported(Exception):
    """Something that is not modelled. It says nothing against the kernel."""


class TooLong(Unsupported):
    """A kernel that is unrolled too far at these sizes. It may well be run at others."""
