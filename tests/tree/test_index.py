import os
import shutil
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from unittest import mock

import pytest

from supervisor import limits
from supervisor.errors import UsageError
from supervisor.gitignore import IgnoreRules, Patterns
from supervisor.store.gc import freeze_pins
from supervisor.store.index import PackIndex
from supervisor.store.pack import signature
from supervisor.store.reader import ContentMissing, Store
from supervisor.store.writer import StoreWriter
from supervisor.tree import scan_cache
from supervisor.tree.disk import SafeDisk
from supervisor.tree.index import TreeIndex
from supervisor.tree.scan_cache import ScanCache


def test_workspace_with_too_many_files_is_refused_unless_they_are_ignored(project, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILES_IN_TREE", 30)
    for number in range(40):
        project.write(f"images/{number % 2}/{number}", "")
    project.write("train.py", "")

    def files_to_read(*ignore):
        index = TreeIndex(
            SafeDisk(project.root), IgnoreRules(ignore, ()), StoreWriter(project.state, 0), Patterns(()), 0
        )
        return [path for path, _ in index.find_changed_paths(at_start=True)[1]]

    with pytest.raises(UsageError, match=r"more than 30 files.*in images/.*record\.ignore"):
        files_to_read()
    assert files_to_read("images/") == [b"train.py"]


@contextmanager
def scanned(project, budget=1 << 30):
    """Scan the workspace as a run does at its start, and yield the index."""
    time.sleep(0.02)  # A file from the current clock tick is not cached.
    with closing(StoreWriter(project.state, budget)) as store, closing(SafeDisk(project.root)) as disk:
        index = TreeIndex(disk, IgnoreRules((), ()), store, Patterns(()), 1 << 30)
        list(index.scan(lambda *_: None, at_start=True))
        yield index
        store.publish()
        index.save_cache()


def stored_paths(project, budget=1 << 30):
    with scanned(project, budget) as index:
        stored = {os.fsdecode(path): version for path, version in index.tree.files.items() if version.stored}
    with closing(Store(project.state)) as store:
        for path, version in stored.items():
            assert store.read(version.sha256) == (project.root / path).read_bytes()
    return set(stored)


def test_cache_gives_the_same_tree_as_reading_every_file(project, monkeypatch):
    monkeypatch.setattr(scan_cache, "FILES_PER_BLOCK", 2)
    for name in ("same", "edited", "gone", "deep/same", "deep/gone", "emptied/gone", "\udcff"):
        project.write(name, "old")
    os.link(project.root / "same", project.root / "deep/twin")
    stored_paths(project)
    project.execute("sh", "-c", "rm gone */gone; printf new > edited; ln -s same link")

    def read():
        with mock.patch.object(StoreWriter, "put", autospec=True, side_effect=StoreWriter.put) as put:
            with scanned(project) as index:
                twins = index.hard_links((project.root / "same").stat().st_ino)
            return put.call_count, index.tree.files, index.tree.digest(), twins

    cached, (file,) = read(), (project.state / "scans").iterdir()
    file.write_bytes(file.read_bytes()[:-4] + b"torn")
    fresh = read()
    assert (cached[0], fresh[0], len(fresh[3])) == (2, 6, 2)
    assert cached[1:] == fresh[1:]


def pack_bytes(project):
    return sum(path.stat().st_size for path in project.state.glob("packs/*"))


@pytest.mark.parametrize("damage", ["flipped", "cut", "deleted", "unseen for a week", "unseen until a reader meets it"])
def test_cached_file_is_stored_again_if_its_copy_is_damaged(project, monkeypatch, damage):
    project.write("weights", os.urandom(150_000))
    stored_paths(project)
    (path,) = project.state.glob("packs/*")
    with mock.patch.object(PackIndex, "read", side_effect=AssertionError), scanned(project) as index:
        digest = index.tree.files[b"weights"].sha256  # While the pack is unchanged, nothing is read.
    data = path.read_bytes()
    path.write_bytes(data[:70_000] + (b"" if damage == "cut" else bytes([data[70_000] ^ 1]) + data[70_001:]))
    if damage == "deleted":
        path.unlink()
    elif damage.startswith("unseen"):  # A failing disk leaves the times as the cache has them.
        cache = ScanCache(writer := StoreWriter(project.state, 0), project.root)
        files, _ = cache.load()
        writer.relied_on[path.name] = signature(path.stat())
        cache.save(files)
        assert cache.load()[1]
        writer.close()
        time.sleep(0.02)
        if damage.endswith("week"):
            monkeypatch.setattr(limits, "MAX_UNREAD_SECONDS", 0)
        else:
            with closing(Store(project.state)) as store, pytest.raises(ContentMissing):
                store.read(digest)
    assert stored_paths(project) == {"weights"}


@pytest.mark.parametrize(("name", "gitignore"), [("{}.jpg", ""), ("{}.py", "a_data/"), ("{}.txt", ""), ("{}", "")])
def test_source_is_stored_before_a_dataset_which_is_never_stored_again(project, name, gitignore):
    source = {"src/app.py": 30_000, "src/rules.unknown": 9000, "zz/Makefile": 9000}
    for path, size in (source | {f"a_data/{name.format(number)}": 4000 for number in range(60)}).items():
        project.write(path, os.urandom(size))
    project.write(".gitignore", gitignore)
    first, size = stored_paths(project, 150_000), pack_bytes(project)
    assert set(source) < first and 10 < len(first) < 40

    with scanned(project, 150_000) as index:  # A sampled run reads every file again at its end.
        for path in list(index.tree.files):
            index.invalidate(path)
        list(index.scan(lambda *_: None))
    shutil.rmtree(project.state / "scans")
    next(project.state.glob("index-*")).unlink()
    assert (stored_paths(project, 150_000), pack_bytes(project)) == (first, size)
    assert len(stored_paths(project)) == 64  # A larger budget does store the rest.


@pytest.mark.parametrize("log", ["train.log", "progress", "out/page.html"])
def test_logs_leave_budget_for_source(project, log):
    project.write(".gitignore", "out/")
    with scanned(project, 100_000) as index:
        stored = []
        for path, size in [*[(log, 3000)] * 40, ("app.py", 10_000)]:
            status = project.write(path, os.urandom(size)).stat()
            stored += [after.stored for _, _, after in index.update(path.encode(), status)]
    assert (stored[0], stored[-2], stored[-1]) == (True, False, True)


def test_run_beside_a_live_one_neither_stores_nor_reads_a_large_workspace_again(project):
    project.write("weights", os.urandom(1_100_000))
    with scanned(project) as live:
        live.update(b"new", project.write("new", "x").stat())
        live.store_for(b"new", 1).sync()
        (project.root / "new").unlink()
        with mock.patch.object(PackIndex, "read", side_effect=AssertionError), scanned(project) as second:
            assert second.tree.files[b"weights"].stored


@pytest.mark.parametrize("waits", [True, False])
def test_run_that_starts_during_a_prune_stores_nothing_again_only_by_waiting(project, monkeypatch, waits):
    monkeypatch.setattr(limits, "MAX_PRUNE_WAIT_SECONDS", 60 * waits)
    project.write("weights", os.urandom(1_100_000))
    stored_paths(project)
    with ExitStack() as pruning:
        pruning.enter_context(freeze_pins(project.state))
        if waits:
            threading.Timer(0.2, pruning.close).start()
        assert stored_paths(project) == {"weights"}
    assert (pack_bytes(project) < 2_000_000) == waits
