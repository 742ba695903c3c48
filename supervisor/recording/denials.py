"""`guard.denied` entries: what a guard refused, and the path whose grant would allow it."""

import os
from pathlib import Path

from ..backends.confinement import Confinement
from ..backends.paths import real, within
from ..journal.values import plain
from .recorder import Recorder

MOST_DENIALS = 200
# Granting one of these whole would give away far more than was asked for.
BROAD = ("~", "~/.cache", "~/.config", "~/.local", "~/.local/share", "~/.local/state", "/", "/tmp", "/var/tmp", "/dev")


class Denials:
    def __init__(self, recorder: Recorder, confinement: Confinement) -> None:
        self._recorder = recorder
        self._confinement = confinement
        self._seen: set[bytes] = set()
        self._broad = [real(os.path.expanduser(path)) for path in BROAD]

    def note(self, command: int | None, action: str, target: bytes) -> None:
        # Python tries to leave bytecode beside every library, and does not mind failing.
        if target in self._seen or len(self._seen) >= MOST_DENIALS or b"/__pycache__" in target:
            return
        path, confinement = Path(os.fsdecode(target)), self._confinement
        existing = next((place for place in (path, *path.parents) if os.path.lexists(place)), path)
        protected = within(path, confinement.protected) and confinement.container is not None
        if action == "write" and not protected and (confinement.can_write(path) or not os.access(existing, os.W_OK)):
            return  # The file's own mode refused it, as it would have outside.
        self._seen.add(target)
        grantable = not protected and path.is_absolute() and not within(path, confinement.hidden)
        data = {
            "action": action,
            "target": self._recorder.mask(target),
            "command": command,
            "allow": self._recorder.mask(os.fsencode(self._grant(path, existing, action))) if grantable else None,
            "protected": protected,
        }
        self._recorder.journal.append("guard.denied", plain(data))

    def _grant(self, path: Path, existing: Path, action: str) -> Path:
        if path == existing and (action != "write" or path.parent in self._broad or path.is_dir()):
            return path
        folder = path.parent if path == existing else existing
        return folder / path.parts[len(folder.parts)] if folder in self._broad else folder
