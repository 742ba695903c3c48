"""Git's refs, index and stashes are read and written as git itself does it."""

import random
from contextlib import closing

import pytest

from supervisor.replay.merge import merge_list
from supervisor.tree.git_folder import INDEX, STASH, GitFolder, format_items, parse_items, split_git_path
from supervisor.tree.workspace import WorkspaceDisk


def git(project, *arguments):
    done = project.execute("git", *arguments)
    assert done.code == 0, done
    return done.stdout


@pytest.mark.parametrize(("version", "hash_name"), [(2, "sha1"), (3, "sha1"), (4, "sha1"), (4, "sha256")])
def test_index_is_split_and_rebuilt_without_loss(project, version, hash_name):
    rng, index = random.Random(version), project.root / ".git/index"
    git(project, "init", "-q", f"--object-format={hash_name}")
    for number in range(40):
        folders = [rng.choice(["a", "é b", "x" * 150]) for _ in range(rng.randrange(3))]
        project.write(
            "/".join([*folders, f"f{number}" + "y" * rng.randrange(9)]), str(number), rng.choice([0o644, 0o755])
        )
    git(project, "add", "-A")
    git(project, "write-tree")
    if version > 2:
        project.write("intended", "")
        git(project, "add", "-N", "intended")
    git(project, "update-index", f"--index-version={version}")
    listed, original = git(project, "ls-files", "-sz", "--debug"), index.read_bytes()
    items = parse_items(INDEX, original)
    assert [key[:-2] for key in items] == git(project, "ls-files", "-z").split(b"\0")[:-1]
    index.write_bytes(format_items(INDEX, items))
    assert git(project, "ls-files", "-sz", "--debug") == listed

    for _ in range(300):
        damaged = bytearray(original[: rng.choice([len(original), rng.randrange(1, len(original))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        assert isinstance(parse_items(INDEX, bytes(damaged)), dict)


def test_packed_and_loose_refs_and_stashes(project):
    project.write("f", "0")
    project.git_init()
    project.execute("sh", "-c", "git tag -am v v; git branch a; git branch b; git pack-refs --all; git branch c/d")
    stashes = []
    with closing(WorkspaceDisk(project.root)) as disk:
        folder = GitFolder(disk, b".git")
        for number in "123":
            project.write("f", number)
            git(project, "stash", "push", "-qm", number)
            stashes.append(folder.read(STASH))
        listed = dict(line.split()[::-1] for line in git(project, "show-ref").splitlines())
        assert folder.read_refs() == listed
        for name in (b"refs/tags/v", b"refs/heads/a", b"refs/heads/c/d"):
            folder.write(name, None, b"mark")
        folder.write(b"refs/heads/c", listed[b"refs/heads/b"], b"mark")
        folder.write(STASH, merge_list(STASH, stashes[1], stashes[2], stashes[0]), b"mark")
    assert git(project, "for-each-ref", "--format=%(refname:short)", "refs/heads/?", "refs/tags").split() == [
        b"b",
        b"c",
    ]
    assert [line[-1:] for line in git(project, "stash", "list").splitlines()] == [b"3", b"1"]
    assert git(project, "fsck", "--no-dangling") == b""


@pytest.mark.parametrize(
    "path",
    [
        ".git|HEAD",
        ".git|refs/heads/modules/x",
        "a/b/.git|index",
        ".git/@common/worktrees/w|HEAD",
        ".git/modules/a/b|refs/x",
    ],
)
def test_path_is_split_at_its_git_folder(path):
    assert split_git_path(path.replace("|", "/").encode()) == tuple(path.encode().split(b"|"))
    assert split_git_path(b"x.git/HEAD") is None
