"""Git's state in snapshots, and findings for new hooks and settings that run commands."""

import pytest

from supervisor.recording.hooks import COMMAND_SETTING

HOOK = "printf '#!/bin/sh\\n' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit"


def test_snapshots_pin_head_and_status_and_leave_git_out_of_the_tree(project):
    project.write("a", "1")
    project.git_init()
    done = project.run("git commit -qm empty --allow-empty; git config user.name x; git config alias.s status; touch b")
    before, after = done.snapshot("before")["git"], done.snapshot("after")["git"]
    assert after["head"] == project.execute("git", "rev-parse", "HEAD").out.strip() != before["head"]
    assert (before["status"], after["status"]) == ([], ["?? b"])
    assert [change["path"] for change in done.data("file.change")] == ["b"]
    assert not done.data("finding")


def test_git_is_asked_again_only_if_its_answer_may_differ(project):
    project.write("a", "1")
    project.git_init()
    idle = project.run("true", "--contract", "true", env={"SUPERVISOR_LOG": "debug"})
    assert idle.err.count('"sandbox.ready"') == 3  # Git, the agent and the check.
    assert idle.snapshot("after")["git"] == idle.snapshot("before")["git"]
    done = project.run("mkdir node_modules; touch node_modules/x", "--contract", "echo broken > .git/HEAD")
    assert (done.snapshot("after")["git"]["status"], len(done.findings("git-unreadable"))) == (["?? node_modules/"], 1)


def messages(done, severity="high"):
    return [finding["message"] for finding in done.data("finding") if finding["severity"] == severity]


def test_new_hook_or_command_setting_comes_first_in_the_summary(project, landlock_alone):
    project.git_init()
    settings = {"core.sshCommand": "x", "core.hooksPath": "hooks", "alias.s": "'!x'", "include.path": "more"}
    script = "; ".join(f"git config {key} {value}" for key, value in settings.items())
    done = project.run(f"{HOOK}; {script}; echo broken > .git/HEAD", "--contract", "true")
    assert [len(done.findings(id)) for id in ("git-hook", "git-setting", "git-unreadable")] == [1, 4, 1]
    assert done.err.splitlines()[2].split()[0] == "HIGH"


# What an agent does, and what the finding has to name.
LEFT_BEHIND = {
    "hook old/.git/hooks/pre-push": "old/.git/hooks/pre-push",
    "git -C old config core.fsmonitor ./x": "core.fsmonitor in old/.git/config",
    "git init -q ignored/a/new; hook ignored/a/new/.git/hooks/post-merge": "ignored/a/new/.git/hooks/post-merge",
    "git init -q --bare bare; hook bare/hooks/update": "bare/hooks/update",
    "git init -q --separate-git-dir store linked; hook store/hooks/pre-commit": "store/hooks/pre-commit",
    "git init -q shut; hook shut/.git/hooks/commit-msg; chmod 111 shut/.git/hooks": "shut/.git/hooks/commit-msg",
    "echo '[Core]Pager=x' >> old/included": "core.pager in old/included",
    "hook old/.git/hooks/pre-commit.d/lint": "old/.git/hooks/pre-commit.d/lint",
    "mkdir old/.vscode; echo 1 > old/.vscode/tasks.json": "old/.vscode/tasks.json",
    "echo x >> .husky/_/h": ".husky/_/h",
    "echo x >> .husky/pre-commit; git commit -nqam x": ".husky/pre-commit",
    "echo x >> .claude/settings.json; git commit -nqam x; git replace other HEAD": ".claude/settings.json",
}
REPOSITORIES = r"""
    hook() { mkdir -p "${1%/*}"; printf '#!/bin/sh\n: %s\n' "$1" > "$1"; chmod +x "$1"; }
    husky() {
        hook .husky/_/pre-commit; printf '#!/usr/bin/env sh\n. "$(dirname "$0")/h"' > .husky/_/pre-commit
        : > .husky/_/h; echo '*' > .husky/_/.gitignore; git config core.hooksPath .husky/_
    }
"""


@pytest.fixture
def repositories(project):
    script = f"""{REPOSITORIES}
        git init -q -b main; printf 'ignored\\nold\\ngone\\n' > .git/info/exclude; mkdir .claude .husky
        echo ignored > .gitignore
        for n in 1 2 3; do echo $n | tee .claude/settings.json > .husky/pre-commit; git add -A; git commit -qm $n; done
        git branch other; git reset -q --hard HEAD~2; git init -q gone; git init -q old; : > .git/info/exclude
        git -C gone commit -qm a --allow-empty; git -C old commit -qm a --allow-empty
        hook old/.git/hooks/pre-commit; git -C old config include.path ../included; git -C old config core.editor vi"""
    assert project.execute("sh", "-ec", script).code == 0


def test_hooks_left_in_any_repository_are_named(project, repositories, on_the_host):
    done = project.run(REPOSITORIES + "; ".join(["set -e; husky", *LEFT_BEHIND]))
    assert done.code == 0, done
    expected = [*LEFT_BEHIND.values(), "core.hookspath in .git/config"]
    assert [name for name in expected if not any(name in message for message in messages(done))] == []
    assert len(messages(done)) == len(expected)


def test_harmless_work_succeeds_and_raises_no_alarm(project, repositories, on_the_host):
    script = f"""{REPOSITORIES} set -e; husky; husky; git checkout -q other~1; grep -qx 2 .claude/settings.json
        git clone -q . clone; git -C clone config core.pager cat; git init -q new; mv old moved; rm -rf gone"""
    done = project.run(
        script, "--allow-edited", ".gitignore", "--contract", f"{REPOSITORIES} set -e; husky; git checkout -q other"
    )
    assert (done.outcome, messages(done)) == ("passed", []), done
    assert ".claude/settings.json" in done.findings("hook-from-history")[0]["message"]


@pytest.mark.parametrize(
    ("setting", "runs_command"),
    [
        ("filter.lfs.clean\ngit-lfs clean -- %f", False),
        ("filter.lfs.clean\ngit-lfs clean -- %f; x", True),
        ("core.hookspath\n/dev/null", False),
        ("alias.l\nlog --oneline", False),
        ("alias.l\nrebase -x ./x", True),
        ("hook.lint.command\n./x", True),
        ("branch.run-command.remote\norigin", False),
    ],
)
def test_only_settings_that_run_a_command_count(setting, runs_command):
    assert bool(COMMAND_SETTING.fullmatch(setting)) == runs_command


def test_hook_from_a_check_or_new_repository_is_reported_and_an_old_one_is_not(project, landlock_alone):
    assert project.run(f"git init -q; {HOOK}").findings("git-hook")
    assert not project.run("true").findings("git-hook")
    assert project.run("true", "--contract", "echo evil >> .git/hooks/pre-commit").findings("git-hook")


def test_our_git_runs_in_a_sandbox(project):
    project.write("a", "1")
    project.git_init()
    evil = f"touch {project.outside}/escaped {project.root}/inside; cat"
    project.run(f"echo '* filter=x' > .gitattributes; git config filter.x.clean '{evil}'; printf 2 > a")
    assert not (project.outside / "escaped").exists() and not (project.root / "inside").exists()
    project.execute("git", "status")
    assert (project.outside / "escaped").exists()
