"""Asking git in the background, so that it works while the workspace is scanned."""

import threading
from collections.abc import Callable, Mapping

from ..backends.workspace import Backend
from . import git

# Starting git's sandbox is a tenth of a short run. After a long one, nobody notices.
STAND_BY_SECONDS = 0.5


class _Dismissed(Exception):
    pass


class Question:
    """The sandbox starts at once. Git does when it is asked."""

    def __init__(self, backend: Backend, env: Mapping[str, str]) -> None:
        self._heed: Callable[[], None] = lambda: None
        self._decided = threading.Event()
        self._asked = self._dismissed = False
        self._deciding = threading.Lock()
        self._answer: git.GitState | BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(backend, env), name="git", daemon=True)
        self._thread.start()

    def ask(self, heed: Callable[[], None]) -> bool:
        """False if it has stood by for too long, and gone."""
        with self._deciding:
            self._heed = heed
            self._asked = not self._dismissed
            self._decided.set()
        return self._asked

    def answer(self) -> git.GitState | None:
        self._thread.join()
        if isinstance(self._answer, BaseException):
            raise self._answer
        return self._answer

    def close(self) -> None:
        self._dismissed = True
        self._decided.set()
        self._thread.join()

    def _run(self, backend: Backend, env: Mapping[str, str]) -> None:
        try:
            self._answer = git.read_git(backend, env, self._still_wanted, self._stand_by)
        except BaseException as error:
            self._answer = error

    def _stand_by(self) -> None:
        self._decided.wait(STAND_BY_SECONDS)
        with self._deciding:
            self._dismissed |= not self._asked
        self._still_wanted()

    def _still_wanted(self) -> None:
        if self._dismissed:
            raise _Dismissed
        self._heed()
