"""What `prune` must keep or remove besides a run's objects, and `verify --all`. These start from a saved state."""

import os
import shutil

import pytest

from supervisor import limits
from support.inprocess import call
from support.project import REPOSITORY

PRUNED, OLDER, NEWER = "20261229-174156-3037", "20261229-174200-56d0", "20261229-174209-0c0a"
UNDO = "undo-20261229-174213-9735"


@pytest.fixture(autouse=True)
def saved_state(project):
    shutil.copytree(REPOSITORY / "tests/store/format-2", project.state)


def statuses(project):
    return {it["run"]: it["status"] for it in call(project, "verify", "--all", "--deep", "--json").json["runs"]}


def cut_at_a_line(data):
    return b"".join(data.splitlines(keepends=True)[:1])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (f"runs/{OLDER}/journal.jsonl", cut_at_a_line),
        (f"runs/{OLDER}/journal.jsonl", lambda data: data.replace(b'"time":"2026', b'"time":"2006', 1)),
        (f"runs/{OLDER}/journal.jsonl", lambda _: b""),
        (f"undo/{UNDO}/journal.jsonl", cut_at_a_line),
        ("store/packs/3318892325abecdff50af1cc.pack", lambda data: data[:18] + bytes([data[18] ^ 1]) + data[19:]),
        ("store/packs/cc0ee3f3f1f4121d5244e814.pack", lambda data: data[:-1]),
    ],
)
def test_damaged_run_is_named_and_is_whole_once_the_file_is_back(project, name, damage):
    original = (path := project.state / name).read_bytes()
    path.write_bytes(damage(original))
    affected = [run for run, status in statuses(project).items() if status == "altered"]
    said = call(project, "verify", "--all", "--deep")
    assert affected and said.code == 1 and all(run in said.out for run in affected)
    assert PRUNED not in affected

    done = call(project, "prune", "--keep", "3", "--json").json
    assert (done["pruned"], done["freed"], set(done["damaged"]) & set(affected) != set()) == ([], 0, True)
    path.write_bytes(original)
    assert set(statuses(project).values()) == {"authentic", "intact"}


def test_giving_up_a_damaged_run_lets_prune_free_the_store_again(project):
    (project.state / "runs" / OLDER / "journal.jsonl").write_bytes(b"")
    assert f"supervisor prune {OLDER}" in call(project, "prune", NEWER, UNDO).out
    assert any(project.state.glob("store/packs/*"))
    assert call(project, "prune", OLDER, "--json").json["damaged"] == []
    assert not any(project.state.glob("store/packs/*"))


def test_pinned_run_stays_whole_until_it_is_unpinned(project):
    assert call(project, "pin", OLDER).code == 0
    assert "pinned" in call(project, "show", OLDER).out and call(project, "show", OLDER, "--json").json["pinned"]
    done = call(project, "prune", OLDER, "--keep", "0", "--max-size", "1B", "--records", "--json").json
    assert (done["pinned"], statuses(project)) == ([OLDER], {OLDER: "authentic"})
    assert call(project, "verify", OLDER, "--deep", "--json").json["deep"]["read"] > 4
    assert call(project, "unpin", OLDER).code == 0
    assert call(project, "prune", "--keep", "0", "--json").json["pruned"] == [OLDER]


def test_content_folders_are_counted_and_removed_but_no_link_to_elsewhere_is_followed(project):
    runs, mine = project.state / "runs", project.write(project.outside / "mine/tmp/file", "mine")
    moved = project.write(project.outside / OLDER / "kept/model", bytes(50_000))
    (runs / OLDER / "kept").symlink_to(moved.parent)
    (runs / OLDER / "tmp").symlink_to(mine.parent)
    saved = project.write(runs / NEWER / "tmp/locked/out", bytes(30_000))
    (saved.parent / "link").symlink_to(mine.parent)
    os.link(mine, saved.parent / "hard")
    mine.chmod(0o400)
    saved.parent.chmod(0o500)

    done = call(project, "prune", "--max-size", "60kB", "--json").json
    assert (done["pruned"], 50_000 <= done["freed"] < 55_000, saved.exists()) == ([OLDER], True, True)
    assert not (project.outside / OLDER).exists() and not any(path.is_symlink() for path in (runs / OLDER).iterdir())
    assert call(project, "prune", "--keep", "0", "--json").json["freed"] > 30_000
    assert not os.path.lexists(runs / NEWER / "tmp")
    assert (mine.read_text(), mine.stat().st_mode & 0o777) == ("mine", 0o400)


@pytest.mark.parametrize("name", ["store/packs/large.pack", f"runs/{NEWER}/kept/model"])
def test_large_store_is_mentioned_with_the_command_to_prune_it(project, monkeypatch, name):
    monkeypatch.setattr("supervisor.replay.disk_usage.ESTIMATE_SECONDS", 60)
    assert "supervisor prune" not in call(project, "show", NEWER).out
    os.truncate(project.write(project.state / name, ""), limits.MAX_UNMENTIONED_STORE_BYTES)
    assert "supervisor prune --max-size 5GiB" in call(project, "show", NEWER).out


def test_commands_do_not_pass_damaged_bytes_for_whole(project):
    journal = project.state / "runs" / OLDER / "journal.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-4]))
    assert "cut short" in call(project, "diff", OLDER).err
    for path in project.state.glob("store/packs/*"):
        path.write_bytes(path.read_bytes().replace(b"third", b"thirb"))
    assert call(project, "diff", NEWER).code == 1

    (key := project.state / "key.pem").unlink()
    assert call(project, "key").code == 0
    pem = key.read_bytes()
    key.write_bytes(pem[:70] + (b"A" if pem[70:71] != b"A" else b"B") + pem[71:])
    assert "is damaged" in call(project, "key").err
