"""`restore` leaves git in working order, whatever the user has done there since the run."""

from support.inprocess import call


def sh(project, script):
    done = project.execute("sh", "-ec", script)
    assert done.code == 0, done
    return done.out.split()


def test_no_branch_is_removed_under_the_user_and_no_ref_names_a_pruned_commit(project):
    project.write("a", "1\n")
    project.git_init()
    sh(project, "git branch packed; git branch lost $(git commit-tree -m lost HEAD^{tree}); echo 2 > a; git stash -q")
    assert project.run("git branch -D packed lost; git stash drop; git branch made; git branch unused").code == 0
    sh(project, "git checkout -q made; git gc -q --prune=now")
    report = call(project, "restore", "--json").json
    assert [item["path"] for item in report["conflicts"]] == [".git/refs/heads/made"]
    assert sorted(item["path"] for item in report["skipped"]) == [".git/refs/heads/lost", ".git/stash"]
    sh(project, "git rev-parse HEAD packed; git fsck; git gc -q")
    assert sh(project, "git for-each-ref refs/heads/lost refs/heads/unused refs/stash") == []


def test_first_commit_of_a_repository_is_undone(project):
    sh(project, "git init -q")
    assert project.run("git -c user.name=A -c user.email=a@example.org commit --allow-empty -m first").code == 0
    assert call(project, "restore").code == 0 and sh(project, "git for-each-ref") == []


def test_modes_of_reflogs_are_restored(project):
    project.write("a", "1\n")
    project.git_init()
    (log := project.root / ".git/logs/HEAD").chmod(0o644)
    assert project.run("chmod -R go= .git/logs").code == 0
    assert call(project, "restore").code == 0 and log.stat().st_mode & 0o777 == 0o644


def test_restore_of_a_partly_applied_copy_names_the_undo(project):
    project.run("touch a b", "--copy")
    undo = call(project, "apply", "last", "a", "--force", "--json").json["undo"]
    assert f"supervisor restore {undo}" in call(project, "restore").err
