import contextlib
import os
import random
import subprocess

import pytest

from supervisor.home import Home
from supervisor.replay.pruning import Limits, prune
from supervisor.store.pins import Pins
from supervisor.store.reader import Missing, Store
from supervisor.store.writer import StoreWriter
from support import forging
from support.inprocess import call
from support.project import Project, until


def store_bytes(project):
    return sum(path.stat().st_size for path in (project.state / "store/packs").iterdir())


def test_old_contents_go_by_age_size_and_count_while_records_and_shared_contents_stay(project):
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
    assert call(project, "verify", "--deep", "--json").json["deep"]["read"] == 5


@pytest.mark.parametrize("pinning", [True, False])
def test_content_that_no_journal_names_yet_survives_only_by_its_pin(tmp_path, monkeypatch, pinning):
    home, content = Home(tmp_path), random.Random(1).randbytes(200_000)
    with contextlib.closing(StoreWriter(home.store, 1 << 30)) as earlier:
        earlier.put(content)
        earlier.put(b"needed by nobody")
        earlier.publish()
    if not pinning:
        monkeypatch.setattr(Pins, "add", lambda _self, _digests, still_there: still_there())
    with contextlib.closing(StoreWriter(home.store, 1 << 30)) as live, contextlib.closing(Store(home.store)) as store:
        digest, _ = live.put(content)
        assert prune(home, Limits(runs=0), records=False, dry_run=False).freed > 0
        live.publish()
        with contextlib.nullcontext() if pinning else pytest.raises(Missing):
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
