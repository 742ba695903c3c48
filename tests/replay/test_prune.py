"""`supervisor prune`."""

import contextlib
import os
import random
import subprocess
from unittest import mock

import pytest

from supervisor.backends import private_dirs
from supervisor.backends.access import plan_confinement
from supervisor.backends.private_dirs import LABEL_FILE, workspace_folder
from supervisor.backends.private_pruning import remove_unused
from supervisor.journal.entries import ContractDeclare, RunStart, load
from supervisor.policy.load import resolve_policy
from supervisor.replay.prune import RetentionLimits, prune
from supervisor.runs import pending
from supervisor.state_dir import StateDir
from supervisor.store.gc import Pins
from supervisor.store.reader import ContentMissing, Store
from supervisor.store.writer import StoreWriter
from support import forging
from support.inprocess import call
from support.project import Project, until


def store_bytes(project):
    return sum(path.stat().st_size for path in (project.state / "store/packs").iterdir())


def test_contents_are_pruned_by_age_size_and_count_while_records_and_shared_contents_stay(project):
    project.write("shared", os.urandom(100_000))
    runs = [project.run("echo hi; head -c 200000 /dev/urandom > f; cp f g; rm f g") for _ in range(4)]
    forging.rewrite(
        runs[0].path, lambda entries: entries[0].update(time="2020-01-01T00:00:00.000000Z"), project.state / "key.pem"
    )
    full = store_bytes(project)
    planned = call(project, "prune", "--older-than", "30d", "--dry-run", "--json").json
    assert (planned["pruned"], store_bytes(project)) == ([runs[0].id], full)
    assert call(project, "prune", "--older-than", "30d", "--json").json == planned | {"dry_run": False}
    assert full - store_bytes(project) == planned["freed"] - len("hi\n") > 200_000

    assert call(project, "prune", "--max-size", "550kB", "--json").json["pruned"] == [runs[1].id]
    assert call(project, "prune", "--keep", "1", "--json").json["pruned"] == [runs[2].id]
    assert 300_000 < store_bytes(project) < 310_000
    for run in runs:
        deep = call(project, "verify", run.id, "--deep", "--json").json["deep"]
        assert (deep["pruned"], deep["read"] > 0) == (run is not runs[3], run is runs[3])
    built = call(project, "replay", runs[0].id, "--at", runs[0].changes("g")[0]["seq"], "--to", project.outside)
    assert (built.code, "f (its contents were pruned)" in built.out) == (1, True)
    assert "pruned" in call(project, "show", runs[0].id).out and call(project, "replay", runs[0].id).code == 0

    assert call(project, "prune", "--keep", "0", "--records").code == 0
    assert (project.run_paths(), store_bytes(project)) == ([], 0)
    project.run("true")  # It remembers `shared` as stored.
    assert call(project, "verify", "--deep").code == 0


def test_live_run_keeps_what_it_shares_with_a_pruned_one(project):
    project.write("shared", os.urandom(100_000))
    project.run("head -c 90000 /dev/urandom > old; cp old ../outside; rm old", "--allow-write", project.outside)
    agent = project.start("echo up > up; read go; cp ../outside/old again", stdin=subprocess.PIPE)
    project.wait_for("up")
    done = call(project, "prune", "--keep", "0", "--json").json
    assert (len(done["pruned"]), len(done["unsealed"]), done["freed"] > 90_000) == (1, 1, True)
    assert project.finish(agent).code == 0
    assert call(project, "verify", "--deep", "--json").json["deep"]["read"] == 6


@pytest.mark.parametrize("pinning", [True, False])
def test_content_that_no_journal_names_yet_survives_only_by_its_pin(tmp_path, monkeypatch, pinning):
    home, content = StateDir(tmp_path), random.Random(1).randbytes(200_000)
    with contextlib.closing(StoreWriter(home.store, 1 << 30)) as earlier:
        earlier.put(content)
        earlier.put(b"needed by nobody")
        earlier.publish()
    if not pinning:
        monkeypatch.setattr(Pins, "add", lambda _self, _digests, still_there: still_there())
    with contextlib.closing(StoreWriter(home.store, 1 << 30)) as live, contextlib.closing(Store(home.store)) as store:
        digest, _ = live.put(content)
        assert prune(home, RetentionLimits(runs=0), records=False, dry_run=False).freed > 0
        live.publish()
        with contextlib.nullcontext() if pinning else pytest.raises(ContentMissing):
            assert store.read(digest) == content


def test_pruning_again_and_again_beside_busy_runs_loses_nothing(tmp_path):
    with contextlib.closing(Project(tmp_path)) as project:
        script = "for i in $(seq 60); do seq $i > f; sleep .01; done"
        for _ in range(2):
            project.run(script)
            agent = project.start(script)
            until(lambda agent=agent: not call(project, "prune", "--keep", "1").code and agent.poll() is not None)
            call(project, "prune", "--keep", "1")
            deep = call(project, "verify", project.finish(agent).id, "--deep", "--json").json["deep"]
            assert deep["read"] == deep["objects"] >= 60


def private_folders(project):
    return sorted(path.name for path in (project.state / "private").iterdir())


def test_private_folders_are_removed_once_their_workspace_is_gone_or_long_unused(project):
    kept = project.write(project.outside / "kept", "mine")
    fill = f"mkdir -p ~/.cache/ro; cd ~/.cache; seq 9999 > ro/f; chmod 500 ro; ln -s {kept.parent} link"
    gone, stale, fresh, remote = workspaces = [project.base / name for name in ("gone", "stale", "fresh", "remote")]
    for workspace in workspaces:
        workspace.mkdir()
        assert project.run(fill, "-C", workspace).code == 0
    gone.rmdir()
    remote.rmdir()
    (workspace_folder(project.state, remote) / LABEL_FILE).write_text(f"another-host\0{remote}\0")
    os.utime(workspace_folder(project.state, stale) / LABEL_FILE, (0, 0))

    planned = call(project, "prune", "--older-than", "30d", "--dry-run", "--json").json
    assert (sorted(planned["private"]), len(private_folders(project))) == ([str(gone), str(stale)], 4)
    assert planned["freed"] > 2 * 48_000
    assert str(gone) in call(project, "prune", "--keep", "9").out
    assert call(project, "prune", "--older-than", "30d", "--json").json["private"] == [str(stale)]
    assert private_folders(project) == sorted(workspace_folder(project.state, path).name for path in (fresh, remote))
    assert kept.read_text() == "mine"


def test_private_folders_stay_while_they_are_in_use(tmp_path):
    workspace, state = tmp_path / "gone", tmp_path / "state"
    workspace.mkdir()
    with mock.patch.dict(os.environ, HOME=str(tmp_path / "home")):
        resolved = resolve_policy(workspace, "true", [], {})
        confinement = plan_confinement(resolved, workspace, state, tmp_path / "locks")
        folders = private_dirs.prepare(resolved.policy.sandbox, confinement, state, workspace, "checks")
    assert remove_unused(state, 0, [], dry_run=False)[0] == []
    assert folders.writable[0].is_dir()
    del folders
    assert remove_unused(state, 0, [], dry_run=False)[0] == [str(workspace)]


def test_queued_job_keeps_the_record_that_it_follows_and_its_workspaces_caches(project):
    first, home = project.run("true"), StateDir(project.state)
    os.utime(workspace_folder(project.state, project.root) / LABEL_FILE, (0, 0))
    start = first.one("run.start") | {"after": first.id, "queued": {"on": "slurm", "since": first.entries[0]["time"]}}
    contract = load(first.one("contract.declare"), ContractDeclare)
    with pending.create(pending.PendingJob("20990101-000000-0000", load(start, RunStart), contract, ""), home):
        pass
    everything = ("prune", "--keep", "0", "--older-than", "1d", "--records", "--json")
    done = call(project, *everything).json
    assert (done["pruned"], done["awaited"], done["private"]) == ([first.id], [first.id], [])
    assert project.run("true", "--after", first.id, "-C", project.outside).code == 0

    pending.remove(home.run("20990101-000000-0000"))
    assert (call(project, *everything).json["private"], project.run_paths()) == ([str(project.root)], [])


def test_export_of_a_pruned_run_says_so_and_is_not_taken_for_damaged(project):
    project.run("echo x > f")
    call(project, "prune", "--keep", "0")
    assert call(project, "export", "-o", project.outside / "run.zip").code == 0
    deep = call(project, "verify", project.outside / "run.zip", "--deep", "--json")
    assert (deep.code, deep.json["deep"]["pruned"]) == (0, True)
