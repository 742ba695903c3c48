"""The error of a value that the user wrote in a policy, a flag or a rules file."""

from ..errors import UsageError


class InvalidValue(UsageError, ValueError):
    """A bad value, with a hint. It is a ValueError so that pydantic reports it with the key that has the value."""


def with_prefix(prefix: str, error: Exception) -> UsageError:
    """Return the error with the name of its file or key in front. It keeps its hint."""
    if isinstance(error, UsageError):
        return UsageError(prefix + error.message, hint=error.hint)
    return UsageError(f"{prefix}{error}")
