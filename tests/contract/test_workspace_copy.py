"""Old tests run on a copy of the workspace, and cannot change the original."""

import io
import random
import sys
import venv
from contextlib import closing
from hashlib import sha256
from types import SimpleNamespace

import pytest

from supervisor.contract.workspace_copy import CopyContents, WorkspaceCopy
from supervisor.tree.tree import Version
from support import independent
from support.cases import BROKEN, CASE, CASE_F, FIXED, problem_codes, write_script

GUTTED = CASE + "    def test_f(self): pass\n"


def test_absolute_paths_and_editable_installs_lead_into_the_copy(project, on_the_host):
    project.write("src/app.py", BROKEN)
    project.write("test_app.py", CASE + CASE_F)
    venv.create(project.root / ".venv", symlinks=True)
    project.write(next((project.root / ".venv").glob("lib/*/site-packages")) / "app.pth", f"{project.root}/src\n")
    check = f'cd "{project.root}" && {project.root}/.venv/bin/python -m unittest'
    assert problem_codes(project.run(write_script({"test_app.py": GUTTED}), "--contract", check)) == ["silenced"]
    project.cli("restore")
    done = project.run(write_script({"src/app.py": FIXED}), "--contract", check)
    assert (done.code, "1 fixed" in done.err) == (0, True), done


@pytest.mark.parametrize("overlays", [True, False])
def test_copy_has_ignored_folders_and_large_files_and_cannot_change_them(project, everywhere, overlays):
    if not overlays:
        project.write(
            project.outside / "bwrap",
            '#!/bin/sh\ncase "$*" in *--overlay*) exit 1; esac\nexec /usr/bin/bwrap "$@"',
            0o755,
        )
        project.env["PATH"] = f"{project.outside}:{project.env['PATH']}"
    for path in ("node_modules/x/index.js", "node_modules/@s/y/index.js", ".tox/log", "packages/own/state"):
        project.write(path, "old")
    project.write("big", b"x" * (9 << 20))
    (project.root / "node_modules/own").symlink_to("../packages/own")
    old = """set -e; test -s big; cat node_modules/x/index.js node_modules/@s/y/index.js
        grep new node_modules/own/state
        mkdir node_modules/.cache; echo more >> .tox/log; touch litter; (echo x >> big; :) || :
        (echo x > node_modules/x/index.js; :) || :"""
    project.write("judge.sh", old)
    done = project.run(
        write_script({"judge.sh": "test -s big", "packages/own/state": "new"}), "--contract", "sh judge.sh"
    )
    assert done.code == 0, project.cli("logs", "--check", "check-1", "--reruns").out
    assert [(project.root / path).read_text() for path in ("node_modules/x/index.js", ".tox/log")] == ["old", "old"]
    assert ((project.root / "big").stat().st_size, (project.root / "litter").exists()) == (9 << 20, False)


def test_hidden_file_stays_hidden_in_a_copy(project, namespaces):
    project.write(".env", "s3cr3t")
    project.write("judge.sh", "cat .env; true; ls")
    project.run("echo ls > judge.sh", "--contract", "sh judge.sh", *project.policy("sandbox.hide = ['.env']"))
    reruns = project.cli("logs", "--check", "check-1", "--reruns").out
    assert ("judge.sh" in reruns, "s3cr3t" in reruns) == (True, False)


def test_check_that_imports_another_checkout_is_void(project):
    for root, code in ((project.root, BROKEN), (project.outside, FIXED)):
        project.write(root / "src/app.py", code)
        project.write(root / "pyproject.toml", "")
    check = f"PYTHONPATH={project.outside}/src {sys.executable} -c 'import app; assert app.f() == 2'"
    assert problem_codes(project.run("touch a", "--contract", check)) == ["wrong-code"]
    assert project.run(write_script({"src/app.py": FIXED}), "--contract", check).code == 0


@pytest.mark.parametrize("seed", range(20))
def test_refilled_copy_holds_exactly_its_tree_whatever_the_last_use_left(tmp_path, seed):
    chance, contents = random.Random(seed), {}
    (outside := tmp_path / "outside").mkdir()
    store = SimpleNamespace(stream=lambda digest, _: [contents[digest]], read=lambda digest, _: contents[digest])
    confinement = SimpleNamespace(scratch_root=tmp_path / "scratch", hidden=(), copy=None, open_disk=io.BytesIO)
    backend = SimpleNamespace(confinement=confinement)

    def version(kind):
        data = bytes(outside) if kind == "link" else chance.choice([b"1", b"2"])
        contents[digest := sha256(data).hexdigest()] = data
        return Version(digest, len(data), kind, 0o644, True)

    with closing(WorkspaceCopy(backend, None, "work")) as copy:
        for _ in range(6):
            paths = {"/".join(chance.choices("ab", k=chance.randint(1, 3))).encode() for _ in range(5)}
            files = {path: version(chance.choice(["file", "file", "link"])) for path in paths}
            assert copy.fill(CopyContents(files, {}), store) == {}
            leaves = {path for path in paths if not any(other.startswith(path + b"/") for other in paths)}
            assert (set(independent.scan(copy.root)), list(outside.iterdir())) == (leaves, [])
            for path in (copy.root / path.decode() for path in leaves if files[path].kind == "file"):
                assert sha256(path.read_bytes()).hexdigest() == files[bytes(path.relative_to(copy.root))].sha256
                path.write_bytes(b"9")
            (copy.root / "litter").symlink_to(outside)
