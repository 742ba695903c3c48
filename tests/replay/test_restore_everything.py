"""Whatever a run destroys comes back: git, large files, ignored folders, empty folders and modes."""

import contextlib
import fcntl
import os
import random
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.inprocess import call
from support.project import REPOSITORY, SUPERVISOR, until

LARGE = 1_100_000
SMALL_KEEP = "record.keep = 2000"
HISTORY = """
git init -q -b main && echo shared.txt > .gitignore && echo 'node_modules\nmine-*' >> .gitignore && git add . &&
git commit -qm one && git tag v1 && git checkout -qb topic && echo 2 > src/t && git add . && git commit -qm two &&
git checkout -q main && echo 3 > src/b && git commit -qam three && git pack-refs --all && git gc -q &&
git commit -q --allow-empty -m four && echo 4 >> src/b && git stash -q && echo 5 >> src/b && git stash -q &&
echo staged > src/s && git add src/s
"""
GIT_STATE = """
git fsck --no-dangling 2>&1; git symbolic-ref HEAD; git for-each-ref; git stash list; git ls-files -s
git config -l --local
"""


def scan(root):
    found = {}
    for path in Path(root).rglob("*"):
        if ".git" not in path.relative_to(root).parts:
            mode = path.lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and hash(path.read_bytes())
            found[str(path.relative_to(root))] = oct(mode), content
    return found


def git_state(project, **options):
    return project.execute("sh", "-c", GIT_STATE, **options).out.splitlines()


def shell(project, script, **options):
    done = project.execute("sh", "-ec", script, **options)
    assert done.code == 0, done
    return done.out.strip()


@pytest.fixture
def repository(project):
    for name in ("src/a", "src/b", "node_modules/p/index.js", "node_modules/q.js", "private/note"):
        project.write(name, name, 0o640)
    project.write("unstored", "u" * 5000)
    project.write("large", os.urandom(LARGE))
    project.write("node_modules/large", os.urandom(LARGE))
    project.write("shared.txt", "first\n" + "line\n" * 5)
    (project.root / "empty").mkdir()
    (project.root / "private").chmod(0o700)
    (project.root / "link").symlink_to("src/a")
    for name in ("src/linked", "node_modules/linked"):
        os.link(project.write(project.outside / name, "outside"), project.root / name)
    shell(project, HISTORY)
    return project


def edit_from_outside(project, rng, number, edits, refs):
    """Make one edit, and remember it."""
    if rng.random() < 0.2:
        script = f"export GIT_DIR=.git; git update-ref refs/heads/mine-{number} $(git commit-tree -m x HEAD^{{tree}})"
        if project.execute("sh", "-c", script).code == 0:
            refs.append(f"refs/heads/mine-{number}")
    elif rng.random() < 0.3 and (project.root / "shared.txt").exists():
        with open(project.root / "shared.txt", "r+") as file:
            file.write(f"{number:05}")
        edits["shared.txt"] = f"{number:05}\n" + "line\n" * 5
    elif (folder := project.root / rng.choice(["", "src", "node_modules"])).resolve() == folder:
        with contextlib.suppress(OSError):
            (folder / f"mine-{number}").write_text("mine")
            edits[str((folder / f"mine-{number}").relative_to(project.root))] = "mine"


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESTORE_SEEDS", "3"))))
def test_random_harm_is_undone_and_no_outside_edit_is_lost(repository, seed):
    project, rng, edits, refs = repository, random.Random(seed), {}, []
    start, start_git, outside = scan(project.root), git_state(project), scan(project.outside)
    lock_path = project.write(project.base / "lock", "")
    argv = [sys.executable, REPOSITORY / "tests/support/wrecker.py", str(seed), "40", lock_path]
    agent = project.start(argv, *project.policy(SMALL_KEEP))
    with open(lock_path) as lock:
        while not any(record.data("command.start") for record in project.records()):
            time.sleep(0.02)
        for number in range(12):
            fcntl.flock(lock, fcntl.LOCK_EX)
            edit_from_outside(project, rng, number, edits, refs)
            fcntl.flock(lock, fcntl.LOCK_UN)
            time.sleep(rng.random() / 20)
    assert project.finish(agent).code == 0
    assert scan(project.outside) == outside
    end, end_git = scan(project.root), git_state(project)

    restored = call(project, "restore", "--json")
    now = scan(project.root)
    assert restored.code == 0, restored
    assert {path: (project.root / path).read_text() for path in edits} == edits
    assert {path: now[path] for path in now.keys() - edits} == {path: start[path] for path in start.keys() - edits}
    git_now = git_state(project)
    assert [line for line in git_now if "mine-" not in line] == start_git
    assert sorted(line.split()[-1] for line in git_now if "mine-" in line) == sorted(refs)
    assert call(project, "restore", "--json").json["undo"] is None

    assert call(project, "restore", restored.json["undo"]).code == 0
    assert scan(project.root) == end
    assert git_state(project)[-5:] == end_git[-5:]


WRECK = (
    "echo x >> large; echo x >> src/linked; chmod 600 node_modules/linked; git stash clear; rm -rf .git * && mkdir new"
)


@pytest.mark.parametrize("who", ["sampled agent", "check"])
def test_what_is_not_traced_is_undone_too(repository, everywhere, who):
    project = repository
    start, start_git, outside = scan(project.root), git_state(project), scan(project.outside)
    command, flags = (WRECK, ["--recorder", "sample"]) if who == "sampled agent" else ("true", ["--contract", WRECK])
    done = project.run(command, *flags, *project.policy(SMALL_KEEP))
    assert "the repository was deleted" in done.err and "node_modules (4 removed)" in done.err, done
    assert scan(project.outside) == outside
    assert call(project, "restore").code == 0
    assert (scan(project.root), git_state(project)) == (start, start_git)


def test_without_supervisor_a_write_goes_through_a_hard_link_and_with_it_only_inner_links_stay(project):
    os.link(project.write(project.outside / "cached", "1"), project.root / "a")
    os.link(project.root / "a", project.root / "b")
    project.run("printf 2 >> a")
    assert [path.read_text() for path in (project.outside / "cached", project.root / "b")] == ["1", "12"]
    shell(project, "ln ../outside/cached c; printf 3 >> c")
    assert (project.outside / "cached").read_text() == "13"


def test_summary_tells_what_happened_to_git_and_a_worktrees_main_repository_is_restored(repository):
    project, tree = repository, repository.base / "tree"
    shell(project, f"git worktree add -qb side {tree}")
    start = git_state(project, cwd=tree)
    script = "git reset -q --hard HEAD~2; git commit -q --allow-empty -m x; git branch -qD topic; git stash drop -q"
    done = project.run(f"{script}; git checkout -qb new; echo 1 > f; git add f; git commit -qm f", cwd=tree)
    for phrase in (
        "history of branch side rewritten: 2 commits dropped, 1 added",
        "branch topic deleted",
        "1 stash dropped",
        "2 commits on new branch new",
    ):
        assert phrase in done.err, done
    shell(project, "git branch mine")
    assert call(project, "restore", cwd=tree).code == 0
    assert [line for line in git_state(project, cwd=tree) if "mine" not in line] == start
    assert shell(project, "git branch --list mine") and shell(project, "git status --porcelain", cwd=tree) == ""


def test_branch_that_the_user_has_moved_since_stays_and_staged_work_too(repository):
    project = repository
    project.run("echo 1 > f; git add f; git commit -qm agent f")
    mine = shell(project, "git commit -qm mine; echo 2 > g; git add g; git rev-parse HEAD")
    done = call(project, "restore", "--json")
    assert [conflict["path"] for conflict in done.json["conflicts"]] == [".git/refs/heads/main"]
    assert shell(project, "git rev-parse HEAD; git diff --cached --name-status").split() == [mine, "D", "f", "A", "g"]


def test_new_repository_goes_whole_or_stays_whole(project):
    project.run("for r in used unused; do git init -q $r; git -C $r commit -q --allow-empty -m one; done")
    shell(project, "git -C used commit -q --allow-empty -m two; git -C unused status")
    assert call(project, "restore").code == 1
    assert os.listdir(project.root) == ["used"] and shell(project, "git -C used rev-list --count HEAD") == "2"


def test_deleted_large_file_is_kept_as_a_link_and_damage_to_it_is_found(project):
    inode = project.write("data", os.urandom(LARGE)).stat().st_ino
    project.write("opened", os.urandom(LARGE))
    done = project.run(": >> opened; rm data; echo new > data", *project.policy(SMALL_KEEP))
    (kept,) = (done.path / "kept").iterdir()
    assert kept.stat().st_ino == inode
    assert call(project, "verify", "--deep").code == 0
    with open(kept, "r+b") as file:
        file.write(b"damage")
    assert call(project, "verify", "--deep").code == 1
    restored = call(project, "restore", "--json")
    assert restored.json["skipped"] == [{"path": "data", "why": "its saved copy is damaged"}]
    assert (project.root / "data").read_text() == "new\n"


def test_what_the_agent_locked_with_chmod_is_restored(project):
    for name in ("d/e/f", "g"):
        project.write(name, name)
    start = scan(project.root)
    project.run("echo x > d/e/f; touch d/new; chmod 0 d/e/f d/e d g")
    assert call(project, "restore").code == 0
    assert scan(project.root) == start


def test_killed_run_is_restored_from_what_it_had_kept(repository):
    project = repository
    start, start_git = scan(project.root), git_state(project)
    agent = project.start("rm -rf .git node_modules large empty; echo up > up; sleep 600", *project.policy(SMALL_KEEP))
    until(lambda: any(record.changes("up") for record in project.records()))
    agent.kill()
    agent.wait()
    assert project.cli("restore").code in (0, 1)
    assert ({k: v for k, v in scan(project.root).items() if k != "up"}, git_state(project)) == (start, start_git)


def test_killed_restore_leaves_nothing_behind(project):
    for number in range(300):
        project.write(f"d{number % 3}/f{number}", str(number))
    start = scan(project.root)
    project.run("rm -r d*")
    with subprocess.Popen([SUPERVISOR, "restore"], cwd=project.root, env=project.env) as restoring:
        while not list(project.root.glob("d0/*")) and restoring.poll() is None:
            pass
        restoring.kill()
    assert project.cli("restore").code == 0
    assert scan(project.root) == start


def test_hard_link_in_a_read_only_folder_leads_nowhere_outside(repository):
    outside = scan(repository.outside)
    done = repository.run("chmod 500 src; chmod 755 src/linked; echo x >> src/linked; stat -c %a src; chmod 755 src")
    assert (done.out, (repository.root / "src/linked").read_text()) == ("500\n", "outsidex\n"), done
    assert scan(repository.outside) == outside


def test_restored_index_names_no_tree_that_the_run_made_and_pruned(repository):
    shell(repository, "echo staged > staged; git add staged")
    start = git_state(repository)
    assert repository.run("git write-tree; git rm -q --cached staged; git gc -q --prune=now").code == 0
    assert call(repository, "restore").code == 0
    assert git_state(repository) == start
