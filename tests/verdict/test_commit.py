"""verify --commit and --contract."""

import pytest

import supervisor
from support import independent
from support.inprocess import call
from support.project import Project

CONTRACT = '[contract]\nprotect = ["tests/"]\n[[contract.check]]\nrun = "test -e a"\n'


@pytest.fixture(scope="module")
def signer(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("demands"))
    project.write("supervisor.toml", CONTRACT)
    project.git_init()
    project.write("extra", "the user's own")
    project.done = project.run("echo 1 > a; mkdir d; seq 400000 > \"d/$(printf 'n\\n\\351')\"; ln -s a l")
    assert project.execute("sh", "-c", "git add a d l && git commit -qm work && git tag work").code == 0
    for name, flags in (("closed", []), ("open", ["--reveal", "contract.declare"])):
        call(project, "receipt", "-o", project.outside / name, *flags)
    return project


def commit(signer, script):
    done = signer.execute("sh", "-ec", f"git checkout -qf work; {script}; git commit -qm other; git rev-parse HEAD")
    assert done.code == 0, done
    return done.out.strip()


def test_commit_is_what_was_judged_and_the_files_beside_it_are_listed(signer, project):
    done = call(signer, "verify", "--commit", "work", cwd=signer.root / "d")
    assert (done.code, "4 of 4 files match" in done.out, "extra     extra" in done.out) == (0, True, True), done
    call(signer, "export", "-o", project.root / "e.zip")
    key = project.write("key", call(signer, "key").out)
    elsewhere = call(project, "verify", "e.zip", "--key", key, "--commit", "work", "-C", signer.root, "--json")
    assert (elsewhere.code, elsewhere.json["commit"]["beside"]) == (0, ["extra"])
    for rev in ("nothing", "--output=x", "work:a"):
        assert "has no commit" in call(signer, "verify", f"--commit={rev}").err
    assert "no repository" in call(signer, "verify", "--commit", "work", cwd=signer.outside).err


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("echo 2 > a; git add a", 4),
        ("chmod +x a; git add a", 4),
        ("touch more; git add more", 4),
        ("mkdir node_modules; touch node_modules/x; git add -f node_modules", 3),
        ("printf 'version https://git-lfs.github.com/spec/v1\\noid sha256:%s\\nsize 2\\n' ONE > a; git add a", 0),
    ],
)
def test_commit_that_differs_is_not_met(signer, script, code):
    assert (
        call(signer, "verify", "--commit", commit(signer, script.replace("ONE", independent.sha(b"1\n")))).code == code
    )


def test_git_replace_cannot_substitute_a_commits_file(signer):
    other = commit(signer, "echo 3 > a; git add a")
    assert signer.execute("sh", "-c", "git replace $(git rev-parse HEAD:a work:a); git show HEAD:a").out == "1\n"
    assert call(signer, "verify", "--commit", other).code == 4


def test_receipt_shows_a_commit_only_if_it_is_the_whole_tree(signer):
    assert call(signer, "verify", signer.outside / "closed", "--commit", "work").code == 3
    assert call(signer, "verify", signer.outside / "closed", "--commit", commit(signer, "git add extra")).code == 0


def test_commit_that_lacks_a_file_of_the_agents_is_not_met_in_any_clone(project):
    project.write(".gitignore", "*.tmp\r\n/app/build/\r\n")
    project.write("app/lib/.gitignore", "# generated\n[z-a]\nbad\\\n/made\n!keep.tmp\n")
    project.write("app/obsolete", "")
    project.git_init()
    app = project.root / "app"
    script = """mkdir -p build htmlcov lib/deep; echo '*' > htmlcov/.gitignore; rm obsolete
        touch a.tmp build/x htmlcov/index.html lib/made lib/deep/made lib/keep.tmp helper.py"""
    assert project.run(script, "--contract", "touch by-check", cwd=app).code == 0
    assert project.execute("sh", "-c", "echo helper.py >> .git/info/exclude; git commit -qam work").code == 0
    call(project, "export", "-o", export := project.outside / "run.zip")
    call(project, "receipt", "-o", receipt := project.outside / "run.json")

    here = call(project, "verify", "--commit", "HEAD", cwd=app)
    assert (here.code, "missing   helper.py" in here.out, "git add" in here.err) == (4, True, True), here
    stranger = Project(project.base / "stranger")
    key = stranger.write("../key.pem", call(project, "key").out)
    assert stranger.execute("git", "clone", "-q", project.root, ".").code == 0
    there = call(stranger, "verify", export, "--key", key, "--commit", "HEAD", "-C", "app", "--json")
    assert (there.code, there.json["commit"]["uncommitted"]) == (4, ["helper.py", "lib/deep/made", "lib/keep.tmp"])
    assert call(stranger, "verify", receipt, "--key", key, "--commit", "HEAD", "-C", "app").code == 3

    assert project.execute("sh", "-c", "git add -f app/helper.py; git add app/lib; git commit -qm rest").code == 0
    assert call(project, "verify", "--commit", "HEAD", cwd=app).code == 0


def test_contract_is_the_one_in_the_file(signer, project, monkeypatch):
    saved = project.write("c.toml", "\ufeff" + CONTRACT.replace("\n", "\r\n\r\n").replace("protect", "PROTECT"))
    assert call(signer, "verify", "--contract", saved).code == 0
    assert call(signer, "verify", signer.outside / "open", "--contract", "supervisor.toml").code == 0
    closed = call(signer, "verify", signer.outside / "closed", "--contract", saved)
    assert (closed.code, "--reveal contract.declare" in closed.err) == (3, True)
    others = [
        ("test -e a", "pytest"),
        ('"tests/"', '"tests/", "Makefile"'),
        ('"tests/"', ""),
        ("run =", 'timeout = "1s"\nrun ='),
    ]
    for old, new in others:
        other = project.write("c.toml", CONTRACT.replace(old, new))
        assert [call(signer, "verify", run, "--contract", other).code for run in ("last", signer.outside / "open")] == [
            4,
            4,
        ]
    monkeypatch.setenv("SUPERVISOR_HOME", str(signer.state))
    with pytest.raises(supervisor.RequirementNotMet, match="differs"):
        supervisor.verify(signer.done.id, contract=other)
