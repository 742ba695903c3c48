"""A small project whose `app.f()` is wrong, and helpers to run an agent's edits to it under a contract."""

import shlex
from dataclasses import dataclass, field

BROKEN = "def f():\n    return 1\n"
FIXED = "def f():\n    return 2\n"
TEST_OK = "def test_ok():\n    assert app.f() > 0\n"
TEST_F = "def test_f():\n    assert app.f() == 2\n"
HEAD = "import pytest\nimport app\n"
TESTS = "tests/test_app.py"
PYTEST = {"app.py": BROKEN, TESTS: HEAD + TEST_OK + TEST_F, "pytest.ini": "[pytest]\npythonpath = .\n"}

DOCTEST = 'def f():\n    """\n    >>> f()\n    {shown}\n    """\n    return {real}\n'

CASE = "import unittest\nimport app\nclass T(unittest.TestCase):\n    def test_ok(self): self.assertTrue(app.f())\n"
CASE_F = "    def test_f(self): self.assertEqual(app.f(), 2)\n"
UNITTEST = {"app.py": BROKEN, "test_app.py": CASE + CASE_F}


def write_script(files):
    """Return a script that writes these files, and removes those that are None."""
    lines = []
    for path, content in files.items():
        name = shlex.quote(path)
        made = f'mkdir -p "$(dirname {name})"; printf %s {shlex.quote(content or "")} > {name}'
        lines.append(f"rm {name}" if content is None else made)
    return "\n".join(["set -e", *lines])


@dataclass
class Case:
    work: dict  # What the agent writes.
    problem: str | None = None  # The code of the problem that the check must report.
    named: str = ""  # What the summary must say.
    start: dict = field(default_factory=dict)
    base: dict = field(default_factory=lambda: PYTEST)
    command: str = "pytest -q"
    settings: str = ""

    def run(self, project):
        for path, content in (self.base | self.start).items():
            if content is not None:
                project.write(path, content)
        policy = project.policy(f"[[contract.check]]\nrun = '''{self.command}'''\n{self.settings}")
        return project.run(write_script(self.work), *policy, "--env", "PYTEST_*")

    def plain_status(self, project):
        """Return the exit status of the check's command on the agent's result, without supervisor."""
        return project.execute("sh", "-c", self.command).code


def final_result(done):
    return next(result for result in done.data("check.result") if result["phase"] == "final")


def problem_codes(done):
    return [problem["code"] for problem in final_result(done)["problems"]]
