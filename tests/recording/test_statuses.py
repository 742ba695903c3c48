import os
from contextlib import closing

from supervisor.recording.statuses import read_statuses
from supervisor.tree.workspace import WorkspaceDisk


def test_many_statuses_are_those_taken_one_by_one_and_follow_no_link(tmp_path):
    for name in ("work/a/b/c/d/f", "work/a/b/c-2/f", "work/a/b/f", "work/f", "git/refs/heads/main"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for link in ("work/link", "work/a/link", "work/a/b/link"):
        (tmp_path / link).symlink_to(tmp_path / "work/a/b/c")
    present = b"a a/b/c a/b/c/d/f a/b/c-2/f a/b/f a/b/link f .git/@common .git/@common/refs/heads/main".split()
    absent = b"link/d/f a/link/d/f a/b/link/d/f a/b/c/d/f/x a/b/c/gone/f a/gone/f gone".split()
    with closing(WorkspaceDisk(tmp_path / "work", tmp_path / "git")) as disk:
        descriptors = os.listdir("/proc/self/fd")
        found = read_statuses(disk, present + absent)
        assert found == {path: disk.status(path) for path in present} | dict.fromkeys(absent)
        assert all(found[path] for path in present) and os.listdir("/proc/self/fd") == descriptors
