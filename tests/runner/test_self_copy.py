"""An installation is replaced under a run, as by an installer that is half-way through its work."""

import glob
import json
import os
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from supervisor.runner.self_copy import UPPER_LAYERS
from support.project import REPOSITORY, RunRecord, python, until
from support.queueing import DaemonDriver, gate

JUNIT = '<testsuite tests="1"><testcase classname="a" name="b"/></testsuite>'
POLICY = f"""
agent.transcript = "ready.xml"
limits.attempts = 2
limits.memory = "4GiB"
network.mode = "allow-list"
notify.command = "cat > told"
record.models = true
[[model]]
api = "anthropic"
url = "http://127.0.0.1:9"
key = "THE_KEY"
[[contract.check]]
run = "{sys.executable} -m unittest"
[[contract.check]]
run = "cp ready.xml report.xml"
junit = "report.xml"
"""
SUITE = """import os, unittest
class Test(unittest.TestCase):
    def test_second_attempt(self):
        assert os.path.exists("second")
"""


# Loaded with the policy or the settings that call for them, or done without, or only where there is a driver.
NOT_LOADED_AHEAD = ("docker", "yaml", "structlog", "toml", "apprise", "rich", "pynvml", "pydantic_settings")
NOT_LOADED_AHEAD += ("pyghostty",)  # Only with --tty.
LOADED = """
import sys
from supervisor.runner import request, run, self_copy
from supervisor.settings import load_settings
settings = load_settings()
before = set(sys.modules)
names = list(self_copy._late_imports(request.prepare(request.Submission(["true"]), settings)))
by_this_policy = set(sys.modules) - before
for name in names:
    __import__(name)
print(*names, *(set(sys.modules) - by_this_policy))
"""


class Installation:
    """A virtualenv with supervisor laid out as in a wheel, and links to the libraries that the tests use."""

    def __init__(self, path):
        venv.create(path, symlinks=True)
        self.path, (self.site,) = path, path.glob("lib/python*/site-packages")
        for library in Path(sysconfig.get_path("purelib")).iterdir():
            if library.suffix != ".pth" and "supervisor" not in library.name:
                (self.site / library.name).symlink_to(library)
        self.package = shutil.copytree(REPOSITORY / "supervisor", self.site / "supervisor")
        for name in ("sandbox", "policies"):
            shutil.copytree(REPOSITORY / name, self.package / name)
        self.command = [path / "bin/python", "-m", "supervisor"]

    def replace(self):
        """Remove Python and the libraries, and replace every source file by one that cannot be imported."""
        for link in (*self.site.iterdir(), *self.path.glob("bin/python*")):
            if link.is_symlink():
                link.unlink()
        for source in self.package.rglob("*.py"):
            source.write_text("raise SystemExit('the new version')")


@pytest.fixture
def installed(project):
    night = DaemonDriver(project)
    project.env |= {"SUPERVISOR_DASHBOARD": "false", "THE_KEY": "made-up-key"}
    yield Installation(project.outside / "venv")
    night.close()


def test_job_goes_on_to_its_verdict_under_an_upgrade(project, installed, with_mounts):
    project.write("ready.xml", JUNIT), project.write("test_it.py", SUITE)
    policy, agent = '[[contract.check]]\nrun = "true"', gate("a")
    if with_mounts == "namespaces":
        keeper = "/run/.supervisor/sandbox/keeper.py"
        policy = POLICY
        agent += f'; [ -n "$SUPERVISOR_FEEDBACK" ] && [ -r {keeper} ] && ! echo > {keeper} && touch second'
    done = project.execute(*installed.command, "run", "--detach", *project.policy(policy), "--", "sh", "-c", agent)
    assert done.code == 0, done
    project.wait_for("order")
    installed.replace()
    (project.root / "a.go").mkdir()  # A new file would make the run a review.
    waited = project.cli("wait")
    assert waited.code == 0, waited
    record = RunRecord(project.state / "runs" / done.out.strip())
    assert not record.data("record.gap")
    if with_mounts == "namespaces":
        assert [result["tests"]["ran"] for result in record.data("check.result")[-2:]] == [1, 1]
        assert "is not a transcript" in record.findings("transcript-missing")[0]["message"]
        assert json.loads(project.wait_for(project.home / "told"))["outcome"] == "passed"


def test_long_foreground_run_has_a_copy_that_the_agent_cannot_write(project, installed, landlock_alone):
    def files(package):
        return {path.relative_to(package) for path in package.glob("sandbox/**/*.py")}

    (installed.package / (mark := f"sandbox/{os.urandom(8).hex()}.py")).touch()
    agent = f"{gate('a')}; echo > $(cat copy.log)/sandbox/keeper.py || touch refused"
    running = project.spawn(*installed.command, "run", "--contract", "test -e refused", "--", "sh", "-c", agent)
    (marked,) = until(lambda: glob.glob(f"/tmp/supervisor-*/*/supervisor/{mark}"))
    copy = Path(marked).parents[1]
    until(lambda: files(copy) == files(installed.package))
    assert os.access(copy / "sandbox/keeper.py", os.W_OK)
    project.write("copy.log", str(copy))
    installed.replace()
    (project.root / "a.go").mkdir()
    done = project.finish(running)
    assert (done.code, copy.exists()) == (0, False), done


def test_every_library_that_a_run_can_import_is_loaded_ahead(project):
    project.configure(f'anchor.url = "http://127.0.0.1:9"{POLICY}')
    done = project.execute(*python(LOADED), env={"THE_KEY": "made-up-key"})
    imported = set()
    for source in (package := REPOSITORY / "supervisor").rglob("*.py"):
        if source.relative_to(package).parts[0] not in UPPER_LAYERS:
            imported.update(re.findall(r"(?m)^ *(?:from|import) (\w[\w.]*)(?: import | as |$|  #)", source.read_text()))
    libraries = {name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names}
    assert "psutil" in libraries
    assert not {name for name in libraries if not name.startswith(NOT_LOADED_AHEAD)} - set(done.out.split()), done.err


def test_shell_parser_and_proxy_are_loaded_ahead_without_checks_or_models(project, with_mounts):
    if with_mounts == "namespaces":
        project.configure('network.mode = "allow-list"')
    done = project.execute(*python(LOADED))
    expected = {"tree_sitter", "tree_sitter_bash", "watchfiles", "msgspec"}
    assert expected | ({"h11"} if with_mounts == "namespaces" else set()) <= set(done.out.split()), done.err
