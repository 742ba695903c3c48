"""Run an agent under guard, record what it does, and sign a verdict. Names are loaded on first use."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api.asserts import (
        DID_NOT_SAY,
        FAILED,
        GREEN,
        Ran,
        Read,
        Witness,
        assert_ran,
        count_leaves,
        counted,
        modules_that_did_not_import,
        read_lines,
        unittest_suite,
        witness,
    )
    from .api.hold import GpuHold, Hold
    from .api.run import Result, run
    from .api.verify import accept, verify
    from .contract.judges import (
        NO_RULE,
        Register,
        Ruling,
        Verdict,
        account,
        added_word,
        changed_number,
        dropped_clause,
        inverted_negation,
        standard_register,
        void_unless,
    )
    from .errors import (
        Altered,
        CannotDecide,
        RequirementNotMet,
        SupervisorError,
        UsageError,
        VerificationError,
    )
    from .verdict.acceptance import Acceptance
    from .verdict.verify import Verified

__all__ = [
    "DID_NOT_SAY",
    "FAILED",
    "GREEN",
    "NO_RULE",
    "Acceptance",
    "Altered",
    "CannotDecide",
    "GpuHold",
    "Hold",
    "Ran",
    "Read",
    "Register",
    "RequirementNotMet",
    "Result",
    "Ruling",
    "SupervisorError",
    "UsageError",
    "Verdict",
    "VerificationError",
    "Verified",
    "Witness",
    "accept",
    "account",
    "added_word",
    "assert_ran",
    "changed_number",
    "count_leaves",
    "counted",
    "dropped_clause",
    "inverted_negation",
    "modules_that_did_not_import",
    "read_lines",
    "run",
    "standard_register",
    "unittest_suite",
    "verify",
    "void_unless",
    "witness",
]
# Searched in this order, which has the fastest imports first.
_MODULES = ("errors", "api.asserts", "contract.judges", "api.verify", "api.hold", "api.run")


def __getattr__(name: str) -> object:
    if name in __all__:
        from importlib import import_module

        for module in _MODULES:
            if hasattr(loaded := import_module(f"{__name__}.{module}"), name):
                return getattr(loaded, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
