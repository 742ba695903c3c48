"""A run moves or copies what its private copy only shows from the workspace."""

import pytest

from supervisor import limits
from support.inprocess import call

MOVE = "mv exp/env exp/old; mv exp renamed; true"


def files(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if not path.is_dir()}


@pytest.mark.parametrize("recorder", ["trace", "sample"])
def test_shown_folder_moves_with_its_files_or_not_at_all(project, on_the_host, recorder):
    project.write("exp/env/conda-meta/history", "kept")
    project.write("exp/note", "note")
    done = project.run(MOVE, "--copy", "--recorder", recorder)
    assert done.code == 0 and "someone else" not in done.err, done
    assert call(project, "apply", "--force").code == 0
    if "cannot mount overlays" in done.err:
        assert "Device or resource busy" in done.err
        assert files(project.root) == {"exp/env/conda-meta/history": "kept", "exp/note": "note"}
    else:
        assert files(project.root) == {"renamed/old/conda-meta/history": "kept", "renamed/note": "note"}


def test_shown_folder_stays_where_the_listener_makes_the_moves(project, landlock_alone):
    project.write("env/conda-meta/history", "kept")
    done = project.run("mv env old; echo new > note; mv note moved", "--copy", env={"SUPERVISOR_LANDLOCK_ABI": "1"})
    assert done.code == 0 and "Device or resource busy" in done.err, done
    assert call(project, "apply", "--force").code == 0
    assert files(project.root) == {"env/conda-meta/history": "kept", "moved": "new\n"}


def test_backup_that_is_only_a_link_does_not_cost_the_original(project):
    project.configure("sandbox.namespaces = false")
    project.write("out/model", bytes(size := limits.MAX_COPIED_FILE_BYTES + 1))
    project.run("cp -r out backup; echo new > out/model; ln -s model out/latest", "--copy")
    (conflict,) = call(project, "apply", "--force", "--json").json["conflicts"]
    assert conflict["path"] == "backup/model" and "only a link to out/model" in conflict["why"]
    assert (project.root / "out/model").stat().st_size == size
