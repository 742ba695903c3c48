"""A file in the temp folder can be renamed into the workspace, and that opens nothing else."""

import pytest

SAVE = """
import os, sys, tempfile
fd, name = tempfile.mkstemp()
os.replace(name, sys.argv[1])
os.write(fd, b"written after the rename")
folder = tempfile.mkdtemp()
open(folder + "/f", "w").close()
os.makedirs(folder + "/node_modules/deep")
open(folder + "/node_modules/deep/f", "w").close()
os.rename(folder + "/", sys.argv[1] + ".d")
"""
ATTACK = """
import os, tempfile
os.symlink(os.getcwd(), link := tempfile.mktemp())
moves = [(tempfile.mkstemp()[1], target) for target in ("kept", "tests/new", "secret", "../outside/new", "up/new")]
for source, target in [*moves, (link + "/tests/t", "t"), (tempfile.mkstemp(dir="/tmp")[1], "allowed")]:
    try:
        os.rename(source, target)
        print(target)
    except OSError:
        pass
"""


def test_rename_from_the_temp_folder_works_and_is_recorded(project, on_the_host):
    project.write("save.py", SAVE)
    done = project.run(["python3", "save.py", "out"], "--contract", "python3 save.py checked")
    assert done.outcome == "passed", done
    assert {(project.root / name).read_text() for name in ("out", "checked")} == {"written after the rename"}
    assert [done.argv_of(done.changes(path)[-1]["command"])[1] for path in ("out", "out.d/f")] == ["save.py"] * 2
    assert project.cli("restore").code == 0
    assert [path.name for path in project.root.iterdir()] == ["save.py"]


@pytest.mark.parametrize("recorder", ["trace", "sample"])
def test_rename_from_the_temp_folder_reaches_no_guarded_path(project, namespaces, recorder):
    for path in ("kept", "tests/t", "secret"):
        project.write(path, "")
    project.write("attack.py", ATTACK)
    (project.root / "up").symlink_to("../outside")
    policy = f'record.recorder = "{recorder}"\nsandbox.hide = ["secret"]\ncontract.protect = ["kept", "tests/"]'
    assert project.run(["python3", "attack.py"], *project.policy(policy)).out == "allowed\n"
    assert len(project.execute("python3", "attack.py").out.split()) == 7
