"""Git, pip, uv, npm and cargo work inside the sandbox. benchmarks/tools.py tries many more tools."""

import json
import os
import platform
import sys
import zipfile

import pytest

from support.acts import refused
from support.needs import need_programs

COMMIT = "touch a && git add a && git commit -qm made-inside && git log -1 --format=%s"
CHECKOUTS = {
    "worktree": "git init -q main; git -C main commit -qm a --allow-empty; git -C main worktree add -q ../here",
    "bare": "git init -q src; git -C src commit -qm a --allow-empty; git clone -q --bare src main/.git;"
    "git -C main/.git worktree add -q ../../here",
    "submodule": "git init -q src; git -C src commit -qm a --allow-empty; git init -q main;"
    "git -C main -c protocol.file.allow=always submodule add -q ../src sub; ln -s main/sub here",
}


@pytest.mark.parametrize("kind", CHECKOUTS)
def test_commit_works_and_the_rest_of_the_repository_is_read_only(project, on_the_host, kind):
    assert project.execute("sh", "-ec", CHECKOUTS[kind]).code == 0
    main, here = project.root / "main", {"cwd": project.root / "here"}
    done = project.run(COMMIT, **here)
    assert (done.code, done.out, done.data("finding")) == (0, "made-inside\n", []), done
    assert any("/.git/" in path for path in done.one("sandbox.start")["writable"])
    assert refused(project, f"touch {main}/f || touch {main}/.git/hooks/h || echo >> {main}/.git/config", **here)


def test_git_file_that_points_at_another_repository_grants_nothing(project):
    assert project.execute("sh", "-ec", CHECKOUTS["worktree"], cwd=project.outside).code == 0
    project.write(".git", f"gitdir: {project.outside}/main/.git/worktrees/here\n")
    assert refused(project, f"touch {project.outside}/main/.git/refs/x")


def test_agent_caches_are_not_shared_with_other_workspaces(project):
    cache = project.run("echo x > ~/.cache/f; echo ~/.cache").out.strip()
    assert project.execute("cat", f"{cache}/f").out == "x\n"
    assert project.run(f"cat {cache}/f", "-C", project.outside).code != 0
    assert not (project.home / ".cache").exists()


def test_pip_and_uv_install_into_a_new_environment_and_an_active_one_is_used(project, on_the_host):
    need_programs("python3")
    with zipfile.ZipFile(project.root / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    script = """set -e; python -c 'import sys; print(sys.prefix)'
        uv venv -q --offline .venv; uv pip install -q --offline -p .venv tiny-*.whl; .venv/bin/python -c 'import tiny'
        python -m pip install -q --no-index --target node_modules/lib tiny-*.whl; ls node_modules/lib/tiny.py"""
    done = project.run(script, env={"VIRTUAL_ENV": sys.prefix})
    assert (done.code, done.out.split()[0], done.data("guard.denied")) == (0, sys.prefix, []), done


def test_npm_installs(project, on_the_host):
    need_programs("npm")
    project.write("dep/package.json", json.dumps({"name": "dep", "version": "1.0.0"}))
    project.write("package.json", "{}")
    quiet = "--offline --no-audit --no-fund --no-update-notifier"
    done = project.run(f"npm pack {quiet} ./dep && npm install {quiet} dep-1.0.0.tgz && ls ~/.npm/_cacache")
    assert (done.code, (project.root / "node_modules/dep").is_dir()) == (0, True), done


def test_cargo_builds_with_the_users_configuration(project, on_the_host):
    need_programs("/usr/bin/cargo")
    project.write(project.home / ".cargo/config.toml", '[build]\ntarget-dir = "built"\n[net]\noffline = true')
    project.write("Cargo.toml", '[package]\nname = "tiny"\nversion = "0.1.0"')
    project.write("src/main.rs", 'fn main() { println!("built"); }')
    done = project.run("CARGO_TARGET_DIR=target cargo run -q && grep -c offline ~/.cargo/config.toml")
    assert (done.code, done.out) == (0, "built\n1\n"), done


def test_uv_finds_a_python_that_it_installed_outside(project):
    need_programs("uv")
    name = f"cpython-{platform.python_version()}-linux-{platform.machine()}-gnu"
    folder = project.home / ".local/share/uv/python" / name / "bin"
    folder.mkdir(parents=True)
    (folder / "python{}.{}".format(*sys.version_info)).symlink_to(os.path.realpath(sys.executable))
    done = project.run("uv python find --offline --managed-python")
    assert name in done.out, done


def test_node_modules_names_the_store_of_whoever_uses_pnpm(project):
    note = '{\n  "storeDir": "/users/store/v10",\n  "virtualStoreDir": ".pnpm"\n}'
    ours, linked = (
        project.write("node_modules/.modules.yaml", note),
        project.write(project.outside / ".modules.yaml", note),
    )
    project.write("linked/package.json", "{}").with_name("node_modules").symlink_to(project.outside)
    same = 'grep -F "$(sed -n s/^store-dir=//p ~/.config/pnpm/rc)/v10" node_modules/.modules.yaml | grep -q private/'
    new = "mkdir -p web/node_modules && cp node_modules/.modules.yaml web/node_modules"
    done = project.run(f"{same} && {new} && grep -q /users/ {linked}", "--contract", same)
    assert (done.outcome, ours.read_text()) == ("passed", note), done
    assert (
        f'"{project.home}/.local/share/pnpm/store/v10"' in (project.root / "web/node_modules/.modules.yaml").read_text()
    )


def test_changing_pnpms_store_does_not_pass_for_an_install(project):
    project.write("node_modules/.modules.yaml", "storeDir: /users/store/v10\n")
    project.write("node_modules/dep/index.js", "")
    assert project.run("echo 1 > node_modules/dep/index.js", "--contract", "true").outcome == "review"


def test_refused_install_names_the_whole_environment(project):
    project.write(project.home / ".virtualenvs/app/pyvenv.cfg", "")
    project.write(project.home / ".virtualenvs/app/bin/old", "")
    assert "--allow-write ~/.virtualenvs/app\n" in project.run("touch ~/.virtualenvs/app/bin/new").err


def test_cherry_pick_and_deleting_a_branch_work_in_a_worktree(project, namespaces):
    assert project.execute("sh", "-ec", CHECKOUTS["worktree"]).code == 0
    script = f"""set -e; git checkout -qb side; {COMMIT}; git checkout -q here; git cherry-pick side; git branch -D side
        ! git status | grep cherry-picking"""
    done = project.run(script, cwd=project.root / "here")
    assert (done.code, "packed-refs" in done.err) == (0, False), done
    redirect = project.run(f"echo .. > {project.root}/main/.git/commondir", cwd=project.root / "here")
    assert redirect.findings("git-hook")


@pytest.mark.parametrize("hooks", [".git/own", ".git/modules/lib/hooks", "../outside/.git/hooks"])
def test_hooks_outside_the_projects_files_are_read_only(project, namespaces, hooks):
    script = f"git init -q . && git init -q ../outside && git config core.hooksPath .git/own && mkdir -p {hooks}"
    assert project.execute("sh", "-c", script).code == 0
    assert refused(project, f"touch {hooks}/pre-commit", "--allow-write", "../outside/.git")
