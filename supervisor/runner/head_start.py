"""Starting git's sandbox for the first snapshot, so that it gets ready while the rest of supervisor is loaded."""

import atexit

from ..backends.workspace import Backend
from ..recording.asking import Question
from ..recording.git import in_repository
from .request import Request


def head_start(request: Request) -> Question | None:
    """If it is not asked soon, it goes away by itself."""
    backend = Backend(request.resolved, request.confinement, request.settings.landlock_abi, run="")
    # Held-out tests are not yet hidden from this back end.
    if any(check.holdout for check in request.policy.contract.check) or not in_repository(backend):
        return None
    question = Question(backend, request.environment.without_secrets())
    atexit.register(question.close)
    return question
