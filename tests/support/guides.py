"""Follow a page of the manual: run its `sh` blocks in order, as a reader would type them."""

import re
import shlex
import subprocess
from pathlib import Path

from .project import REPOSITORY

# The next block starts in the folder where this one ends. Each command that fails is noted with its status.
PRELUDE = """trap 'pwd > {notes}/folder' EXIT; trap 'echo "$? $BASH_COMMAND" >> {notes}/failed' ERR\n"""


def blocks_of(page):
    """Return each `sh` block of a page, with the heading above it."""
    found, heading = [], None
    text = (REPOSITORY / "docs" / page).read_text()
    for title, language, code in re.findall(r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        heading = title or heading
        if language == "sh":
            found.append((heading, code))
    return found


class Reader:
    """Types blocks of commands into a shell that starts in the project's folder."""

    def __init__(self, project, blocks):
        self.project, self.blocks, self.folder = project, [code for _, code in blocks], project.root
        self.notes = project.base / "reader"
        self.notes.mkdir()

    def follow(self, last=None, *, under=()):
        """Run the blocks up to the one with the text `last`, or all. Return each failed command's status and words."""
        count = len(self.blocks) if last is None else 1 + [last in code for code in self.blocks].index(True)
        failed = self.project.write(self.notes / "failed", "")
        for code in self.blocks[:count]:
            script = PRELUDE.format(notes=shlex.quote(str(self.notes))) + code
            shell = self.project.spawn(*under, "bash", "-c", script, cwd=self.folder, stderr=subprocess.STDOUT)
            self.output = shell.communicate()[0].decode()
            print(f"{code}---\n{self.output}===")  # pytest shows this if the test fails.
            assert "Traceback" not in self.output
            self.folder = Path((self.notes / "folder").read_text().rstrip("\n"))
        del self.blocks[:count]
        return failed.read_text().splitlines()
