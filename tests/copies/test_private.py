"""`supervisor run --copy`: the run sees the workspace as it was submitted, and the user's folder is never touched."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from supervisor import limits
from supervisor.copies.files import MAX_SHOWN_IN_FOLDER
from support import independent
from support.inprocess import call
from support.project import BIN, until

LARGE = limits.MAX_COPIED_FILE_BYTES + 1


def stamps(root):
    """Identify each file's state. Landlock cannot keep git from renewing the time of an object that it reuses."""
    found = {path: path.lstat() for path in root.rglob("*")}
    return {path: (s.st_ino, s.st_mode, ".git/objects/" in str(path) or s.st_ctime_ns) for path, s in found.items()}


def copy_of(project, run):
    return Path(call(project, "show", run.id, "--json").json["copy"])


@pytest.fixture
def library(project):
    """A repository with an editable install, ignored and uncommitted files, and large data."""
    project.write("src/lib.py", "ANSWER = 41\n")
    project.write("tests/test_lib.py", "import lib\n\n\ndef test_answer():\n    assert lib.ANSWER == 42\n")
    project.write(".gitignore", ".venv/\n.env\ndata/\n__pycache__\n")
    for name in ("model.pt", "data/read", "data/append", "data/gone"):
        project.write(name, bytes(LARGE))
    project.git_init()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.root / ".venv"], check=True)
    site = next(project.root.glob(".venv/lib/*/site-packages"))
    project.write(site / "lib.pth", f"{project.root}/src\n{next(BIN.parent.glob('lib/*/site-packages'))}\n")
    project.write(".env", "MODE=test\n")
    project.write("draft", "uncommitted")
    return project


WORK = """
set -e
test "$(cat draft .env)" = uncommittedMODE=test && test "$(git status --porcelain)" = '?? draft'
echo 'ANSWER = 42' > src/lib.py
.venv/bin/python -c 'import lib; assert lib.ANSWER == 42'
test $(wc -c < data/read) -gt 8000000
echo new > model.pt; echo more >> data/append; rm data/gone; echo 1 > data/new
git add src; git commit -qm fix; git branch side; git log --oneline | grep -q start
"""


def test_work_stays_in_the_copy_and_is_judged_there(library, everywhere):
    project, before = library, stamps(library.root)
    in_image = "image" in (project.home / ".config/supervisor/policy.toml").read_text() if os.geteuid() == 0 else False
    script = "\n".join(line for line in WORK.split("\n") if not (in_image and ("git " in line or "python" in line)))
    check = "grep -q 42 src/lib.py" if in_image else ".venv/bin/python -m pytest -q"
    done = project.run(script, "--copy", "--contract", check, "--artifact", "model.pt")
    assert (done.code, stamps(project.root)) == (0, before), done
    report, copy = call(project, "show", "--json").json, copy_of(project, done)
    changes = {"added": ["data/new"], "changed": ["data/append", "model.pt", "src/lib.py"], "removed": ["data/gone"]}
    assert report["changes"] == changes
    assert (copy / "data/append").stat().st_size == LARGE + 5
    assert os.path.samefile(copy / "data/read", project.root / "data/read") and (copy / "data/read").is_symlink()
    if not in_image:
        assert report["git"][0].startswith("1 commit on branch"), report["git"]
        assert project.execute("git", "log", "--format=%s", cwd=copy).out.split() == ["fix", "start"]


def test_edited_test_is_measured_by_the_old_one_on_a_copy_of_the_copy(library, on_the_host):

    script = "sed -i s/42/41/ tests/test_lib.py"
    done = library.run(script, "--copy", "--contract", ".venv/bin/python -m pytest -q")
    assert done.outcome == "review", done


def test_environment_is_writable_under_an_overlay_and_a_hand_edit_in_it_is_seen(library, namespaces):
    project = library
    site = next(project.root.glob(".venv/lib/*/site-packages")).relative_to(project.root)
    project.write(site / "helper.py", "")
    project.write("node_modules/a/index.js", "")
    before = stamps(project.root)
    script = f"echo x = 1 > {site}/helper.py && rm -r node_modules && mkdir node_modules && test -z $(ls node_modules)"
    done = project.run(script, "--copy", "--contract", ".venv/bin/python -c 'from helper import x'")
    assert (done.outcome, stamps(project.root)) == ("review", before), done
    assert "installed packages were edited" in done.err and "node_modules (1 removed)" in done.err


@pytest.mark.parametrize("place", ["worktree", "subfolder"])
def test_worktree_and_subfolder_get_git_of_their_own(project, on_the_host, place):
    project.write("app/a", "1")
    project.write("other/b", "1")
    project.git_init()
    project.execute("git", "worktree", "add", "-qb", "side", project.base / "tree")
    folder = project.base / "tree" if place == "worktree" else project.root / "app"
    before = stamps(project.root), stamps(project.base / "tree")
    script = "echo 2 > new; git add -A; git commit -qm work; git show --name-only --format=; git branch --show-current"
    done = project.run(script, "--copy", cwd=folder)
    assert done.out.split()[:-1] == ["new" if place == "worktree" else "app/new"], done
    assert (done.out.split()[-1] == "side") == (place == "worktree") and "1 commit on branch" in done.err
    assert (stamps(project.root), stamps(project.base / "tree")) == before


def test_copy_is_of_the_moment_of_submission_and_a_retry_goes_on_in_it(project):
    project.write("script", "first\n")
    project.write("secret", "hidden")
    project.write("evaluate", "kept")
    flags = ["--protect", "evaluate", *project.policy('sandbox.hide = ["secret"]')]
    running = project.start(
        "cat script >> log; read go; cat script secret log; rm evaluate", "--copy", *flags, stdin=subprocess.PIPE
    )

    until(lambda: list(project.state.glob("copies/*/tree/*/log")))
    project.write("script", "second\n")
    done = project.finish(running)
    assert done.out == "first\nfirst\n" and (copy_of(project, done) / "evaluate").exists()
    assert project.cli("retry").out == "first\nfirst\nfirst\n"
    assert "private copy" in call(project, "restore").err and not (project.root / "log").exists()


def test_refused_run_leaves_no_copy(project):
    assert project.run(["./missing"], "--copy").code == 125
    assert not list(project.state.glob("copies/*"))


def test_job_is_refused_if_its_output_folder_would_be_read_only(project, landlock_alone):
    for number in range(MAX_SHOWN_IN_FOLDER + 1):
        os.truncate(project.write(f"out/checkpoint-{number}/model.pt", ""), LARGE)
    done = project.run("true", "--copy", "--metric", "out/**/trainer_state.json:eval_loss")
    assert (done.code, "in the folder out, which is too large to copy" in done.err) == (125, True), done
    assert not list(project.state.glob("copies/*"))


def test_copy_uses_the_workspaces_scan_cache_only_for_files_that_are_still_the_same(project):
    for name in ("same", "edited"):
        project.write(name, "1")
    project.run("true")
    first = project.run("true", "--copy")
    edited = copy_of(project, first) / "edited"
    times = edited.stat()
    edited.write_text("2")
    os.utime(edited, ns=(times.st_atime_ns, times.st_mtime_ns))
    again, in_place = project.cli("retry"), project.run("true")
    assert again.snapshot("before")["tree"] == independent.digest(independent.scan(edited.parent))
    assert in_place.snapshot("before")["tree"] == first.snapshot("before")["tree"] != again.snapshot("before")["tree"]
