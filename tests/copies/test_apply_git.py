"""`supervisor apply`: the commits of a private copy."""

import zlib
from pathlib import Path

import pytest

from support.inprocess import call

LINES = "".join(f"{number}\n" for number in range(1, 10))
WORK = """
set -e
sed -i s/^1$/one/ a; echo new > 'a "new" file'; git add .; git commit -qm first
sed -i s/^3$/three/ a; git commit -qam second; git tag done; git branch side HEAD~
echo loose > loose; echo 1 > out.log
"""


def sh(project, script, cwd=None):
    done = project.execute("sh", "-ec", script, cwd=cwd or project.root)
    assert done.code == 0, done
    return done.out.splitlines()


@pytest.mark.parametrize("layout", ["worktree", "subfolder"])
def test_commits_arrive_beside_the_users_own_work(project, layout):
    for name in ("a", "b", "sub/a", "sub/b"):
        project.write(name, LINES)
    project.write(".gitignore", "*.log\n")
    project.git_init()
    here = project.root / "sub" if layout == "subfolder" else project.base / "second"
    if layout == "worktree":
        sh(project, "git worktree add -q ../second")
        project.configure("sandbox.namespaces = false")
    done = project.run(WORK, "--copy", cwd=here)
    assert done.code == 0, done
    copy = Path(done.one("run.start")["copy"])
    (copy / "notes").touch()  # This keeps the copy.

    def apply(*flags):
        return call(project, "apply", done.id, "--force", "--json", *flags, cwd=here).json

    def check_and_undo(how, log, status):
        state = "git log --format=%s --first-parent; git status --porcelain . | sed s,sub/,,; git ls-files -s"
        before, report = sh(project, state, here), apply()
        assert report["commits"] == how, report
        assert sh(project, state + " > /dev/null; git fsck --no-dangling", here) == [*log, *status, "?? loose"]
        assert sh(project, "git show HEAD:./a | head -3; git log -1 --format=%s done", here) == [
            "one",
            "2",
            "three",
            "second",
        ]
        assert call(project, "restore", report["undo"], cwd=here).code == 0
        assert sh(project, state, here) == before

    if layout == "worktree":
        check_and_undo("fast-forward", ["second", "first", "start"], [])
    sh(project, "sed -i s/^5$/five/ a; git commit -qam mine; sed -i s/^7$/staged/ a b; git add a b; echo x >> a", here)
    check_and_undo("merge", [f"Merge the work of run {done.id}", "mine", "start"], ["MM a", "M  b"])
    if layout == "subfolder":
        sh(project, "git reset -q --soft HEAD~; git commit -q --amend -m amended", here)
        check_and_undo("rebase", ["second", "first", "amended"], [" M a"])
        sh(project, "cp a ../../a; sed -i s/^1$/uno/ a; git commit -qam clash; cp ../../a a", here)
        assert [item["path"] for item in apply()["conflicts"]] == ["a"]
        report = apply("--branch", "agent/work")
        assert sorted(item["path"] for item in report["left"]) == ["notes", "out.log"], report
        files = sh(project, "git log --format= --name-only -1 agent/work; git rev-list --count agent/work", here)
        assert files == ["sub/loose", "4"] and not (here / "loose").exists()
        assert "exists" in call(project, "apply", done.id, "--force", "--branch", "agent").err


def test_copys_settings_never_run_or_arrive_and_a_false_object_is_refused(project):
    project.write("a", LINES)
    project.git_init()
    project.write("draft", "1\n")
    sh(project, "git add draft")
    done = project.run("echo 2 > draft; git config alias.x '!false'" + WORK, "--copy")
    git = Path(done.one("run.start")["copy"]) / ".git"
    ran, config = project.outside / "ran", (project.root / ".git/config").read_text()
    project.write(git / "hooks/reference-transaction", f"#!/bin/sh\ntouch {ran}\n", 0o755)
    (blob,) = sh(project, "git rev-parse HEAD:a", git)
    file = git / "objects" / blob[:2] / blob[2:]
    real = file.read_bytes()
    file.chmod(0o644)
    file.write_bytes(zlib.compress(b"blob 6\0false\n"))
    report = call(project, "apply", "--force", "--json").json
    assert report["refused"] == "conflict" and "git refused" in report["conflicts"][0]["why"], report
    file.write_bytes(real)
    applied = call(project, "apply", "--force")
    assert "HIGH" in applied.out and "alias.x" in applied.out and not git.exists(), applied
    assert sh(project, "git status --porcelain; git fsck --no-dangling; git show :draft") == [
        "?? loose",
        "?? out.log",
        "2",
    ]
    assert (project.root / ".git/config").read_text() == config and not ran.exists()


def test_merge_in_a_sparse_partial_clone_has_the_identity_that_git_uses_there(project):
    for name in ("a", "b", "unfetched/c"):
        project.write(name, name + LINES)
    project.git_init()
    here = project.base / "clone"
    sh(project, "git config uploadpack.allowfilter true; git clone -q --filter=blob:none --sparse file://$PWD ../clone")
    for name, folder in (("here", here), ("elsewhere", "/nowhere")):
        project.write(project.home / name, f"[user]\nname = A\nemail = {name}@example.org\n")
        sh(project, f"git config --global includeIf.gitdir:{folder}/.path {project.home / name}")
    assert project.run("echo x >> a; git commit -qam agent", "--copy", cwd=here).code == 0
    sh(project, "echo 1 >> b; git stash -q; echo 2 >> b; git commit -qam mine; ! git stash pop", here)
    (conflict,) = call(project, "apply", "--force", "--json", cwd=here).json["conflicts"]
    assert "unresolved conflicts" in conflict["why"]
    sh(project, "git reset -q --hard", here)
    assert (
        call(project, "apply", "--force", "--json", cwd=here, env={"GIT_AUTHOR_EMAIL": ""}).json["commits"] == "merge"
    )
    assert sh(project, "git log -1 --format=%ae; git status --porcelain", here) == ["here@example.org"]
