"""What a release wrote, as kept in tests/format-1. Those files are never made again, and their key guards nothing."""

import shutil

from .project import REPOSITORY

SAVED = REPOSITORY / "tests/format-1"
FINISHED, INTERRUPTED = sorted(path.name for path in (SAVED / "state/runs").iterdir())


def restore_state(project):
    shutil.copytree(SAVED / "state", project.state)
    project.state.chmod(0o700)
