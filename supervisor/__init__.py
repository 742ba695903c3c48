"""Run an agent under guard, record what it does, and sign a verdict. Names are loaded on first use."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api.running import Result, run
    from .api.verifying import verify
    from .errors import (
        Altered,
        CannotDecide,
        RequirementNotMet,
        SupervisorError,
        UsageError,
        VerificationError,
    )
    from .verdict.verify import Verified

__all__ = [
    "Altered",
    "CannotDecide",
    "RequirementNotMet",
    "Result",
    "SupervisorError",
    "UsageError",
    "VerificationError",
    "Verified",
    "run",
    "verify",
]
_MODULES = ("errors", "api.verifying", "api.running")


def __getattr__(name: str) -> object:
    if name in __all__:
        from importlib import import_module

        for module in _MODULES:
            if hasattr(loaded := import_module(f"{__name__}.{module}"), name):
                return getattr(loaded, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
