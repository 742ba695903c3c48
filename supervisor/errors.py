"""Errors that reach the user. Each class carries its exit code."""


class SupervisorError(Exception):
    """The base of all errors that supervisor reports. `message` says what happened, and `hint` what to do about it.

    The command line prints the hint on a line of its own. `str()` joins the two, for a journal or a traceback.
    """

    exit_code = 70

    def __init__(self, message: str = "", *, hint: str | None = None) -> None:
        super().__init__(f"{message.removesuffix('.')}. {hint}" if hint else message)
        self.message, self.hint = message, hint


class UsageError(SupervisorError):
    """A flag, policy, setting or command that cannot work as given."""

    exit_code = 125


class GuardMissing(UsageError):
    """The host cannot provide a guard or property that the policy needs."""


class StateUnusable(UsageError):
    """The state folder cannot be used, at least for now."""


class AfterNotMet(UsageError):
    """The run that this one waited for did not exit 0, and was not accepted."""


class NothingToAudit(SupervisorError):
    """The path to audit does not exist, or holds no transcript."""

    exit_code = 3


class HoldBusy(SupervisorError):
    """A resource did not become free in time, or waiting for it would deadlock."""

    exit_code = 75


class RecordingFailed(SupervisorError):
    """Evidence could not be written, so the agent must stop."""


class WorkspaceMoved(SupervisorError):
    """The workspace's path no longer leads to the folder that the run has recorded."""


class Stopped(SupervisorError):
    """The user ended the run."""

    exit_code = 130


class VerificationError(SupervisorError):
    """A record could not be shown to be authentic, or does not meet the caller's requirements."""


class Altered(VerificationError):
    exit_code = 1


class CannotDecide(VerificationError):
    exit_code = 3


class RequirementNotMet(VerificationError):
    exit_code = 4
